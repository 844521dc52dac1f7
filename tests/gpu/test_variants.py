"""Which compiled variants of the kernels a runner launches, on meta tensors.

Triton compiles a variant for each pattern of arguments that are None, 1 or multiples of 16. A new variant
stalls a request while it compiles, and may order its sums differently. The interpreter shows neither.
"""

import inspect
from collections import defaultdict

import pytest
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

from cache_manager import KVPool
from disagg.models.adapters import AdapterLimits, AdapterSlots
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.speculation import Speculation
from disagg.runner.graph import GraphRunner
from tests.gpu.published import META, MODELS, loader, step, streams

pytestmark = pytest.mark.triton

# A row of q, k and v is 56 wide. 16 does not divide that, but it divides the width of q.
HYBRID = MODELS["Qwen3.5-0.8B"] | {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}


def variant(name, value):
    """What Triton knows of a pointer or a stride when it compiles. Other numbers are left out."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.storage_offset() * value.itemsize % 16 == 0
    return (value == 1, value % 16 == 0) if name.endswith("_stride") else value is None


@pytest.fixture
def variants(monkeypatch):
    """The variants launched so far, by the kernel's name. No kernel runs."""
    launched = defaultdict(set)

    def launcher(kernel, _grid):
        def launch(*arguments, **_):
            names = inspect.signature(kernel.fn).parameters
            launched[kernel.fn.__name__].add(tuple(map(variant, names, arguments)))

        return launch

    for kind in (triton.JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "__getitem__", launcher, raising=False)
    return launched


def start(speculation=None, limits=None):
    load = loader(HYBRID)
    load.adapters = AdapterSlots(load.kernels, limits)
    runner = GraphRunner(load, 4, speculation, graphs=False, max_prefill_tokens=64)
    runner.attach(KVPool(runner.layout, 8, 1, device=META))  # one slot has the strides of the rehearsal's
    return runner


def test_a_row_takes_the_same_recurrence_alone_as_in_a_batch(variants):
    runner = start()
    for lengths in ([1], [1, 1, 1], [1, 20]):
        runner.launch(step(lengths, SamplingParams()))
    assert len(variants["_step"]) == 1


def test_the_first_accepted_drafts_compile_nothing(variants):
    runner = start(Speculation("ngram"))
    runner.launch(step([1], SamplingParams()))
    before = set(variants["_step"]), set(variants["_convolve"])
    runner.launch(streams(1, drafts=2))
    assert (variants["_step"], variants["_convolve"]) == before


def test_only_a_runner_with_slots_launches_the_kernels_of_adapters(variants):
    of_adapters = {"_shrink", "_embed_terms", "_adapters_of_rows"}
    start().launch(step([1, 20], SamplingParams()))
    assert not of_adapters & variants.keys()
    start(limits=AdapterLimits(2, 16)).launch(step([1, 20], SamplingParams()))
    assert of_adapters <= variants.keys()


def test_the_first_step_with_an_adapter_compiles_nothing(variants, monkeypatch):
    monkeypatch.setattr("disagg.runner.graph.INTERPRETED", False)  # so that the runner warms up
    runner = start(Speculation("mtp"), AdapterLimits(2, 16))
    before = {name: set(each) for name, each in variants.items()}
    first = step([1, 1, 20], SamplingParams(prompt_logprobs=0))
    first.inputs[1].setup.adapter = 2
    runner.launch(first)
    runner.launch(streams(3, drafts=2, asked=2))
    assert variants == before


def test_a_runners_memory_includes_its_slots(variants):
    """A slot of the head alone has 16 numbers of 2 bytes for each token."""
    two, three = (start(limits=AdapterLimits(slots, 16)) for slots in (2, 3))
    each = three.device_bytes() - two.device_bytes()
    assert each > HYBRID["vocab_size"] * 16 * 2
    assert two.device_bytes() - start().device_bytes() >= 2 * each
