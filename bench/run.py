#!/usr/bin/env python3
"""Time Berth's calls beside glibc, tcmalloc, jemalloc and mimalloc, and print Markdown tables."""

from __future__ import annotations

import argparse
import ctypes.util
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

ROOT = Path(__file__).resolve().parents[1]
TARGET = 0.75  # of the fastest peer's warm time
BLOCK_COUNTS = (10**3, 10**4, 10**5, 10**6)
HUGE = str(1 << 40)

Figures = dict[str, float]


@dataclass(frozen=True)
class Allocator:
    name: str
    library: str | None
    keep: dict[str, str]  # the environment that makes it keep freed memory


ALLOCATORS = (
    Allocator("Berth", None, {}),
    Allocator(
        "glibc",
        None,
        {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={HUGE}"},
    ),
    Allocator(
        "tcmalloc",
        "tcmalloc_minimal",
        {"TCMALLOC_RELEASE_RATE": "0", "TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD": HUGE},
    ),
    Allocator(
        "jemalloc",
        "jemalloc",
        {"MALLOC_CONF": "dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0"},
    ),
    Allocator(
        "mimalloc",
        "mimalloc",
        # The first three are read up to 2.0, and the last from 2.1.
        {
            "MIMALLOC_ALLOW_DECOMMIT": "0",
            "MIMALLOC_PAGE_RESET": "0",
            "MIMALLOC_RESERVE_OS_MEMORY": "20GiB",
            "MIMALLOC_PURGE_DELAY": "-1",
        },
    ),
)
NAMES = [allocator.name for allocator in ALLOCATORS]


class Bench:
    def __init__(self, program: Path, rounds: int) -> None:
        self.program, self.rounds = program, rounds
        self.preloads: dict[str, str] = {}
        for allocator in ALLOCATORS:
            if allocator.library:
                found = ctypes.util.find_library(allocator.library)
                if not found:
                    sys.exit(f"{allocator.name} is not installed: `make bench-calls` installs it")
                self.preloads[allocator.name] = found

    def run_once(
        self, allocator: Allocator, keep: bool, words: Sequence[object], kind: str = ""
    ) -> Figures:
        """The figures of one process; none if the allocator fails on the workload."""
        environment = {**os.environ, **(allocator.keep if keep else {})}
        if allocator.library:
            environment["LD_PRELOAD"] = self.preloads[allocator.name]
        kind = kind or (
            "malloc" if allocator.name != "Berth" else "berth-keep" if keep else "berth"
        )
        command = [str(word) for word in (self.program, kind, *words)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            print(f"{allocator.name} failed: {' '.join(command)}: {done.stderr}", file=sys.stderr)
            return {}
        return dict(json.loads(done.stdout))

    def measure(self, *words: object, keep: bool = True, once: bool = False) -> list[Figures]:
        """Each allocator's medians over the rounds. They take turns, so noise reaches all alike."""
        rounds = [
            [self.run_once(allocator, keep, words) for allocator in ALLOCATORS]
            for _ in range(1 if once else self.rounds)
        ]
        return [
            {key: median(run[key] for run in runs) for key in runs[0]} if all(runs) else {}
            for runs in zip(*rounds, strict=True)
        ]


def cell(value: float | None) -> str:
    return "failed" if value is None else f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|---|{'---:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def compare(title: str, results: dict[str, list[Figures]], key: str) -> float:
    """Print one figure of each allocator, and return Berth's mean over the fastest peer's."""
    rows = {name: [figures.get(key) for figures in row] for name, row in results.items()}
    rows["mean"] = [
        None if None in column else mean(value for value in column if value is not None)
        for column in zip(*rows.values(), strict=True)
    ]

    def ratio(row: Sequence[float | None]) -> float:
        peers = [value for value in row[1:] if value is not None]
        return row[0] / min(peers) if row[0] is not None and peers else float("nan")

    print_table(
        title,
        ["", *NAMES, "Berth / fastest peer"],
        ([name, *map(cell, row), f"{ratio(row):.2f}"] for name, row in rows.items()),
    )
    return ratio(rows["mean"])


def report_blocks(bench: Bench) -> None:
    results = {count: bench.measure("blocks", count, once=True) for count in BLOCK_COUNTS}
    print_table(
        "Live blocks, ns a call: calls among 1,000 of them / among all",
        ["Blocks", *NAMES, "Berth's metadata, bytes a block"],
        (
            [
                f"{count:,}",
                *(f"{cell(each.get('few'))} / {cell(each.get('all'))}" for each in row),
                cell(row[0]["metadata"] / count if row[0] else None),
            ]
            for count, row in results.items()
        ),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="default: the bundled ones")
    parser.add_argument("--program", type=Path, default=ROOT / "build/bench/bench_calls")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm-only", action="store_true", help="print only the first table")
    args = parser.parse_args()
    bench = Bench(args.program, args.rounds)
    traces = args.traces or [
        path for path in sorted(ROOT.glob("traces/*.csv")) if not path.stem.endswith("_kernels")
    ]

    kept = {path.stem: bench.measure("trace", path, 1) for path in traces}
    ratio = compare("Warm passes, memory kept, mean ns a call", kept, "warm")
    if not args.warm_only:
        compare("Warm passes, memory kept, 99.9th percentile in ns", kept, "tail")
        compare("The first pass, memory kept, mean ns a call", kept, "cold")
        usual = {
            path.stem: bench.measure("trace", path, 1, keep=False, once=True) for path in traces
        }
        compare("Warm passes, default settings, mean ns a call", usual, "warm")
        pairs = {path.stem: bench.measure("trace", path, 2, once=True) for path in traces}
        compare("Two threads at once, memory kept, mean ns a call on each", pairs, "warm")
        report_blocks(bench)
        near = (
            bench.run_once(ALLOCATORS[0], False, ["trace", path, 1], "berth-near")
            for path in traces
        )
        print_table(
            "Berth under a capacity a tenth above live bytes, warm passes",
            ["", "Mean ns a call"],
            ([path.stem, cell(each.get("warm"))] for path, each in zip(traces, near, strict=True)),
        )
    verdict = "met" if ratio <= TARGET else "missed"
    print(
        f"\nA warm call takes {ratio:.2f} of the fastest peer's time; target {TARGET}: {verdict}."
    )
    return 0 if ratio <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
