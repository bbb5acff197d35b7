"""ONNX Runtime's sessions on Berth."""

import onnx
import onnx.parser
import pytest
from manual import examples

MODEL = """<ir_version: 8, opset_import: ["" : 17]> model (float[n, 1024] x) => (float[n, 1] y) {
    a = Erf (x)
    b = Softmax (a)
    c = Sin (b)
    d = Cos (c)
    e = Concat <axis = 1> (a, b, c, d)
    y = ReduceMax <axes = [1]> (e)
}"""
START = """
import numpy, onnxruntime
def run(rows, session=None):
    session = session or onnxruntime.InferenceSession("model.onnx")
    x = numpy.random.default_rng(rows).random((rows, 1024), "f")
    return session.run(None, {"x": x})[0].sum()
"""


@pytest.fixture(autouse=True)
def model(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")


def test_later_sessions_allocate_from_berth_and_give_the_same(python):
    script = """
earlier = onnxruntime.InferenceSession("model.onnx")
import berth.onnxruntime
berth.onnxruntime.install()
berth.onnxruntime.install()
wanted = run(1024, earlier)
own = onnxruntime.SessionOptions()
own.add_session_config_entry("session.use_env_allocators", "0")
run(1024, onnxruntime.InferenceSession("model.onnx", own))
assert berth.stats().peak_live_bytes == 0
assert run(1024) == wanted
assert berth.stats().peak_live_bytes >= 32 << 20
assert berth.stats().live_bytes == 0
"""
    python(script=START + script)


def test_a_run_may_still_ask_to_shrink_arenas(python):
    script = """
import berth.onnxruntime
berth.onnxruntime.install()
options, key = onnxruntime.RunOptions(), "memory.enable_memory_arena_shrinkage"
options.add_run_config_entry(key, "cpu:0")
session = onnxruntime.InferenceSession("model.onnx")
assert session.run(None, {"x": numpy.ones((2, 1024), "f")}, options)[0].shape == (2, 1)
options.add_run_config_entry(key, "cpu:0;gpu:1")
assert options.get_run_config_entry(key) == "gpu:1"
"""
    python(script=START + script)


def test_a_run_beyond_the_capacity_raises_and_the_session_goes_on(python):
    script = """
import berth.onnxruntime, pytest
wanted = run(16)
berth.onnxruntime.install(capacity="20MiB")
session = onnxruntime.InferenceSession("model.onnx")
with pytest.raises(Exception, match="bad_alloc"):
    run(1024, session)
assert run(16, session) == wanted
assert berth.stats().live_bytes < 1 << 20
"""
    python(script=START + script)


@pytest.mark.parametrize(
    ("flags", "check"),
    [
        ([], "stats.peak_live_bytes >= 128 << 20"),
        (["--capacity=64MiB"], "stats.peak_live_bytes < 64 << 20"),
        (["--capacity=64MiB", "--swap"], "stats.swap.evicted_bytes >= 32 << 20"),
    ],
)
def test_berth_run_serves_sessions_except_under_a_hard_capacity(python, flags, check):
    wanted = python(script=START + "print(run(4096))").stdout
    script = f"{START}print(run(4096))\nimport berth\nstats = berth.stats()\nassert {check}"
    assert python("-m", "berth", "run", *flags, "script.py", script=script).stdout == wanted


@pytest.mark.parametrize(
    "call",
    [
        "create_and_register_allocator(cpu, small)",
        "create_and_register_allocator_v2('CPUExecutionProvider', cpu, {}, small)",
    ],
)
def test_a_scripts_own_shared_allocator_is_not_forced_on_its_sessions(python, call):
    script = f"""{START}
kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
cpu = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
small = onnxruntime.OrtArenaCfg(2 << 20, -1, -1, -1)
onnxruntime.{call}
print(run(1024))
"""
    wanted = python(script=script).stdout
    assert python("-m", "berth", "run", "script.py", script=script).stdout == wanted


def test_the_manuals_example_runs_on_berth(python):
    (example,) = examples("onnxruntime", "python")
    check = "\nrun(256, session)\nassert berth.stats().peak_live_bytes >= 8 << 20"
    python(script=START + example + check)
