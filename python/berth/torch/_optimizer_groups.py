"""Once memory is short, `foreach` and fused optimizers work on a few tensors at a time.

Each of their operators would pass over all of the state. On the CPU they treat every tensor by
itself, so the results are the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from . import _hints

GROUP_BYTES = 8 << 20


class _Key(tuple[Any, ...]):
    """A device and a type, of which a dict may have several that are alike."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def _slices(lists: list[list[torch.Tensor | None]]) -> Iterator[slice]:
    start = size = 0
    rows = list(zip(*filter(None, lists), strict=True))
    for end, row in enumerate(rows, 1):
        size += sum(each.numel() * each.element_size() for each in row if each is not None)
        if size >= GROUP_BYTES or end == len(rows):
            yield slice(start, end)
            start, size = end, 0


def install() -> None:
    stock, is_short = Optimizer._group_tensors_by_device_and_dtype, _hints.switch()

    def group(*arguments: Any, **keywords: Any) -> Any:
        groups: Any = stock(*arguments, **keywords)
        if torch.compiler.is_compiling() or not is_short.value:
            return groups
        return {
            _Key(key): ([each[part] for each in lists], indices[part])
            for key, (lists, indices) in groups.items()
            for part in (_slices(lists) if key[0].type == "cpu" else [slice(None)])
        }

    Optimizer._group_tensors_by_device_and_dtype = staticmethod(group)  # type: ignore[method-assign]
