#!/usr/bin/env python3
"""Plan the ONNX and TFLite models in a folder, and prove each plan on a real runtime.

Each model is planned as it is, and with --in-place --reorder. Each proof is then tried on a plan
with an overlap planted in it, which it must refuse.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from run import print_table

import berth
from berth._formats import tflite
from berth._formats.onnx import in_order

np: Any = importlib.import_module("numpy")
onnx: Any = importlib.import_module("onnx")
runtime: Any = importlib.import_module("onnxruntime")
Offsets = dict[str, int]
LOWER = ["--in-place", "--reorder"]


def with_random_weights(model: Any, chance: Any) -> Any:
    """A light model's weights come from ConstantOfShape, all alike, so its outputs say nothing."""
    graph = model.graph
    shapes = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    for node in [n for n in graph.node if n.op_type == "ConstantOfShape" and n.input[0] in shapes]:
        shape, name = shapes[node.input[0]], node.output[0]
        values = chance.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        values = 1 + abs(values) if name in variances else values
        graph.initializer.append(onnx.numpy_helper.from_array(values.astype("float32"), name))
        graph.node.remove(node)
    model.ir_version = max(model.ir_version, 4)  # from which a weight need not be an input too
    return model


def open_session(model: Any, outputs: Collection[str]) -> Any:
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry(
        "session.disable_prepacking", "1"
    )  # which changes the last bits
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return runtime.InferenceSession(model.SerializeToString(), options)


def run_into(model: Any, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
    """The kernels read and write these very arrays."""
    session = open_session(model, outputs)
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, each in arrays.items():
            bind(name, "cpu", 0, each.dtype, each.shape, each.ctypes.data)
    session.run_with_iobinding(binding)


class OnnxProof:
    """Runs each node alone, on inputs that it reads from the arena, into which it writes."""

    def __init__(self, path: Path) -> None:
        chance = np.random.default_rng(0)
        self.model = with_random_weights(onnx.load(path), chance)
        graph = self.model.graph
        weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        self.inputs = {}
        for each in (each for each in graph.input if each.name not in weights):
            kind = each.type.tensor_type
            values = chance.normal(size=[axis.dim_value for axis in kind.shape.dim])
            self.inputs[each.name] = values.astype(
                onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            )
        self.results = [each.name for each in graph.output]
        made = [name for node in graph.node for name in node.output if name]
        results = open_session(self.model, made).run(made, self.inputs)
        self.plain = weights | self.inputs | dict(zip(made, results, strict=True))
        if any(
            np.ptp(self.plain[name]) == 0 or not np.isfinite(self.plain[name]).all()
            for name in self.results
        ):
            sys.exit(f"{path}: an output is constant or not finite, and would prove nothing")

    def holds(self, offsets: Offsets, arena_bytes: int, in_place: Collection[str]) -> bool:
        """`in_place` has the outputs that may write over an input."""
        arena = np.zeros(arena_bytes, "uint8")

        def place(name: str) -> Any:
            like = self.plain[name]
            if name not in offsets:
                return like
            return arena[offsets[name] :][: like.nbytes].view(like.dtype).reshape(like.shape)

        def are_right(names: Any) -> bool:
            return all(place(name).tobytes() == self.plain[name].tobytes() for name in names)

        for name, values in self.inputs.items():
            place(name)[...] = values
        for node in self.model.graph.node:
            outputs = [name for name in node.output if name in offsets]
            inner = [
                n
                for a in node.attribute
                for each in a.g.node
                for n in each.input
                if n in self.plain
            ]
            inputs = {name: place(name) for name in [*node.input, *inner] if name}
            if outputs:
                run_into(self._alone(node, inputs), inputs, {name: place(name) for name in outputs})
            taken = {offsets[name] for name in outputs if name in in_place}
            kept = [name for name in inputs if offsets.get(name) not in taken]
            if not are_right([*kept, *outputs]):  # the inputs too: a kernel may read them late
                return False
        return are_right(self.results)

    def _alone(self, node: Any, inputs: dict[str, Any]) -> Any:
        helper = onnx.helper
        typed = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape
            )
            for name, each in inputs.items()
        ]
        versions = {"opset_imports": self.model.opset_import, "ir_version": self.model.ir_version}
        return helper.make_model(helper.make_graph([node], "alone", typed, []), **versions)


def overlaps(path: Path, offsets: Offsets) -> Iterator[Offsets]:
    """Plans in which a node's output lies on a tensor that a later node still reads."""
    model: Any = berth._formats.read(path)
    for lasting, other in itertools.permutations(model._lives(), 2):
        (value, lower, upper), (intruder, born, _) = lasting, other
        if lower < born < upper - 1 and value.name in offsets and intruder.name in offsets:
            yield offsets | {intruder.name: offsets[value.name]}
    for node in model.nodes:  # in a chain, there is only the node's own input
        for value, intruder in itertools.product(node.inputs, node.outputs):
            is_wrong = intruder.base is None and value not in node.overwritable
            if is_wrong and value.name in offsets and intruder.name in offsets:
                yield offsets | {intruder.name: offsets[value.name]}


