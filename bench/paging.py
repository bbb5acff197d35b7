#!/usr/bin/env python3
"""Time against memory under `berth run --memory`, beside the other ways to save memory."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import harmonic_mean

from run import ROOT, judge, print_table
from store import WAYS, run_fio
from train import BUDGET, Way, race

MIB = 2**20
MODEL = "gpt2-124m"
FAST_DISK = 2000  # MB/s
MOST_TIME, MOST_TRAFFIC = 1.05, 6075  # in a quarter of stock's memory; MB a step
MOST_OVERHEAD = 1.02


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        disk = run_fio(folder, 2 << 30, "libaio", "2m", 8)
        print(f"By fio, {folder} does", ", ".join(f"{disk[w]:.0f} MB/s in {w}s" for w in WAYS))
        self.disk = harmonic_mean(disk.values())

    def berth(self, name: str, *flags: str, script: str = "trainee.py") -> Way:
        front = ["-m", "berth", "run", "--device=cpu", f"--swap-dir={self.folder}", *flags]
        return Way(name, front=front, script=script)

    def within(self, name: str, memory: float, script: str = "trainee.py") -> Way:
        return self.berth(f"Berth, {name}", f"--memory={memory // MIB:.0f}MiB", script=script)

    def modelled(self, way: Way) -> float:
        """A step on the fast disk, if each wait shrank only as the disk's speed grows."""
        return way.figure("step") - way.figure("wait") * max(1 - self.disk / FAST_DISK, 0)

    def tabulate(self, title: str, ways: list[Way]) -> None:
        stock = ways[0]
        for way in ways:
            if way.runs[0]["losses"] != stock.runs[0]["losses"]:
                sys.exit(f"{way.name} has other results than {stock.name}")
        header = ["", "Peak resident, MiB", "Of stock", "Step, s", "Of stock", "Waited, s"]
        rows = (
            [
                way.name,
                f"{way.figure('peak') / MIB:.0f}",
                f"{way.figure('peak') / stock.figure('peak'):.2f}",
                f"{way.figure('step'):.2f}",
                f"{way.figure('step') / stock.figure('step'):.2f}",
                f"{way.figure('wait'):.2f}",
                f"{way.figure('traffic') / 1e6:.0f}",
                f"{self.modelled(way) / stock.figure('step'):.2f}",
            ]
            for way in ways
        )
        print_table(title, [*header, "Moved, MB", "At 2 GB/s, modelled"], rows)
        print()

    def training(self, rounds: int, picture: Path) -> list[bool]:
        stock, checkpointing = Way("stock"), Way("checkpointing", ["--checkpoint"])
        offload = Way("offload", ["--berth", f"--offload={BUDGET}", f"--swap-dir={self.folder}"])
        for way in (stock, checkpointing, offload):
            way.run(MODEL, 3, 3)
        curve = [self.within(f"1/{n}", stock.figure("peak") / n) for n in (1, 2, 4, 8)]
        quarter = curve[2]
        faults = Way("faults alone, 1/4", variables={"BERTH_NO_HINTS": "1"}, front=quarter.front)
        pairs = [
            (peer, self.within(f"as {peer.name}", peer.figure("peak")))
            for peer in (checkpointing, offload)
        ]
        curve += [own for _, own in pairs]
        ways = [stock, checkpointing, offload, faults, *curve]
        for way in [faults, *curve, *[stock, quarter] * (rounds - 1)]:
            way.run(MODEL, 3, 3)
        title = f"GPT-2, 1,024 tokens a step; stock and the quarter are medians of {rounds} runs"
        self.tabulate(title, ways)
        draw(picture, stock, curve, [checkpointing, offload, faults])
        time, traffic = self.modelled(quarter) / stock.figure("step"), quarter.figure("traffic")
        return [
            judge("In a quarter, a step takes {} of stock's time at 2 GB/s", time, MOST_TIME),
            judge("It moves {} MB", traffic / 1e6, MOST_TRAFFIC),
            *(is_faster(own, peer) for peer, own in [*pairs, (faults, quarter)]),
        ]

    def inference(self, rounds: int) -> list[bool]:
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            model, script = save_model(folder), "generator.py"
            spills = ["--accelerate=500MiB"]
            peer = Way("accelerate", [*spills, "--no-cache"], script=script)
            cached = Way("accelerate, with the weights in the page cache", spills, script=script)
            peer.run(model, 4, 8)
            own = self.within("as accelerate", peer.figure("peak"), script)
            ways = [Way("stock", script=script), cached, peer, own]
            for way in ways * rounds:
                way.run(model, 4, 8)
        self.tabulate(f"GPT-2 medium, a token for 8 prompts: the median of {rounds} runs", ways)
        return [is_faster(own, peer)]

    def overhead(self, rounds: int) -> list[bool]:
        """Under the smaller capacity the operators give hints, though nothing has to leave."""
        plain = self.berth("without --swap")
        ways = [self.berth("--swap", "--swap"), self.berth("hints", "--swap", "--capacity=480MiB")]
        race("gpt2", [plain, *ways], rounds + 2, 5, 16)
        if any(way.figure("traffic") > MIB for way in ways):
            sys.exit("a program that should fit has swapped")
        return [
            judge(
                f"With {way.name}, a step takes {{}} of the time without --swap",
                way.figure("step") / plain.figure("step"),
                MOST_OVERHEAD,
            )
            for way in ways
        ]

    def large(self) -> list[bool]:
        own = self.berth("Berth", "--memory=4GiB")
        own.run("llama-1.7b", 2, 4)
        run = own.runs[0]
        columns = zip(run["losses"], run["seconds"], run["waited"], run["moved"], strict=True)
        print_table(
            f"1.7 billion weights, AdamW, 512 tokens a step, in {run['peak'] / MIB:.0f} MiB",
            ["Loss", "Step, s", "Waited, s", "Moved, GB"],
            ([f"{a:.3f}", f"{b:.1f}", f"{c:.1f}", f"{d / 1e9:.1f}"] for a, b, c, d in columns),
        )
        return [run["losses"][-1] < run["losses"][0], run["peak"] <= 4096 * MIB]


