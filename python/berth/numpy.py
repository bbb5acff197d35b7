"""NumPy's arrays on Berth."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import _paging, _process
from ._errors import UnsupportedError
from ._native import Size, c, needed

__all__ = ["install"]

_numpy = needed("numpy")
_SET_HANDLER = 304  # PyDataMem_SetHandler, in NumPy's table of functions
_CAPSULE_NAME = b"mem_handler"  # the capsule does not copy it


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@functools.cache
def _setter() -> Callable[[], object]:
    """What gives the calling thread Berth's handler."""
    version = tuple(int(part) for part in _numpy.__version__.split(".")[:2])
    if not (1, 22) <= version < (3,):
        raise UnsupportedError(f"Berth works with NumPy 1.22 to 2.x, not {_numpy.__version__}")
    pointer, thing, name = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    core = importlib.import_module(f"numpy.{'_' * (version >= (2,))}core._multiarray_umath")
    table = _python_function("PyCapsule_GetPointer", pointer, thing, name)(core._ARRAY_API, None)
    set_handler = ctypes.PYFUNCTYPE(thing, thing)(
        ctypes.cast(table, ctypes.POINTER(pointer))[_SET_HANDLER]
    )
    handler = c.python_numpy_handler(_process.shared_manager("host")._hold().value)
    capsule = _python_function("PyCapsule_New", thing, pointer, name, pointer)(
        handler, _CAPSULE_NAME, None
    )
    _python_function("Py_IncRef", None, thing)(_CAPSULE_NAME)  # arrays outlive this module
    return functools.partial(set_handler, capsule)


class _ThreadStart:
    """NumPy's handler is a thread's own, and only a profile function runs in each new one."""

    def __init__(self) -> None:
        self.profile = threading.getprofile()

    def __call__(self, frame: Any, event: Any, argument: Any) -> None:
        sys.setprofile(self.profile)
        _setter()()
        if self.profile is not None:
            self.profile(frame, event, argument)


def install(*, capacity: Size | None = None, swap: bool = False) -> None:
    """Serve the later arrays of this thread, and of threads that start later, from Berth.

    They share the host's manager, and its `capacity`, with PyTorch's CPU tensors. Beyond the
    capacity NumPy raises `MemoryError`; with `swap`, pages go to disk instead. That needs a Python
    that `berth run --swap` has started.
    """
    set_handler = _setter()
    if swap:
        _paging.enable(capacity=capacity)
    _process.limit("host", capacity)
    set_handler()
    if not isinstance(threading.getprofile(), _ThreadStart):
        threading.setprofile(_ThreadStart())
