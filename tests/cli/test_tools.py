"""The examples, the benchmark and the GPU check run. No test looks at a time."""

import json

import pytest

TINY = "op,id,size\nalloc,a,3000000\nalloc,b,100\nfree,a,\nstep,,\n"


@pytest.mark.parametrize("device", ["host", "cuda"])
def test_the_streams_example(berth, device):
    done = berth.run(berth.build / "examples/example_streams", device, stand_in={})
    assert (done.returncode, done.stdout) == (0, "0 1 2 3 4 5 6 7 in 48 MiB\n")


def test_the_device_example(berth):
    done = berth.run(berth.build / "examples/example_own_device")
    assert done.returncode == 0
    assert "segments        passed" in done.stdout
    assert done.stdout.endswith("The device works.\n")


@pytest.mark.parametrize("allocator", ["berth", "malloc"])
def test_the_benchmark_of_calls(berth, allocator):
    done = berth.run(berth.build / "bench/bench_calls", allocator, "trace", berth.write(TINY), 2)
    assert set(json.loads(done.stdout)) == {"cold", "warm", "tail"}


def gpu_check(berth, **settings):
    script = berth.root / "scripts/gpu-check"
    return berth.run(script, berth.build, "report.md", berth.write(TINY), stand_in=settings)


def test_the_gpu_check_writes_one_report(berth):
    done = gpu_check(berth)
    report = (berth.folder / "report.md").read_text()
    assert done.returncode == 0, report
    assert "stand-in, not a card" in report
    assert report.count("| passed") == 12 + 4
    for row in ("| cuMemSetAccess | 2 MiB |", "| trace | berth |", "| trace | cuMemAllocAsync |"):
        assert row in report


def test_one_failure_of_the_gpu_check_hides_no_other_case(berth):
    done = gpu_check(berth, STAND_IN_CORRUPT="40")
    assert done.returncode == 1
    assert "had changed" in done.stdout
    assert "| trace | cuMemAlloc |" in done.stdout
    assert "3 cases FAILED" in done.stdout


def test_the_gpu_check_without_a_card_writes_no_report(berth):
    done = gpu_check(berth, STAND_IN_CARDS="0")
    assert done.returncode == 1
    assert "needs an NVIDIA card" in done.stderr
    assert not (berth.folder / "report.md").exists()
