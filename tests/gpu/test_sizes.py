"""Shapes, devices and memory at published models' sizes, on meta tensors."""

import weakref
from collections import Counter

import pytest
import torch
import transformers
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from cache_manager import KVPool
from disagg.errors import DisaggError
from disagg.models.outline import outline
from disagg.models.rotary import rotary_table
from disagg.protocol.sampling_params import SamplingParams
from disagg.runner.cuda import DeviceQueue
from disagg.runner.graph import GraphRunner
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.sizing import check_fits_card, pool_size
from tests.gpu.published import META, MODELS, loader, step

pytestmark = pytest.mark.triton

CARD = 80 * 10**9


_results = {}  # each result's shape, strides and dtype, keyed by the operation and its arguments


def _describe(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else (type(value), value)


def _operate(function, arguments, options):
    """Runs an operation. torch works out many a meta tensor's shape slowly, and layers repeat each other."""
    if function.is_view or function._schema.is_mutable:
        return function(*arguments, **options)
    key = function, _describe(arguments), _describe([*options.items()])
    if known := _results.get(key):
        return torch.empty_strided(*known[:2], dtype=known[2], device=META)
    result = function(*arguments, **options)
    if isinstance(result, torch.Tensor) and result.is_meta and _is_new(result, arguments):
        _results[key] = result.shape, result.stride(), result.dtype
    return result


def _is_new(tensor, arguments):
    """Returns whether a tensor shares its memory with none of an operation's arguments."""
    given = (each for group in arguments for each in (group if isinstance(group, list | tuple) else [group]))
    storage = tensor.untyped_storage()
    return not any(isinstance(each, torch.Tensor) and each.untyped_storage() is storage for each in given)


class Meter(TorchDispatchMode):
    """Counts the bytes of the meta tensors that are made under it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = _operate(function, arguments, options or {})
        self.calls[function.__name__.partition(".")[0]] += 1
        for each in [result] if isinstance(result, torch.Tensor) else tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.is_meta and _is_new(each, arguments):
                self._add(size := each.untyped_storage().nbytes())
                weakref.finalize(each.untyped_storage(), self._add, -size)
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def peak_of(action):
    with Meter() as meter:
        action()
    return meter.peak


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Kernels are only counted. Each must be given the device's tensors alone."""
    counted = Counter()

    def launch(kernel, *arguments, grid, **options):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor))
        assert all(0 < size < limit for size, limit in zip(grid, (2**31, 2**16, 2**16), strict=False))
        counted[kernel.fn.__name__] += 1

    for kind in (triton.JITFunction, InterpretedFunction):
        monkeypatch.setattr(
            kind,
            "__getitem__",
            lambda kernel, grid: lambda *a, **o: launch(kernel, *a, grid=grid),
            raising=False,
        )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (CARD, CARD))
    return counted


@pytest.fixture(autouse=True)
def unfilled_rotary_tables(monkeypatch):
    """A table has its real size. Computing all its rows takes seconds, and the meta device drops them."""

    def table(config, head_dim, positions, base):
        return rotary_table(config, head_dim, 1, base).expand(positions, -1, -1)

    monkeypatch.setattr("disagg.models.loader.rotary_table", table)


CONFIGS = MODELS | {
    "gemma-3-27b": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 62,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "sliding_window": 1024,
    },
    # DeepSeek-V3 with 8 of its 61 layers.
    "deepseek-v3": transformers.DeepseekV3Config(num_hidden_layers=8).to_dict(),
    # Two models whose indexers' scores grow with the context, each with four of its layers.
    "glm-5.2": transformers.GlmMoeDsaConfig(num_hidden_layers=4, index_topk_pattern="FSFS").to_dict(),
    "qwen4": transformers.AutoConfig.for_model("qwen4_moe_text", num_hidden_layers=4).to_dict(),
}


def worker(tp):
    options = EngineOptions(load_format="dummy")
    return WorkerSpec(id="", role="decode", model="", options=options, tp=tp, gpus=["0"] * tp)


def start(name, tp=1, **sizes):
    load = loader(CONFIGS[name], tp=tp, max_model_len=262144)
    sizes = {"max_num_seqs": 256, "max_prefill_tokens": 8192} | sizes
    return load, GraphRunner(load, graphs=False, **sizes)


@pytest.mark.parametrize(
    ("name", "tp", "billions"),
    [
        ("Qwen3.5-0.8B", 1, 0.75),
        ("Qwen3.5-9B", 1, 9),
        ("Qwen3.6-27B", 1, 27),
        ("Qwen3.5-35B-A3B", 2, 35),
        ("Qwen3-Next-80B-A3B", 4, 80),
        ("Qwen3-30B-A3B", 1, 30.5),
        ("Llama-3.1-8B", 8, 8),
        ("Nemotron-3-Nano-30B-A3B", 1, 31.6),
        ("Nemotron-3-Super-120B-A12B", 8, 120),
        ("granite-4.0-h-tiny", 2, 7),
        ("gemma-3-27b", 2, 27),
        ("deepseek-v3", 8, 61),
        ("glm-5.2", 8, 13),
        ("qwen4", 2, 7.65),
    ],
)
def test_the_heaviest_steps_fit_beside_the_pool(monkeypatch, name, tp, billions):
    monkeypatch.setattr(DeviceQueue, "peak_bytes", lambda _, action: peak_of(action))
    with Meter() as loaded:
        load, runner = start(name, tp)
    assert outline(load.config).weights == pytest.approx(billions * 1e9, rel=0.02)
    check_fits_card(worker(tp), load.config, "meta")
    pool = KVPool(runner.layout, *pool_size(worker(tp), runner, load.config), device=META)
    runner.attach(pool)
    costly = SamplingParams(top_k=100_000, top_p=0.9, presence_penalty=1, logprobs=20, prompt_logprobs=20)
    steps = step([1] * 255 + [8192], costly), step([32] * 256, costly), step([8192], costly, start=250_000)
    for item in (item for each in steps for item in each.inputs):
        item.windows = [item.pages] * len(runner.layout.groups.windows)
    used = loaded.live + pool.buffer.nbytes + max(peak_of(lambda s=s: runner.launch(s)) for s in steps)
    assert 0.75 * CARD < used < 0.9 * CARD - 2**30 or pool.num_slots == 512


def test_a_model_too_large_for_its_cards_is_refused_before_it_loads():
    with pytest.raises(DisaggError, match=r"too large: a rank needs 7\d\.\d GiB .* --decode-tp divides it"):
        check_fits_card(worker(2), loader(MODELS["Qwen3-Next-80B-A3B"]).config, "meta")


def test_the_largest_step_is_rehearsed_at_the_start(launches):
    start("Qwen3.5-0.8B")
    assert (launches["_prefill"], launches["_scan"], launches["_cut"] > 0) == (6, 18, True)


def test_what_a_decode_step_of_a_large_mixture_launches(launches):
    load, runner = start("Qwen3-Next-80B-A3B", 4)
    runner.attach(KVPool(runner.layout, 100, 4, device=META))
    launches.clear()
    load.ranks.group.calls.clear()
    with Meter() as meter:
        runner.launch(step([1] * 64, SamplingParams(top_p=0.9)))
    assert Counter(load.ranks.group.calls) == {
        ("allgather", torch.bfloat16): 96,
        ("allgather", torch.float32): 1,
    }
    assert launches["_group"] == 48
    assert not {"sort", "topk", "searchsorted"} & meter.calls.keys()
    assert meter.calls["zeros_like"] + meter.calls["add_"] <= 4
