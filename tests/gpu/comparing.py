"""Runs one call on the CPU's reference and on the device."""

import dataclasses
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from disagg.runner.rows import Fields, PageTables, Shape

# The interpreter computes in numpy, which warns of what happens in lanes that are masked out.
MARKS = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def moved(value, device):
    """A copy with the same strides, of a tensor or of all those in a dict or a dataclass."""
    if isinstance(value, dict):
        return {name: moved(each, device) for name, each in value.items()}
    if dataclasses.is_dataclass(value):
        return type(value)(**moved(vars(value), device))
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(value)


def rows(count, width, dtype):
    """Random rows with gaps between them."""
    return torch.randn(count, width + 3).to(dtype)[:, 3:]


def close(found, expected, dtype):
    """Within a few of the dtype's roundings, of each value or of a typical one."""
    tolerance = 1e-4 if dtype == torch.float32 else 4e-2
    found, expected = found.float().cpu(), expected.float()
    typical = expected.nan_to_num().square().mean().sqrt().item()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=2 * tolerance * typical, equal_nan=True)


def call(kernels, name, *arguments):
    return getattr(kernels, name)(*(moved(each, kernels.device) for each in arguments))


def padded(batch, device, extra=2):
    """As the runner gives it to a graph."""
    count, sequences = len(batch.tokens), len(batch.lengths)
    fields = Fields()
    for s, (start, end) in enumerate(pairwise(batch.starts.tolist())):
        first, tokens = int(batch.lengths[s]) - end + start, batch.tokens[start:end].tolist()
        fields.add(s + 1, int(batch.slots[s]), first, tokens, answer=bool(batch.stepwise[s]))
    shape = Shape(batch.longest, count + extra, sequences + extra, count + extra, True)
    flat = shape.pack(fields)
    tables = functional.pad(torch.stack([batch.page_table, *batch.window_tables.values()]), (0, 0, 1, 0))
    tables = PageTables(tuple(batch.window_tables), tables.to(device))
    return shape.view(torch.from_numpy(flat).to(device), tables, drafts=True)
