"""`berth run`: an unchanged script, with Berth under its PyTorch and NumPy."""

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib
import importlib.machinery
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _children, _paging, _process
from ._commands import is_same_file
from ._errors import Error
from ._imports import after_import
from ._manager import swap_folder
from ._native import c, format_size, parse_size, path_text

LEAST_REPORTED = 64 << 20  # so that a script's helpers and workers stay quiet
ONLY_THE_HOST = "--swap and --memory page the CPU's tensors and arrays, and not a card's"


def _size(word: str) -> int:
    try:
        return parse_size(word)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "berth run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]",
        description="Runs a script with Berth under PyTorch, NumPy and CuPy, and sums up.",
        epilog="Under torchrun: torchrun --nproc-per-node 2 -m berth run SCRIPT",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda where torch has a card")
    add("--memory", type=_size, metavar="SIZE", help="keep the whole process within this; swaps")
    add("--swap", action="store_true", help="page to disk what exceeds the capacity or the machine")
    add("--capacity", type=_size, metavar="SIZE", help="the limit on held memory")
    add("--offload", type=_size, metavar="SIZE", help="the budget for tensors saved for backward")
    add("--swap-dir", metavar="DIR", help="where the rest goes; default /var/tmp")
    add(
        "--children",
        action="store_true",
        help="serve the script's Python processes, as --swap does",
    )
    add("--record", metavar="FILE", help="write a trace; of several ranks, t.rank0.csv and so on")
    add("-m", action="store_true", dest="is_module", help="run a module, as python -m does")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _serve_once_imported(package: str, serve: Callable[[], None]) -> None:
    """The script may import the package through Berth's module for it, which must finish first."""
    waiting = [serve]

    def serve_if_ready() -> None:
        own = sys.modules.get(f"berth.{package}")
        if waiting and (own is None or hasattr(own, "install")):
            waiting.pop()()

    after_import(f"berth.{package}", serve_if_ready)
    after_import(package, serve_if_ready)


