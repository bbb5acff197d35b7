"""Putting Berth under PyTorch."""

from __future__ import annotations

import functools
import weakref

from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _paging, _process
from .._errors import ArgumentError, UnsupportedError
from .._native import Size, parse_limit
from . import _cuda, _hints, _mapped_files, _optimizer_groups, _shim

_stepped: weakref.WeakSet[object] = weakref.WeakSet()


def _after_optimizer(optimizer: object, *_: object) -> None:
    """Several optimizers may share a step, which ends when one of them comes round again."""
    if not _process.steps_are_explicit and (optimizer in _stepped or not _stepped):
        _stepped.clear()
        _process.mark_step()
    _stepped.add(optimizer)


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_disable_dynamo(_after_optimizer))


@functools.cache
def _serve_cpu() -> None:
    shim = _shim.checked()
    try:
        shim.torch_install_cpu(_process.shared_manager("host")._hold().value)
    except UnsupportedError as error:
        raise _shim.unsupported(error) from None


@functools.cache
def _page_cpu() -> None:
    _mapped_files.install()
    if _hints.install():
        _optimizer_groups.install()


def install(device: object = "cpu", *, capacity: Size | None = None, swap: bool = False) -> None:
    """Serve all later tensors on the "cpu", or on every "cuda" card, from Berth, for good.

    For CUDA, call it before torch starts that. Beyond `capacity`, which is each card's, or with
    "cuda:N" that one's, torch raises `torch.OutOfMemoryError` with a report, and the program can go
    on. Optimizers mark the steps, unless `berth.step` does. Another call only sets the capacity.

    With `swap`, the CPU's tensors may exceed the capacity, and their pages go to disk. That needs a
    Python that `berth run --swap` has started.
    """
    name = "host" if str(device) == "cpu" else str(device)
    if name not in ("host", "cuda") and _process.card_number(name) is None:
        raise ArgumentError(f"the device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    parse_limit(capacity, "the capacity")
    if swap and name != "host":
        raise UnsupportedError("only the CPU's tensors can be paged, and not a card's")
    if swap:
        _paging.enable(capacity=capacity)
    (_serve_cpu if name == "host" else _cuda.serve)()
    if name == "host" and _paging.is_enabled():
        _page_cpu()
    _hook_optimizers()
    _process.limit(name, capacity)
