"""The package's copy of the C API is the headers'."""

import ctypes
import re
import subprocess
from pathlib import Path

import berth
from berth import _errors, _native, _structs
from berth.torch import _shim

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [*(ROOT / "include/berth").glob("*.h"), *(ROOT / "python/native").glob("*.h")]
HEADERS = "".join(path.read_text() for path in SOURCES)
KINDS = {
    "berth_status": "status",
    "berth_size_text": "size_text",
    "void": "void",
    "int": "int",
    "bool": "bool",
    "uint8_t": "u8",
    "const char *": "str",
    **dict.fromkeys(
        ["uint64_t", "size_t", "berth_buffer", "berth_token", "berth_announcement"], "u64"
    ),
    **dict.fromkeys(["uint32_t", "berth_tag", "berth_copy_kind", "berth_swap_advice"], "u32"),
    "berth_learning_reason": "u32",
}


def test_structs_and_constants_are_the_headers():
    facts = []
    for name, struct in _structs.ALL.items():
        for field, _ in struct._fields_:
            own = getattr(struct, field)
            facts.append(f"offsetof(berth_{name}, {field}) == {own.offset}")
            facts.append(f"sizeof(((berth_{name} *)0)->{field}) == {own.size}")
        facts.append(f"sizeof(berth_{name}) >= {ctypes.sizeof(struct)}")
        if not issubclass(struct, _structs.Sized):
            facts.append(f"sizeof(berth_{name}) == {ctypes.sizeof(struct)}")
    constants = {name: value for name, value in vars(_structs).items() if type(value) is int}
    facts += [f"BERTH_{name} == {value}u" for name, value in constants.items()]
    code = "#include <torch_shim.h>\n" + "".join(f'_Static_assert({f}, "{f}");\n' for f in facts)
    command = [
        "cc",
        "-fsyntax-only",
        f"-I{ROOT}/include",
        f"-I{ROOT}/python/native",
        "-x",
        "c",
        "-",
    ]
    done = subprocess.run(command, input=code, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert len(facts) > 200


def test_signatures_are_the_headers():
    def kind(words):
        return KINDS.get(words.strip()) or ("ptr" if "*" in words else words)

    declared = set()
    for result, name, words in re.findall(r"BERTH_API ([\w *]+?)berth_(\w+)\(([^)]*)\)", HEADERS):
        types = [re.sub(r"\w+$", "", " ".join(each.split())) for each in words.split(",")]
        declared.add((kind(result), name, *(kind(each) for each in types if each)))
    lines = (_native.SIGNATURES + _shim.SIGNATURES).splitlines()
    assert {tuple(line.split()) for line in lines if line} <= declared


def test_every_status_has_an_exception():
    statuses = {int(number) for number in re.findall(r"BERTH_ERR_\w+ = (\d+)", HEADERS)}
    assert statuses == set(_errors.BY_STATUS)


def test_every_public_name_has_a_docstring():
    things = [getattr(berth, name) for name in berth.__all__]
    for kind in [thing for thing in things if isinstance(thing, type)]:
        members = [member for name, member in vars(kind).items() if not name.startswith("_")]
        things += [each for each in members if callable(each) or isinstance(each, property)]
    assert [thing for thing in things if not thing.__doc__] == []


def test_importing_it_needs_neither_torch_nor_numpy(python):
    script = """
        import sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        import berth
        print(berth.plan([(0, 1, 8)]).arena_bytes)
        import berth.torch
    """
    done = python(script=script, status=1)
    assert done.stdout == "8\n"
    assert done.stderr.endswith("this needs torch: pip install torch\n")
