"""Prints a digest of each of PyTorch's operators, on its own samples, forward and backward.

operators.py COUNT takes that many operators by a seed, or all for 0.
"""

import random
import sys
import warnings
import zlib

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

SAMPLES = 12  # of each operator


def tensors_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def digest(result):
    total = 0
    for each in tree_leaves(result):
        if isinstance(each, torch.Tensor):
            each = (
                each.detach().clone().to_dense().resolve_conj().resolve_neg().reshape(-1).tolist()
            )
        total = zlib.crc32(repr(each).encode(), total)
    return total


def results(op):
    dtypes = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    for sample in random.Random(0).sample(samples, min(SAMPLES, len(samples))):
        torch.manual_seed(0)
        result = op(sample.input, *sample.args, **sample.kwargs)
        yield digest(result)
        outputs = [
            each for each in tensors_in(sample.output_process_fn_grad(result)) if each.requires_grad
        ]
        inputs = tensors_in([sample.input, sample.args, sample.kwargs])
        if outputs:
            loss = sum(each.to_dense().abs().sum() for each in outputs)
            inputs = [each for each in inputs if each.requires_grad]
            yield digest(torch.autograd.grad(loss, inputs, allow_unused=True))


def main():
    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(True, warn_only=True)  # which also fills empty tensors
    ops = [op for op in op_db if op.supported_dtypes("cpu")]
    for op in random.Random(13).sample(ops, int(sys.argv[1]) or len(ops)):
        try:
            found = list(results(op))
        except (RuntimeError, AssertionError) as error:  # as where a sample needs a card
            found = str(error)[:60]
        print(f"{op.name}.{op.variant_test_name}", repr(found), flush=True)


main()