def prove_onnx(path: Path, plan: berth.Plan, folder: Path) -> list[str]:
    model: Any = berth._formats.read(path)
    ordered = folder / "ordered.onnx"
    ordered.write_bytes(in_order(path, model.numbers_in(plan.order)))
    proof, names = OnnxProof(ordered), [str(each.id) for each in plan.problem]
    offsets = dict(zip(names, plan.offsets, strict=True))
    in_place = {names[index] for index in plan.in_place}
    if not proof.holds(offsets, plan.arena_bytes, in_place):
        return ["", "WRONG", ""]
    is_blind = proof.holds(next(overlaps(ordered, offsets)), 2 * plan.arena_bytes, in_place)
    return ["", "equal", "MISSED" if is_blind else "caught"]


def run_micro(content: bytes) -> tuple[list[bytes], int]:
    """The outputs of several runs on random inputs, and the bytes of the arena's planned part."""
    micro: Any = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
    schema: Any = importlib.import_module("ai_edge_litert.schema_py_generated")
    main = schema.Model.GetRootAs(content).Subgraphs(0)
    interpreter = micro.Interpreter.from_bytes(content, arena_size=1 << 22)
    chance, outputs = np.random.default_rng(0), []
    for _ in range(8):
        for index in range(main.InputsLength()):
            details = interpreter.get_input_details(index)
            spread = 1 if details["dtype"] == np.float32 else np.iinfo(details["dtype"]).max
            values = chance.uniform(-spread, spread, details["shape"]) * chance.random()
            interpreter.set_input(values.astype(details["dtype"]), index)
        interpreter.invoke()
        outputs += [
            interpreter.get_output(index).tobytes() for index in range(main.OutputsLength())
        ]
    with tempfile.TemporaryFile("w+") as text:
        saved = os.dup(2)
        os.dup2(text.fileno(), 2)
        interpreter.print_allocations()
        os.dup2(saved, 2)
        os.close(saved)
        text.seek(0)
        return outputs, int(re.findall(r"allocation head (\d+)", text.read())[0])


def prove_tflite(path: Path, plan: berth.Plan, folder: Path) -> list[str]:
    planned = folder / "planned.tflite"
    command = [sys.executable, "-m", "berth", "plan", str(path), "-o", str(planned)]
    subprocess.run(command + LOWER * bool(plan.order), check=True, capture_output=True)
    (wanted, before), (found, after) = (run_micro(each.read_bytes()) for each in (path, planned))
    file = tflite.File(planned)
    arenas = f"{before:,} to {after:,}"
    if found != wanted:
        return [arenas, "WRONG", ""]
    if len(set(wanted)) <= len(wanted) // 8:
        return [arenas, "equal, but constant", ""]
    offsets = {file.name(place): offset for place, offset in file.offsets().items() if offset >= 0}
    # A kernel may happen to read each byte before it writes there.
    planted = itertools.islice(overlaps(planned, offsets), 20)
    is_caught = any(run_micro(file.with_plan(each))[0] != wanted for each in planted)
    return [arenas, "equal", "caught" if is_caught else "MISSED"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rows = []
    for ending, prove in (("onnx", prove_onnx), ("tflite", prove_tflite)):
        for path, lower in itertools.product(sorted(folder.glob(f"*.{ending}")), (False, True)):
            try:
                plan = berth.plan(path, in_place=lower, reorder=lower)
            except berth.Error as error:
                sys.exit(f"{error}\nThis check needs models whose shapes are fixed.")
            gap = f"{plan.arena_bytes / plan.lower_bound_bytes - 1:.2%}"
            with tempfile.TemporaryDirectory() as scratch:
                verdicts = prove(path, plan, Path(scratch))
            name = " ".join([path.name, *LOWER * lower])
            rows.append([name, f"{len(plan.offsets)}", f"{plan.arena_bytes:,}", gap, *verdicts])
    if not rows:
        sys.exit(f"{folder} has no .onnx or .tflite file")
    header = [
        "Model",
        "Tensors",
        "Arena",
        "Over the bound",
        "TFLite Micro's, before and after",
        "Outputs",
        "A planted overlap",
    ]
    print_table("Plans, in bytes", header, rows)
    return int(any(cell in ("WRONG", "MISSED") for row in rows for cell in row))


if __name__ == "__main__":
    sys.exit(main())
