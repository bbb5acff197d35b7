"""ONNX Runtime's tensors and weights on Berth, for its CPU provider."""

from __future__ import annotations

import functools
import os
from typing import Any

from . import _paging, _process
from ._native import LIBRARY, Size, c, needed

__all__ = ["install"]

_runtime = needed("onnxruntime")
_SHARES_ALLOCATORS = "session.use_env_allocators"
_SHRINKS_ARENAS = "memory.enable_memory_arena_shrinkage"
_is_replaced = False


def _configure(options: Any) -> None:
    """A session whose options say themselves whether to share allocators keeps to that."""
    try:
        is_shared = options.get_session_config_entry(_SHARES_ALLOCATORS) == "1"
    except RuntimeError:
        options.add_session_config_entry(_SHARES_ALLOCATORS, "1")
        is_shared = True
    options.enable_mem_pattern &= not is_shared  # so that Berth sees each tensor


def _drop_shrinking_of_the_cpu() -> None:
    """A run that is to shrink the CPU's arena would fail, since its session has none."""
    stock = _runtime.RunOptions.add_run_config_entry

    @functools.wraps(stock)
    def add_run_config_entry(self: Any, key: str, value: str) -> None:
        if key == _SHRINKS_ARENAS:
            value = ";".join(each for each in value.split(";") if each.partition(":")[0] != "cpu")
        stock(self, key, value)

    _runtime.RunOptions.add_run_config_entry = add_run_config_entry


def _notice_other_allocators(name: str) -> None:
    """An allocator that the script registers for the CPU takes the place of Berth's."""
    stock = getattr(_runtime, name)

    @functools.wraps(stock)
    def register(first: Any, *more: Any) -> None:
        global _is_replaced
        stock(first, *more)
        _is_replaced |= not isinstance(first, str) or first == "CPUExecutionProvider"

    setattr(_runtime, name, register)


@functools.cache
def _serve() -> None:
    _runtime.SessionOptions().register_custom_ops_library(os.fspath(LIBRARY))
    _process.shared_manager("host")._call(c.python_serve_onnxruntime)
    stock = _runtime.InferenceSession.__init__

    @functools.wraps(stock)
    def __init__(
        self: Any, path_or_bytes: Any, sess_options: Any = None, *more: Any, **keywords: Any
    ) -> None:
        options = _runtime.SessionOptions() if sess_options is None else sess_options
        if not _is_replaced:
            _configure(options)
        stock(self, path_or_bytes, options, *more, **keywords)

    _runtime.InferenceSession.__init__ = __init__
    _drop_shrinking_of_the_cpu()
    _notice_other_allocators("create_and_register_allocator")
    _notice_other_allocators("create_and_register_allocator_v2")


def install(*, capacity: Size | None = None, swap: bool = False) -> None:
    """Serve the sessions that are made from now on from Berth, for good.

    They share the host's manager, and its `capacity`, with PyTorch and NumPy. Beyond the capacity
    a run fails with the runtime's own error; with `swap`, pages go to disk instead. That needs a
    Python that `berth run --swap` has started.
    """
    if swap:
        _paging.enable(capacity=capacity)
    _process.limit("host", capacity)
    _serve()
