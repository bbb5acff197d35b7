"""The arguments of the `berth` command. No other module looks at the command line's words.

The C program parses the arguments of `plan`, `check`, `replay`, `report` and `explain`. Of those,
this module takes only what concerns a model or a snapshot, and keeps the other words for the
program.
"""

from __future__ import annotations

import argparse
import itertools
import os
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from ._errors import ArgumentError, Error
from ._files import is_same_file, kind_by_name, kind_of
from ._native import parse_size

FILE_COMMANDS = ("plan", "check", "replay", "report", "explain")
FORMS = ("graph", "problem", "trace")
OUTPUTS = ("-o", "--output", "--log")


def _size(word: str) -> int:
    try:
        return parse_size(word)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _dim(word: str) -> tuple[str, int]:
    name, _, length = word.rpartition("=")
    if not name or not (length.isascii() and length.isdigit()) or int(length) >= 2**63:
        raise argparse.ArgumentTypeError(f"{word!r} is not NAME=LENGTH, such as batch=8")
    return name, int(length)


def _run_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "berth run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]",
        description="Runs a script with Berth under PyTorch, NumPy, CuPy and ONNX Runtime.",
        epilog="Under torchrun: torchrun --nproc-per-node 2 -m berth run SCRIPT",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda where torch has a card")
    add(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="keep the whole process within this; implies --swap",
    )
    add("--swap", action="store_true", help="page what does not fit: to disk, or off a card")
    add("--capacity", type=_size, metavar="SIZE", help="the limit on held memory")
    add("--offload", type=_size, metavar="SIZE", help="the budget for tensors saved for backward")
    add("--swap-dir", metavar="DIR", help="where the rest goes; default /var/tmp")
    add("--host-limit", type=_size, metavar="SIZE", help="the most that a card swaps to the host")
    add("--no-vmm", action="store_true", help="plain segments on a card, for legacy IPC and RDMA")
    add(
        "--children",
        action="store_true",
        help="serve the Python processes that the script starts too; --swap implies it",
    )
    add(
        "--explain",
        metavar="FILE",
        help="say what the memory is, and what limit to give: a page if FILE ends in .html, else "
        "JSON. A run that is killed leaves FILE.trace.csv, for berth explain or report",
    )
    add("--record", metavar="FILE", help="write a trace; of several ranks, t.rank0.csv and so on")
    add("-m", action="store_true", dest="is_module", help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def parse_run(words: list[str]) -> argparse.Namespace:
    """Exits on a mistake. `command` is the script or module, and then its own arguments."""
    parser = _run_parser()
    options = parser.parse_args(words)
    options.command = options.command[options.command[:1] == ["--"] :]
    if not options.command:
        parser.error("which script?")
    options.swap |= options.memory is not None
    options.children |= options.swap
    if options.device == "cpu" and (options.no_vmm or options.host_limit is not None):
        parser.error("--no-vmm and --host-limit are for a card, and not for --device cpu")
    if options.no_vmm and options.swap:
        parser.error("--no-vmm excludes --swap and --memory: what a card swaps is managed memory")
    if options.host_limit is not None and not options.swap:
        parser.error("--host-limit needs --swap")
    for flag, path in (("--record", options.record), ("--explain", options.explain)):
        if not options.is_module and is_same_file(options.command[0], path):
            parser.error(f"{flag} {path} would overwrite the script")
    if options.explain is not None and options.explain.endswith(".py"):
        parser.error(f"--explain takes the file to write, and {options.explain} is a script")
    if options.explain is not None and options.explain == options.record:
        parser.error("--explain and --record need two files")
    return options


class _FileParser(argparse.ArgumentParser):
    """The options of every command that reads a model or a snapshot. A mistake raises."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        add = self.add_argument
        add(
            "--dim",
            type=_dim,
            action="append",
            default=[],
            metavar="NAME=N",
            help="an ONNX dimension",
        )
        add("--inputs", metavar="FILE.npz", help="the arrays on which an ONNX model is run")
        add(
            "--card",
            type=int,
            metavar="N",
            help="of a snapshot or a profiler's trace, whose CPU is -1; default: the fullest",
        )
        add("-o", "--output", metavar="OUT", help="the file to write; - is standard output")

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(message)


def parse_convert(words: list[str]) -> argparse.Namespace:
    parser = _FileParser(
        prog="berth convert",
        description="Writes an ONNX or TFLite model, or a PyTorch snapshot, as a file of Berth's.",
    )
    parser.add_argument("file")
    parser.add_argument(
        "--to",
        choices=FORMS,
        help="default: a snapshot's trace; a model's graph, or for OUT.csv its problem",
    )
    parser.add_argument("--in-place", action="store_true", help="mark what may write over an input")
    return parser.parse_args(words)


@dataclass(frozen=True, kw_only=True)
class FileCommand:
    """A command of the C program that has been given a model or a snapshot."""

    name: str
    path: str
    dims: dict[str, int]
    inputs: str | None
    card: int | None
    output: str | None
    before: list[str]
    after: list[str]
    """The C program's words on each side of `path`, without `--output`."""

    @property
    def is_problem(self) -> bool:
        """Whether `path` is the value of `--problem`, and not the command's main input."""
        return self.before[-1:] == ["--problem"]

    def has(self, option: str) -> bool:
        return any(word.partition("=")[0] == option for word in self.before + self.after)

    def is_set(self, flag: str) -> bool:
        return flag in self.before + self.after or f"{flag}=true" in self.before + self.after

    def without(self, flag: str) -> FileCommand:
        before, after = (
            [word for word in side if word.partition("=")[0] != flag]
            for side in (self.before, self.after)
        )
        return replace(self, before=before, after=after)

    def outputs(self) -> list[str]:
        """The files that the C program would write."""
        pairs = itertools.pairwise(self.words(self.path))
        return [word for option, word in pairs if option in OUTPUTS]

    def words(self, path: str) -> list[str]:
        """The C program's arguments, with another path in the place of the model or snapshot."""
        output = [] if self.output is None else ["-o", self.output]
        return [*output, *self.before, path, *self.after]

    def words_in_another_folder(self, name: str) -> list[str]:
        """As `words`, for a program that runs in the folder of the file `name`."""
        words = self.words(f"./{name}" if name.startswith("-") else name)
        return [
            os.path.abspath(word) if option in (*OUTPUTS, "--swap-dir") and word != "-" else word
            for option, word in itertools.pairwise(["", *words])
        ]

    def settings(self) -> list[str]:
        """The C program's arguments that name neither the input nor the output."""
        return [word for word in self.before + self.after if word not in ("--", "--input")]


def _split(words: list[str]) -> list[str]:
    """--option=value as two words, for the options that matter here."""
    options = (
        "--input=",
        "--problem=",
        "--output=",
        "--log=",
        "--swap-dir=",
        "--dim=",
        "--card=",
        "--inputs=",
    )
    return [
        part
        for word in words
        for part in (word.split("=", 1) if word.startswith(options) else [word])
    ]


def _find_files(words: list[str]) -> list[int]:
    """The indices of the words that name a model or a snapshot to read."""
    inputs = [
        index
        for index in range(len(words))
        if index == 0 or words[index - 1] not in (*OUTPUTS, "--inputs")
    ]
    return [index for index in inputs if kind_of(words[index]) is not None]


def _find_file(words: list[str]) -> int:
    found = _find_files(words)
    if len(found) > 1:
        raise ArgumentError(
            "give only one model, snapshot or gzipped file; a TFLite model's plan is checked alone"
        )
    for word in words if not found else []:
        if kind_by_name(word) is not None:
            os.stat(word)
    if not found:
        raise ArgumentError(
            "--dim and --inputs are for an ONNX model, and --card for a PyTorch snapshot"
        )
    return found[0]


def parse_file_command(name: str, words: list[str]) -> FileCommand:
    options, words = _FileParser(add_help=False).parse_known_args(_split(words))
    index = _find_file(words)
    return FileCommand(
        name=name,
        path=words[index],
        dims=dict(options.dim),
        inputs=options.inputs,
        card=options.card,
        output=options.output,
        before=words[:index],
        after=words[index + 1 :],
    )


def needs_python(name: str, words: list[str]) -> bool:
    """Whether a command other than `run` is more than the C program can do alone."""
    if name not in FILE_COMMANDS or {"-h", "--help"} & set(words):
        return name == "convert"
    return bool(_find_files(_split(words)) or {"--dim", "--card", "--inputs"} & set(_split(words)))
