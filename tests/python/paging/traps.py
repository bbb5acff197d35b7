"""Habits of programs that have broken other offloaders. Each prints a digest of its results."""

import copy
import ctypes
import json
import pickle
import sys
import threading
import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

OPTIMIZERS = "SGD Adam AdamW Adagrad Adadelta Adamax ASGD NAdam RAdam RMSprop Rprop Adafactor"


def push_out():
    """Twice the capacity, used twice."""
    filler = [torch.ones(1 << 20) for _ in range(24)]
    return sum(each.sum() for each in filler * 2)


def layers(count=8, width=1024):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def train(model, optimizer=None, loss_of=None, steps=3):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for step in range(steps):
        (loss_of(step) if loss_of else model(torch.randn(32, 1024))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*model.parameters(), *model.buffers(), torch.get_rng_state()]


def tied_weights():
    model = nn.Sequential(nn.Embedding(8192, 1024), nn.Linear(1024, 8192))
    model[1].weight = model[0].weight
    return train(model, loss_of=lambda _: model(torch.randint(8192, (8,))))


def weight_read_outside_its_module():
    model, x = nn.MultiheadAttention(1024, 8), torch.randn(16, 2, 1024)
    return train(model, loss_of=lambda _: model(x, x, x)[0])


def views():
    base = torch.randn(16, 64, 64, 32)
    kinds = [base.transpose(1, 3), base.to(memory_format=torch.channels_last), base[::3, :, 1::2]]
    kinds += [base[:1].expand(64, -1, -1, -1), base.view(2, 8, 2, 32, 64, 32)[..., 1:]]
    push_out()
    return [torch.tensor(each.stride()) for each in kinds] + [each * 2 for each in kinds]


def hidden_writes():
    weight, norm = torch.randn(1 << 20), nn.BatchNorm1d(1 << 17)
    for _ in range(2):
        push_out()
        weight.sum()
        weight.data.add_(1)
        norm(torch.randn(2, 1 << 17))
    push_out()
    return [weight, norm.running_mean]


def escaped_pointers():
    tensors = [torch.randn(1 << 20) for _ in range(3)]
    pointer, array, capsule = tensors[0].data_ptr(), tensors[1].numpy(), tensors[2].__dlpack__()
    push_out()
    ctypes.memset(pointer, 1, 3 << 20)
    array += 1
    torch.from_dlpack(capsule).mul_(2)
    push_out()
    return [*tensors, pickle.loads(pickle.dumps(tensors[0])), copy.deepcopy(tensors[1])]


def every_optimizer_on_every_tensor_at_once():
    ways = [(name, {"foreach": True}) for name in OPTIMIZERS.split()]
    ways += [(name, {"fused": True}) for name in ("SGD", "AdamW", "Adagrad")]
    for name, how in ways:
        model = layers(6)
        how |= {"momentum": 0.9} if name == "SGD" else {}
        yield from train(model, getattr(torch.optim, name)(model.parameters(), **how), steps=2)


def clipping_and_accumulation():
    model = layers(16)

    def loss_of(_):
        model(torch.randn(8, 1024)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        return model(torch.randn(8, 1024))

    return train(model, loss_of=loss_of, steps=2)


def saving_and_resuming():
    model = layers()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, steps=1)
    torch.save([model.state_dict(), optimizer.state_dict()], "state.pt")
    for mmap in (False, True):
        weights, state = torch.load("state.pt", mmap=mmap)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        yield from train(model, optimizer, steps=1)


def mapped_safetensors():
    odd = {"a": torch.ones(3, dtype=torch.uint8)}
    save_file(odd | {str(n): torch.randn(1 << 20) for n in range(20)}, "weights")
    weights = load_file("weights")
    weights["7"].add_(1)
    push_out()
    return [*weights.values(), *load_file("weights").values()]


def changing_order():
    experts = layers(12)

    def loss_of(step):
        with torch.no_grad():
            experts(torch.randn(step + 1, 1024))
        return sum(experts[n](torch.randn(8, 1024)) for n in torch.randperm(12)[:4])

    return train(experts, loss_of=loss_of, steps=5)


def compiled():
    model = layers()
    apply = torch.compile(lambda layer, x: torch.sin(layer(x)) * 2 + x, fullgraph=True)

    def loss_of(_):
        x = torch.randn(256, 1024, requires_grad=True)
        for layer in model:
            x = apply(layer, x)
        return x

    return train(model, loss_of=loss_of)


def recomputation():
    model = nn.Sequential(layers(), nn.BatchNorm1d(1024), nn.Dropout())
    x = torch.randn(64, 1024)
    return train(model, loss_of=lambda _: checkpoint(model, x, use_reentrant=False))


def offload():
    import berth.torch

    with berth.torch.offload("4MiB"):
        model = layers()
        return train(model, loss_of=lambda _: model(torch.randn(1024, 1024)), steps=2)


def operand_above_the_capacity():
    model = nn.Linear(1024, 20000)
    return train(model, torch.optim.SGD(model.parameters(), fused=True), steps=2)


def kernels_that_use_the_stack_below_its_pointer():
    model = nn.LSTM(512, 512, 3)
    return train(model, loss_of=lambda _: model(torch.randn(40, 32, 512))[0], steps=2)


def growing_sizes():
    caches = [torch.randn(256, 1024) for _ in range(32)]
    for _ in range(6):
        for index, cache in enumerate(caches):
            caches[index] = torch.cat([cache, cache[-64:] * 2])
    return caches


def threads():
    arrays = [[torch.randn(1 << 20) for _ in range(8)] for _ in range(4)]

    def work(own):
        for each in own * 3:
            np.negative(each.mul_(1.5).numpy(), out=each.numpy())

    workers = [threading.Thread(target=work, args=(own,)) for own in arrays]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return [each for own in arrays for each in own]


def forked_workers():
    data = torch.utils.data.TensorDataset(torch.randn(96, 1 << 18))
    loader = torch.utils.data.DataLoader(data, 8, shuffle=True, num_workers=2, timeout=100)
    return [batch.sum(1) + push_out() for (batch,) in loader]


TRAPS = [
    tied_weights,
    weight_read_outside_its_module,
    views,
    hidden_writes,
    escaped_pointers,
    every_optimizer_on_every_tensor_at_once,
    clipping_and_accumulation,
    saving_and_resuming,
    mapped_safetensors,
    changing_order,
    compiled,
    recomputation,
    offload,
    operand_above_the_capacity,
    kernels_that_use_the_stack_below_its_pointer,
    growing_sizes,
    threads,
    forked_workers,
]

if __name__ == "__main__":
    for trap in TRAPS:
        torch.manual_seed(0)
        digests = [zlib.crc32(each.detach().contiguous().numpy()) for each in trap()]
        stats = sys.modules["berth"].stats() if "berth" in sys.modules else None
        read, held = (
            (stats.paging.read_bytes, stats.peak_held_bytes) if stats and stats.paging else (0, 0)
        )
        print(json.dumps([trap.__name__, digests, read, held]), flush=True)
