#!/usr/bin/env python3
"""Train real models on the CPU beside other allocators, or with offload, and print tables."""

from __future__ import annotations

import argparse
import ctypes.util
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import Any

from run import ROOT, judge, print_table
from store import WAYS, run_fio

NEAR = 1.05  # a peer within this of the fastest must take more memory than Berth
OFFLOAD_MEMORY, OFFLOAD_TIME = 0.6, 1.1  # of stock's
BUDGET = "256MiB"
PRELOADS = {"tcmalloc": "tcmalloc_minimal", "jemalloc": "jemalloc", "mimalloc": "mimalloc"}


@dataclass
class Way:
    name: str
    flags: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    front: list[str] = field(default_factory=list)
    """What comes between Python and the script."""
    script: str = "trainee.py"
    runs: list[Any] = field(default_factory=list)

    def run(self, model: str, warm: int, timed: int) -> None:
        script = str(ROOT / "bench" / self.script)
        command = [sys.executable, *self.front, script, model, f"--steps={warm + timed}"]
        variables = {**os.environ, **self.variables}
        done = subprocess.run(command + self.flags, env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{self.name} failed on {model}: {done.stderr.strip()}")
        self.runs.append(json.loads(done.stdout))
        for key, series in (("step", "seconds"), ("traffic", "moved"), ("wait", "waited")):
            self.runs[-1][key] = mean(self.runs[-1][series][warm:])

    def figure(self, key: str) -> float:
        return float(median(run[key] for run in self.runs))

    def spread(self) -> float:
        steps = [run["step"] for run in self.runs]
        return float(max(steps) - min(steps)) / self.figure("step")


def race(model: str, ways: list[Way], rounds: int, warm: int, timed: int) -> None:
    """Each round starts with another way. The first is the baseline."""
    for turn in range(rounds):
        for way in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
            way.run(model, warm, timed)
            if ways[0].runs and way.runs[-1]["losses"] != ways[0].runs[0]["losses"]:
                sys.exit(f"{way.name} has other losses than {ways[0].name} on {model}")
    print_table(
        f"{model}: the median of {rounds} runs, of {timed} steps after {warm}",
        ["", "Step, ms", "Of stock", "Spread", "Peak resident, MiB", "Of stock"],
        (
            [
                way.name,
                f"{way.figure('step') * 1000:.0f}",
                f"{way.figure('step') / ways[0].figure('step'):.2f}",
                f"{way.spread():.0%}",
                f"{way.figure('peak') / 2**20:.0f}",
                f"{way.figure('peak') / ways[0].figure('peak'):.2f}",
            ]
            for way in ways
        ),
    )
    print(flush=True)


def allocators(model: str, rounds: int) -> list[bool]:
    peers = [Way("stock"), Way("huge pages", variables={"THP_MEM_ALLOC_ENABLE": "1"})]
    for name, library in PRELOADS.items():
        found = ctypes.util.find_library(library)
        if found is None:
            sys.exit(f"{name} is not installed: `make bench-train` installs it")
        peers.append(Way(name, variables={"LD_PRELOAD": found}))
    own = Way("Berth", ["--berth"])
    race(model, [*peers, own], rounds, 5, 8)
    fastest = min(peers, key=lambda way: way.figure("step"))
    near = [way for way in peers if way.figure("step") <= NEAR * fastest.figure("step")]
    leanest = min(near, key=lambda way: way.figure("peak"))
    noise = median(way.spread() for way in [*peers, own]) / 2
    return [
        judge(
            f"A step takes {{}} of the time with {fastest.name}, the fastest peer",
            own.figure("step") / fastest.figure("step"),
            round(1 + noise, 2),
        ),
        judge(
            f"The peak is {{}} of that with {leanest.name}, the leanest within 5% of its speed",
            own.figure("peak") / leanest.figure("peak"),
            1,
        ),
    ]


def offload(folder: Path, rounds: int) -> list[bool]:
    disk = run_fio(folder, 2 << 30, "libaio", "4m", 4)
    print(f"By fio, {folder} does", ", ".join(f"{disk[way]:.0f} MB/s in {way}s" for way in WAYS))
    own = Way(
        f"Berth, offload at {BUDGET}", ["--berth", f"--offload={BUDGET}", f"--swap-dir={folder}"]
    )
    stock = Way("stock")
    others = [Way("checkpointing", ["--checkpoint"]), Way("Berth", ["--berth"])]
    race("gpt2-small", [stock, *others, own], rounds, 1, 2)
    print(f"Offload writes {own.figure('written_bytes') / 3 / 2**20:.0f} MiB a step.")
    return [
        judge(f"Its {what} is {{}} of stock's", own.figure(key) / stock.figure(key), target)
        for what, key, target in (("peak", "peak", OFFLOAD_MEMORY), ("time", "step", OFFLOAD_TIME))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["allocators", "offload"])
    parser.add_argument("words", nargs="*", metavar="MODEL | FOLDER")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.what == "offload":
        verdicts = offload(Path(args.words[0] if args.words else "/var/tmp"), args.rounds)
    else:
        models = args.words or ["resnet", "gpt2", "varying"]
        verdicts = [each for model in models for each in allocators(model, args.rounds)]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
