"""Runs every kernel of hyper-connections and n-gram embeddings once, on any kernel set."""

import numpy as np
import torch

from disagg.kernels.hyper import Injection
from disagg.kernels.ngram import GateSpec, Hashing, HostTable
from tests.disagg.kernels.batches import make_batch

COUNT, HIDDEN, END = 3, 350, 7  # the streams are no multiple of a vector, and wider than a block of columns
# A fresh prompt that is longer than the history, a fresh token, a token near the start, and two later chunks.
SPANS = [(0, 14), (0, 1), (2, 3), (20, 23), (40, 51)]
SLOTS = [4, 2, 5, 1, 3]
HASHING = Hashing([(1 << 53) + 12345, (1 << 52) + 777, (1 << 51) + 99, 31], [11, 13, 17, 19, 23, 29], END)


def batch_of(spans=SPANS, slots=SLOTS):
    """A token follows from its position, and every sixth ends a text."""
    tokens = [END if at % 6 == 3 else 900 - at for span in spans for at in range(*span)]
    return make_batch(spans, slots=slots, tokens=tokens)


TABLES = {"e4m3": (torch.float8_e4m3fn, torch.uint8), "bf16": (torch.bfloat16, torch.uint16)}
TABLES["fp32"] = torch.float32, torch.float32


def host_table(kind="bf16"):
    values = torch.randn(115, 5, generator=torch.Generator().manual_seed(1))
    dtype, bits = TABLES[kind]
    whole = values.to(dtype).view(bits).numpy()
    return HostTable(np.split(whole, [40, 80]), [whole], 0.75 if kind == "e4m3" else 1.0)


def run_all(kernels, batch, rows=slice(None), *, table="bf16"):
    """Returns each kernel's results by name. The batch has these `rows` of the inputs, and maybe padding."""
    generator, device, total = torch.Generator().manual_seed(0), kernels.device, len(batch.tokens)
    activation = torch.float32 if kernels.name == "native" else kernels.dtype

    def noise(*shape):
        return torch.randn(*shape, generator=generator).bfloat16().float().to(device)

    def per_row(width, dtype=activation):
        return noise(64, width)[rows][:total].to(dtype)

    width, hyper, ngram, found = COUNT * HIDDEN, kernels.hyper, kernels.ngram, {}
    found["spread"] = hyper.spread(per_row(HIDDEN, torch.float32), COUNT)
    injection = Injection(per_row(HIDDEN, torch.float32), per_row(9 + COUNT)[:, 9:])
    streams = per_row(width, torch.float32)
    found["injected"], found["injected by norm"] = streams.clone(), streams.clone()
    hyper.inject(found["injected"], injection)
    found["norm"] = hyper.norm(found["injected by norm"], COUNT, noise(width), 0.1, injection)
    found["first norm"] = hyper.norm(streams, COUNT, noise(width), 0.1, None)
    found["activate"] = hyper.activate(per_row(24)[:, :21], COUNT)
    found["mix"], found["zeros"] = hyper.mix(per_row(width), per_row(width), COUNT)

    tokens = found["tokens"] = (noise(6, 16, 1) * 3).abs().round() + END - 2
    held = ngram.table(host_table(table), HASHING)
    found["embed"] = ngram.embed(held, tokens, batch).cpu()  # which waits for a GPU while the table is held
    ngram.advance(batch.tokens.view(-1, 1), tokens, batch)
    found["gated"], found["convolved"] = streams.clone(), streams.clone()
    spec = GateSpec(COUNT, noise(width), noise(width), noise(width), 0.1)
    found["gate"] = ngram.gate_add(found["gated"], per_row(width + HIDDEN), spec)
    inputs = found["inputs"] = noise(6, 9, width).to(kernels.dtype)
    x = per_row(width)
    ngram.convolve_add(found["convolved"], x, noise(4, width), inputs, batch)
    ngram.advance(x, inputs, batch)
    return {name: tensor.float().cpu() for name, tensor in found.items()}


def is_state(name):
    return name in ("tokens", "inputs")
