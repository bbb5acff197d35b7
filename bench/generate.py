#!/usr/bin/env python3
"""Write a large, seeded problem: lifetimes, or a graph on several streams."""

from __future__ import annotations

import argparse
import random
from collections.abc import Iterator


def size(draw: random.Random) -> int:
    """From 512 bytes to 8 MiB, spread evenly over the powers of two."""
    return int(2 ** draw.uniform(0, 14)) * 512


def lifetimes(count: int) -> Iterator[str]:
    """One tensor starts at each tick, and a hundredth of them are live at the most."""
    draw = random.Random(1)
    yield "id,lower,upper,size"
    for i in range(count):
        # A fifth live long, as saved activations do; the rest are temporaries.
        longest = count * 9 // 100 if draw.random() < 0.2 else 100
        yield f"{i},{i},{i + draw.randint(1, longest)},{size(draw)}"


def graph(nodes: int, streams: int = 8) -> Iterator[str]:
    """Each node reads its stream's last output, often a recent one of any, seldom an old one."""
    draw = random.Random(1)
    latest: dict[int, int] = {}
    yield "berth-graph 1"
    for i in range(nodes):
        stream = draw.randrange(streams)
        inputs = {latest[stream]} if stream in latest else set()
        for chance, reach in ((0.3, 50), (0.05, 5000)):
            if i and draw.random() < chance:
                inputs.add(draw.randrange(max(0, i - reach), i))
        words = [f"node n{i} stream={stream}", *(f"in=t{k}" for k in sorted(inputs)), f"out=t{i}"]
        yield f"tensor t{i} {size(draw)} align=512"
        if draw.random() < 0.25:
            yield f"tensor w{i} {size(draw)} align=512"
            words.append(f"workspace=w{i}")
        yield " ".join(words)
        latest[stream] = i
    yield "end"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["lifetimes", "graph"])
    parser.add_argument("count", type=int)
    args = parser.parse_args()
    print("\n".join((lifetimes if args.kind == "lifetimes" else graph)(args.count)))
