"""`berth run --swap` and `--memory`: limits, children, libc, messages and failures."""

import re
import signal
import sys
from pathlib import Path

import pytest

RUN = ["-m", "berth", "run"]
SMALL = [*RUN, "--swap", "--capacity", "32MiB"]
ARRAYS = """
import numpy as np
arrays = [np.full(1 << 19, float(n)) for n in range(COUNT)]
def check():
    assert all(each.min() == each.max() == n for n, each in enumerate(arrays))
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
"""


def arrays(mebibytes, rest):
    return ARRAYS.replace("COUNT", str(mebibytes // 4)) + rest


def test_it_says_once_where_it_swaps_and_sums_up(python, tmp_path):
    script = arrays(100, "check(); import berth; print(berth.stats().paging.away_bytes >> 20)")
    done = python(*SMALL, "--swap-dir", ".", "script.py", script=script)
    start, summary = done.stderr.splitlines()
    assert start.startswith("berth: memory is short")
    assert f"is swapped to {tmp_path}" in start
    assert re.search(r"peak held 32 MiB.*resident .*away .*read .*written .*waited", summary)
    assert 64 <= int(done.stdout) <= 76
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_calls_through_libc_take_pages_that_are_away(python):
    assert len(python(*SMALL, Path(__file__).with_name("libc_calls.py")).stdout.split()) == 9


def test_a_real_fault_reaches_faulthandler_also_after_a_subprocess(python):
    rest = "faulthandler.enable(); subprocess.run('true'); check(); ctypes.string_at(0)"
    script = "import ctypes, faulthandler, subprocess" + arrays(64, rest)
    done = python(*SMALL, "script.py", script=script, status=-signal.SIGSEGV)
    assert "Fatal Python error: Segmentation fault" in done.stderr


def test_arrays_give_way_to_the_rest_of_the_process(python):
    rest = "others = [b'x' * (8 << 20) for _ in range(16)]; check(); print(peak())"
    assert (
        200
        < int(python(*RUN, "--memory", "256MiB", "script.py", script=arrays(400, rest)).stdout)
        <= 256
    )


def test_a_limit_that_other_memory_passes_is_reported(python):
    script = """
        import time, numpy
        others = b"x" * (200 << 20)
        time.sleep(0.5)
        numpy.ones(1 << 20)
    """
    said = python(*RUN, "--memory", "128MiB", "script.py", script=script, status=1).stderr
    assert "has passed its limit of 128 MiB" in said
    assert "give it at least" in said


def test_every_thread_has_a_stack_for_signals(python):
    script = """
        import ctypes, threading
        def show():
            stack = (ctypes.c_size_t * 3)()
            ctypes.CDLL(None).sigaltstack(None, stack)
            print(stack[2] >> 10)
        show(), threading.Thread(target=show).start()
    """
    assert python(*SMALL, "script.py", script=script).stdout == "256\n256\n"


def test_a_large_array_of_zeros_takes_nothing(python):
    script = (
        "import berth, numpy; print(numpy.zeros(1 << 25).sum(), berth.stats().paging.written_bytes)"
    )
    assert python(*SMALL, "script.py", script=script).stdout == "0.0 0\n"


def test_with_no_limit_it_takes_the_containers(python, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(f"{300 << 20}\n")
    script = arrays(400, "check(); print(peak())")
    done = python(*RUN, "--swap", "script.py", script=script, BERTH_SYSTEM_ROOT=str(tmp_path))
    assert 150 < int(done.stdout) < 300


def test_a_limit_that_is_too_small_says_what_would_do(python):
    done = python(*RUN, "--memory", "16MiB", "script.py", script=arrays(100, "check()"), status=2)
    (enough,) = re.findall(r"too small.* at least (\d+MiB)", done.stderr)
    python(*RUN, "--memory", enough, "script.py")
    assert (
        "at least 18 MiB"
        in python(*RUN, "--swap", "--capacity", "1MiB", "script.py", status=2).stderr
    )


def test_a_full_disk_is_an_error_that_the_program_can_catch(python):
    rest = """
resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20,) * 2)
try:
    np.ones(1 << 23)
except MemoryError:
    print("refused")
check()
"""
    script = "import resource" + arrays(64, rest)
    assert python(*SMALL, "script.py", script=script).stdout == "refused\n"


def test_a_mapped_file_that_is_overwritten_ends_the_program_with_one_message(python):
    script = """
        import torch
        torch.save(torch.ones(1 << 22), "w.pt")
        weights = torch.load("w.pt", mmap=True)
        torch.save(torch.zeros(1 << 21), "w.pt")
        print(weights.sum())
    """
    done = python(*SMALL, "--device", "cpu", "script.py", script=script, status=3)
    assert done.stdout == ""
    assert done.stderr.count("cannot go on") == 1
    assert "w.pt: the file was written to after it was mapped" in done.stderr


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_install_pages_under_berth_run_and_else_gives_the_command(python, library):
    install = (
        f"import berth.{library}, berth.numpy; berth.{library}.install(capacity='32MiB', swap=True)"
    )
    script = install + arrays(64, "check(); print(berth.stats().peak_held_bytes >> 20)")
    assert "`berth run --swap script.py`" in python(script=script, status=1).stderr
    assert python(*RUN, "--swap", "script.py").stdout == "32\n"


@pytest.mark.parametrize(
    ("flags", "served"), [([], False), (["--children"], True), (["--swap"], True)]
)
def test_children_are_served_and_keep_their_own_sitecustomize(python, tmp_path, flags, served):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("MARK = 7")
    script = """
        import os, subprocess, sys
        child = "import numpy, sitecustomize; a = numpy.ones(1 << 24); print(sitecustomize.MARK)"
        subprocess.run([sys.executable, "-c", child], check=True)
    """
    path = ":".join([str(tmp_path / "own"), *filter(None, sys.path)])
    done = python(*RUN, *flags, "script.py", script=script, PYTHONPATH=path)
    assert done.stdout == "7\n"
    assert bool(re.search(r"berth \(process \d+\): host: peak live 128", done.stderr)) == served


def test_without_swap_no_handler_is_installed(python):
    script = 'print(open("/proc/self/status").read().split("SigCgt:")[1].split()[0])'
    caught = [
        int(python(*RUN, *flags, "script.py", script=script).stdout, 16)
        for flags in ([], ["--swap"])
    ]
    assert [bool(mask >> (signal.SIGSEGV - 1) & 1) for mask in caught] == [False, True]
