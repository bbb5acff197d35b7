#!/usr/bin/env python3
"""Write streams.csv: a training loop whose loading, compute and communication overlap."""

from __future__ import annotations

import itertools
import random

KIB = 1 << 10
MIB = 1 << 20
LOADER, COMPUTE, COMMUNICATION, EVALUATION = range(4)
LAYERS = 10
STEPS = 12

ids = itertools.count()


def alloc(size: int, stream: int, tag: str, align: int | str = "") -> int:
    block = next(ids)
    print(f"alloc,{block},{size},{stream},{align},{tag}")
    return block


def row(op: str, name: int | str = "", stream: int | str = "") -> None:
    print(f"{op},{name},,{stream},,")


def hand_over(block: int, source: int, target: int) -> None:
    row("wait", source, target)
    row("use", block, target)


def train(widths: list[int], rows: int) -> None:
    batch = alloc(rows * 96 * KIB, LOADER, "input")
    hand_over(batch, LOADER, COMPUTE)
    saved = []
    for width in widths:
        scratch = alloc(rows * width * 3, COMPUTE, "")
        saved.append(alloc(rows * width, COMPUTE, "activation"))
        saved.append(alloc(rows * 8, COMPUTE, "activation"))
        row("free", scratch)
    row("free", batch)
    for width in reversed(widths):
        gradient = alloc(width * 24, COMPUTE, "gradient")
        row("free", saved.pop())
        row("free", saved.pop())
        hand_over(gradient, COMPUTE, COMMUNICATION)
        bucket = alloc(width * 12, COMMUNICATION, "communication", 4096)
        row("free", gradient)
        row("wait", COMMUNICATION, COMPUTE)
        row("free", bucket, COMPUTE)


def evaluate(weights: list[int]) -> None:
    for weight in weights:
        hand_over(weight, COMPUTE, EVALUATION)
    logits = alloc(72 * MIB, EVALUATION, "activation")
    row("free", alloc(5 * MIB, EVALUATION, ""))
    row("free", logits)


def main() -> None:
    draw = random.Random(1)
    print("op,id,size,stream,align,tag")
    widths = [draw.randrange(16, 160) * KIB for _ in range(LAYERS)]
    weights = [alloc(width * 24, COMPUTE, "weight") for width in widths]
    for step in range(STEPS):
        train(widths, rows=draw.randrange(40, 65))
        if step % 4 == 3:
            evaluate(weights)
        row("step")


if __name__ == "__main__":
    main()
