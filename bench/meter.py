"""What each step of a benchmarked program takes."""

from __future__ import annotations

import re
import sys
import time
from itertools import pairwise
from pathlib import Path


def _now() -> dict[str, float]:
    counts = re.findall(r"^(?:read|write)_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)
    paging = sys.modules["berth"].stats().paging if "berth" in sys.modules else None
    return {
        "seconds": time.perf_counter(),
        "moved": sum(map(int, counts)),
        "waited": paging.waited_seconds if paging else 0,
    }


class Meter:
    def __init__(self) -> None:
        self._marks = [_now()]

    def end_step(self) -> None:
        self._marks.append(_now())

    def figures(self) -> dict[str, object]:
        """The peak resident bytes, and each step's time, disk traffic and wait for pages."""
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        steps = list(pairwise(self._marks))
        series = {key: [end[key] - start[key] for start, end in steps] for key in self._marks[0]}
        return {"peak": int(peak) << 10, **series}
