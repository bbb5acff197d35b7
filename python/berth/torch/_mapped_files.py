"""The files that safetensors and `torch.load(mmap=True)` map become paged blocks.

A private mapping would keep every page that is read resident, and every trained one for good.
"""

from __future__ import annotations

import os
import resource
from typing import Any

import torch

from .. import _process
from .._errors import Error
from .._native import c, made_by, path_text
from . import _shim

LEAST_BYTES = 1 << 20  # a file's block takes whole pages, and a descriptor


def _has_descriptors_to_spare() -> bool:
    return len(os.listdir("/proc/self/fd")) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def install() -> None:
    stock, shim = torch.UntypedStorage.from_file, _shim.checked()
    host = _process.shared_manager("host")

    def from_file(filename: Any, shared: bool = False, nbytes: int = 0) -> Any:
        if shared or nbytes < LEAST_BYTES or not _has_descriptors_to_spare():
            return stock(filename, shared, nbytes)
        try:
            block = made_by(host._call, c.alloc_from_file, path_text(filename), 0, nbytes, None)
        except Error as error:
            if isinstance(error, MemoryError):
                raise torch.OutOfMemoryError(f"Berth: {error}") from None
            return stock(filename, shared, nbytes)  # which raises torch's own error
        shim.torch_offer_block(block, nbytes)
        return torch.UntypedStorage(nbytes, device="cpu")  # type: ignore[no-untyped-call]

    from_file.__doc__ = stock.__doc__
    torch.UntypedStorage.from_file = staticmethod(from_file)  # type: ignore[method-assign]