def is_faster(own: Way, peer: Way) -> bool:
    what = f"In the memory of {peer.name}, Berth takes {{}} of its time"
    return judge(what, own.figure("step") / peer.figure("step"), 1)


def save_model(folder: str) -> str:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("gpt2", n_layer=24, n_embd=1024, n_head=16)
    model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    model.save_pretrained(f"{folder}/model")
    os.sync()  # or the page cache could not drop it
    return f"{folder}/model"


def draw(path: Path, stock: Way, curve: list[Way], peers: list[Way]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    def point(way: Way) -> tuple[float, float]:
        return way.figure("peak") / 2**30, way.figure("step") / stock.figure("step")

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*sorted(map(point, curve)), strict=True), "o-", label="berth run --memory")
    for way, marker in zip([stock, *peers], "s^vD", strict=True):
        axes.plot(*point(way), marker, label=way.name)
    axes.set(xlabel="Peak resident memory, GiB", ylabel="Time a step, of stock's")
    axes.set(xlim=(0, None), ylim=(0, None), title="Training GPT-2, 1,024 tokens a step")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower center", ncols=3)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="training, inference, overhead, and else large")
    parser.add_argument("--folder", type=Path, default=Path("/var/tmp"))
    parser.add_argument("--picture", type=Path, default=ROOT / "build/paging.svg")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    bench = Bench(args.folder)
    parts = {
        "training": lambda: bench.training(args.rounds, args.picture),
        "inference": lambda: bench.inference(args.rounds),
        "overhead": lambda: bench.overhead(args.rounds),
        "large": bench.large,
    }
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    verdicts = [each for name in args.parts or list(parts)[:3] for each in parts[name]()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