class Run:
    """It starts on the host, and moves to the cards if torch turns out to have one."""

    latest: Run | None = None

    def __init__(self, options: argparse.Namespace, *, is_child: bool = False) -> None:
        self.options, self.pid, self.is_child = options, os.getpid(), is_child
        self.swap_dir = swap_folder(options.swap_dir)
        self.offload: Any = None
        self.trace = None if options.record is None else Path(options.record)
        if self.trace is not None and _process.rank() is not None:
            self.trace = self.trace.with_suffix(f".rank{_process.rank()}{self.trace.suffix}")
        self.trace_path = self.trace and os.path.abspath(self.trace)
        _process.shared_manager("host").capacity = options.capacity
        if options.swap:
            _paging.enable(capacity=options.capacity, memory=options.memory, folder=self.swap_dir)
        self.recorder = None if self.trace is None else _process.record(self.trace)
        self.is_on_cards = False
        _serve_once_imported("numpy", lambda: importlib.import_module("berth.numpy").install())
        _serve_once_imported("torch", self.serve_torch)
        if options.device != "cpu":
            _serve_once_imported("cupy", self.serve_cupy)
        atexit.register(self.sum_up)
        Run.latest = self

    def move_to_cards(self) -> None:
        if not self.is_on_cards and not self.options.swap:
            self.is_on_cards = True
            _process.shared_manager("host").capacity = None
            _process.limit("cuda", self.options.capacity)
            if self.recorder is not None and self.trace_path is not None:
                self.recorder.close()
                c.python_record_first_card(path_text(self.trace_path))

    def serve_cupy(self) -> None:
        importlib.import_module("berth.cupy").install()
        if self.options.device == "cuda" or "torch" not in sys.modules:
            self.move_to_cards()

    def serve_torch(self) -> None:
        import torch

        from .torch import install, offload

        # Counting the cards does not start CUDA, so the script may still choose among them.
        has_card = torch.version.cuda is not None and torch.cuda.device_count() != 0
        device = self.options.device or ("cuda" if has_card else "cpu")
        install(device)
        if device == "cuda" and self.options.swap:
            install("cpu")
            print(f"{_process.speaker()}: {ONLY_THE_HOST}", file=sys.stderr)
        if device == "cuda":
            self.move_to_cards()
        if self.options.offload is not None:
            folder = os.fsdecode(self.swap_dir) if self.swap_dir else None
            self.offload = offload(self.options.offload, swap_dir=folder).__enter__()

    def sum_up(self) -> None:
        if os.getpid() != self.pid or Run.latest is not self:
            return
        figures = {each.device: each.stats() for each in _process.in_use()}
        if self.is_child and all(
            each.peak_live_bytes < LEAST_REPORTED for each in figures.values()
        ):
            return
        lines = [
            f"{device}: {stats}"
            for device, stats in figures.items()
            if stats.allocs + stats.shortages != 0
        ]
        if (self.is_on_cards or self.options.device == "cuda") and list(figures) == ["host"]:
            lines.append("this process used no card: give --device cpu for PyTorch on the CPU")
        unseen = "" if self.options.children else "; those of spawned processes are not seen"
        lines = lines or [f"this process made no tensor and no array{unseen}"]
        if self.options.memory is not None:
            peak, limit = map(format_size, (_paging.peak_process_bytes(), self.options.memory))
            lines.append(f"the process had at most {peak} resident, under a limit of {limit}")
        if self.offload is not None:
            done = self.offload.stats()
            lines.append(
                f"offload: kept at most {format_size(done.peak_kept_bytes)}, "
                f"wrote {format_size(done.written_bytes)}, read {format_size(done.read_bytes)}; "
                f"waited {done.write_stalls + done.read_stalls:,} times"
            )
        if self.recorder is not None:
            try:
                self.recorder.close()
                c.python_record_first_card(None)
                lines.append(f"wrote {self.trace}")
            except Error as error:
                lines.append(str(error))
        name = _process.speaker()
        if self.is_child and _process.rank() is None:
            name += f" (process {self.pid})"
        sys.stderr.write("".join(f"{name}: {line}\n" for line in lines))


def _execute(target: str, source: bytes | None) -> None:
    """As Python itself would: a spawned worker finds the script again through `__main__`."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    # Python has put the folder of this command, or the current one, first.
    replaced = 0 if getattr(sys.flags, "safe_path", sys.flags.isolated) else 1
    if source is None:
        sys.path[:replaced] = [os.getcwd()]
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        return
    main.__file__ = path = os.path.abspath(target)
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    sys.path[:replaced] = [os.path.dirname(os.path.realpath(path))]
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def serve_child() -> None:
    """What a Python that the script starts does first."""
    inherited = _children.inherited_options()
    if inherited is not None:
        try:
            Run(argparse.Namespace(**inherited, record=None), is_child=True)
        except (OSError, Error) as error:
            print(f"berth: {error}", file=sys.stderr, flush=True)
            os._exit(2)


def main(words: list[str]) -> None:
    parser = _parser()
    options = parser.parse_args(words)
    command = options.words[options.words[:1] == ["--"] :]
    if not command:
        parser.error("which script?")
    options.swap |= options.memory is not None
    options.children |= options.swap
    if options.swap and options.device == "cuda":
        parser.error(ONLY_THE_HOST)
    try:
        if options.swap:
            _children.start_anew_preloaded()
        source = None if options.is_module else Path(command[0]).read_bytes()
        if (
            source is not None
            and options.record is not None
            and is_same_file(command[0], options.record)
        ):
            parser.error(f"--record {options.record} would overwrite the script")
        run = Run(options)
        if options.children:
            _children.pass_on(
                vars(options) | {"swap_dir": run.swap_dir and os.fsdecode(run.swap_dir)}
            )
    except (OSError, Error) as error:
        parser.exit(2, f"berth run: {error}\n")
    sys.argv = command
    try:
        _execute(command[0], source)
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
