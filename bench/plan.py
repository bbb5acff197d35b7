#!/usr/bin/env python3
"""Compare `berth plan` with omnimalloc's solvers, and time it on large generated problems."""

from __future__ import annotations

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from run import ROOT, print_table

TARGET = 0.5  # of SuperMalloc's CPU time, on the problems that both solve to the bound
SIZES = (("lifetimes", 10**6), ("lifetimes", 10**5), ("graph", 10**5), ("graph", 10**4))
PEER_MEMORY_BYTES = 8 << 30
# With 2 or 4 threads SuperMalloc missed the bound that it reaches with 6 or more.
SUPERMALLOC_THREADS = 8


@dataclass(frozen=True)
class Outcome:
    figures: dict[str, float]  # empty if the process failed
    cpu_s: float
    wall_s: float
    peak_mb: float


def measure(*words: object) -> Outcome:
    start = os.times().elapsed
    with subprocess.Popen([str(word) for word in words], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
    figures = json.loads(output) if status == 0 else {}
    wall_s = os.times().elapsed - start
    return Outcome(figures, usage.ru_utime + usage.ru_stime, wall_s, usage.ru_maxrss * 1024 / 1e6)


def run_peer(name: str, path: str, seconds: float) -> None:
    """In a process of its own. Its CPU time is the solver's alone, with no start-up or reading."""
    import resource
    import time

    from omnimalloc import Allocation, allocators, set_max_threads

    resource.setrlimit(resource.RLIMIT_AS, (PEER_MEMORY_BYTES, PEER_MEMORY_BYTES))
    with open(path, newline="") as file:
        tensors = tuple(
            Allocation(id=i, size=int(row["size"]), start=int(row["lower"]), end=int(row["upper"]))
            for i, row in enumerate(csv.DictReader(file))
        )
    exact = name == "SuperMalloc"
    if exact:
        set_max_threads(SUPERMALLOC_THREADS)
    solver = (
        allocators.SupermallocAllocator(timeout=seconds, num_threads=SUPERMALLOC_THREADS)
        if exact
        else allocators.GreedyByAllAllocator()
    )
    start = time.process_time()
    placed = solver.allocate(tensors)
    cpu_s = time.process_time() - start
    print(json.dumps({"arena_bytes": max(t.offset + t.size for t in placed), "cpu_s": cpu_s}))


def compare(berth: Path, problems: list[Path], seconds: float) -> bool:
    rows, ours, theirs = [], [], []
    for path in problems:
        own = measure(berth, "plan", path, "--time-limit", seconds, "--json")
        if not own.figures:
            return False
        peak = own.figures["peak_live_bytes"]
        results = [{**own.figures, "cpu_s": own.cpu_s}] + [
            measure(sys.executable, __file__, "--peer", name, "--seconds", seconds, path).figures
            for name in ("SuperMalloc", "greedy")
        ]
        cells = [
            f"{each['arena_bytes'] - peak:,.0f} in {each['cpu_s']:.2f} s" if each else "failed"
            for each in results
        ]
        rows.append([path.name.split(".csv")[0], f"{peak:,.0f}", *cells])
        if results[1].get("arena_bytes") == peak:
            ours.append(own.cpu_s)
            theirs.append(results[1]["cpu_s"])
    header = ["Problem", "Peak live bytes", "Berth", "SuperMalloc", "Greedy"]
    print_table(f"Bytes over the peak, and CPU time, with a limit of {seconds:g} s", header, rows)
    if not theirs:
        print("\nSuperMalloc solved none to the bound, so there is no CPU time to compare.")
        return False
    share = sum(ours) / sum(theirs)
    print(
        f"\nOn the {len(ours)} that SuperMalloc solves to the bound, Berth takes {sum(ours):.2f} s"
        f" against {sum(theirs):.2f} s: {share:.2f} of its CPU time; target {TARGET}."
    )
    return share <= TARGET


def scale(berth: Path) -> bool:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        problem = Path(folder) / "problem"
        for kind, count in SIZES:
            with problem.open("w") as file:
                command = [sys.executable, str(ROOT / "bench/generate.py"), kind, str(count)]
                subprocess.run(command, stdout=file, check=True)
            for limit in (["--time-limit", "0"], []):
                own = measure(berth, "plan", problem, "-o", Path(folder) / "plan", "--json", *limit)
                if not own.figures:
                    return False
                waste = own.figures["arena_bytes"] / own.figures["lower_bound_bytes"] - 1
                name = f"{kind}, {count:,}, {'first plan' if limit else 'default limit'}"
                rows.append([name, f"{own.wall_s:.1f}", f"{own.peak_mb:.0f}", f"{waste:.1%}"])
    header = ["Problem", "Seconds", "MB", "Over the bound"]
    print_table("Generated problems, with reading, checking and writing", header, rows)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", type=Path, help="files, or folders of them")
    parser.add_argument("--berth", type=Path, default=ROOT / "build/berth")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        run_peer(args.peer, args.problems[0], args.seconds)
        return 0
    problems = [
        path
        for given in args.problems
        for path in (sorted(given.rglob("*.csv")) if given.is_dir() else [given])
    ]
    if not problems:
        print("\nFor the comparison with omnimalloc, give problems: make bench PROBLEMS=FOLDER")
    met = not problems or compare(args.berth, problems, args.seconds)
    return 0 if scale(args.berth) and met else 1


if __name__ == "__main__":
    sys.exit(main())
