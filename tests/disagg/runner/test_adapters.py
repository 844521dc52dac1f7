"""LoRA adapters in the eager runner: against PEFT, and with the same bits however they are served."""

import functools
import re
import shutil
from itertools import pairwise

import pytest
import torch
from msgspec import structs

from disagg.bundles.shelf import Shelf, find
from disagg.checkpoint.overrides import read_config
from disagg.errors import DisaggError
from disagg.models.adapters import AdapterLimits
from disagg.models.loader import Formats
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import Step
from disagg.settings.options import FileOptions
from tests.adapters import (
    RANK,
    adapted_logits,
    base_model,
    edit_adapter_config,
    edit_adapter_tensors,
    make_adapter,
)
from tests.checkpoints import FAMILIES, make_checkpoint, reference_logits
from tests.disagg.models.driving import TOKENS, on_ranks, setup, start, work
from tests.disagg.runner import pictured
from tests.disagg.runner.pictured import stream_step
from tests.quantizing import SIZES, quantize
from tests.tiny.vision import make_vision_checkpoint

LIMITS = AdapterLimits(slots=3, rank=2 * RANK)
EDGES = 0, 1, 37, 39, len(TOKENS)  # of the chunks
# Between them, these have every kind of layer, and every way of cutting a projection.
KINDS = [
    "qwen2",
    "qwen3_next",
    "nemotron_h_moe",
    "deepseek_v32",
    "gemma4",
    "gpt_oss",
    "kimi_linear",
    "qwen4_moe",
]
Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def stage():
    """stage(folder) is the digest of the adapter's bundle."""
    shelf = Shelf("127.0.0.1:1", b"")
    yield lambda folder: shelf.stage_adapter(str(folder)).digest
    shelf.close()


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    """adapter(family) is the folder of an adapter on every matrix of that tiny model."""
    new = functools.partial(tmp_path_factory.mktemp, "adapter")
    return functools.cache(lambda family, seed=0: make_adapter(checkpoint(family), new(), seed=seed))


def load(runner, slot, digest):
    runner.check_adapter(find(digest))
    assert runner.launch(Step([], adapter_loads=[(slot, digest)]))() == []
    return runner


def adapted(folder, digest, **options):
    """Returns a runner with an adapter in slot 2. By default it computes as exactly as it can."""
    options = (
        options if options.get("kernels") == "native" else {"kernels": "torch", "dtype": "float32"} | options
    )
    return load(start(folder, adapters=LIMITS, **options), 2, digest)


def chunk(runner, sequence, slot, first, stop, *, scores=True):
    begin = structs.replace(setup(len(TOKENS), temperature=0, logprobs=3, prompt_logprobs=3), adapter=slot)
    options = {"scored": TOKENS[first + 1 : stop + 1] * scores, "samples": [0] * (stop == len(TOKENS))}
    options |= {"setup": None if first else begin, "windows": runner.layout.groups.windows}
    return work(sequence, TOKENS[first:stop], first, **options)


def choices(runner, *slots, edges=EDGES, scores=True, more=4):
    """Runs a sequence for each slot in one batch. Returns each one's scores of `TOKENS` and its draws."""
    sequences = range(len(slots))
    steps = [
        Step([chunk(runner, each, slots[each], *span, scores=scores) for each in sequences])
        for span in pairwise(edges)
    ]
    outputs = [runner.launch(step)() for step in steps + [stream_step(runner, *sequences)] * more]
    return [
        [choice for step in outputs for choice in step[each].scored + step[each].drawn] for each in sequences
    ]


def errors(found, logits_of):
    """Returns each position's largest difference between the found logprobs and the reference's."""
    logprobs = logits_of([TOKENS[0]] + [choice.token for choice in found]).log_softmax(1)
    return torch.tensor(
        [
            max(abs(row[token].item() - logprob) for token, (logprob, _) in choice.ranked().items())
            for row, choice in zip(logprobs, found, strict=False)
        ]
    )


def peft_errors(runner, folder, adapter):
    return errors(choices(runner, 2)[0], functools.partial(adapted_logits, folder, adapter))


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_pefts_beside_the_base_models(checkpoint, adapter, stage, family):
    folder = checkpoint(family)
    plain, changed = choices(adapted(folder, stage(adapter(family))), 0, 2)
    assert errors(changed, functools.partial(adapted_logits, folder, adapter(family))).max() < 3e-4
    assert errors(plain, functools.partial(reference_logits, folder)).max() < 3e-4
    assert abs(changed[20].logprob - plain[20].logprob) > 3e-3


@pytest.mark.parametrize("family", KINDS)
def test_native_logprobs_match_pefts(checkpoint, adapter, stage, family):
    runner = adapted(checkpoint(family), stage(adapter(family)), kernels="native")
    # The median, since rounding may change a few tokens' experts.
    assert peft_errors(runner, checkpoint(family), adapter(family)).median() < 0.06


@pytest.mark.parametrize("family", KINDS)
def test_bits_depend_on_neither_the_batch_nor_the_slot(checkpoint, adapter, stage, family):
    folder, first, second = checkpoint(family), stage(adapter(family)), stage(adapter(family, 1))
    (base,) = choices(start(folder, kernels="native"), 0)
    alone = load(start(folder, kernels="native", adapters=AdapterLimits(1, LIMITS.rank)), 1, first)
    (expected,) = choices(alone, 1, edges=[0, len(TOKENS)])
    runner = load(load(adapted(folder, second, kernels="native"), 3, second), 3, first)
    found = choices(runner, 2, 0, 3, 1)
    assert found[1] == base
    assert found[2] == expected
    assert found[3] == base  # its slot is empty
    assert found[0] != expected
    # Without scores, the last blocks compute only the rows that draw.
    drawn = choices(runner, 0, 3, 2, scores=False)
    assert drawn[1] == expected[len(TOKENS) - 1 :]


def test_steps_with_adapters_are_replayed_with_the_same_bits(checkpoint, adapter, stage):
    folder, digests = checkpoint("qwen3_next"), [stage(adapter("qwen3_next", seed)) for seed in (0, 1)]
    replayed, plain = (adapted(folder, digests[0], kernels="native") for _ in range(2))
    plain._replays = None
    for slots in ((0, 0), (2, 0), (3, 2)):
        assert choices(replayed, *slots) == choices(plain, *slots)
        load(replayed, 3, digests[1])
        load(plain, 3, digests[1])
    assert replayed._replays._replayable[False, True, True, True]


def test_a_slot_keeps_nothing_of_its_last_adapter(checkpoint, adapter, stage, tmp_path):
    folder = checkpoint("qwen3_next")
    narrow = stage(make_adapter(folder, tmp_path, targets=["k_proj"], r=2))
    reused = load(adapted(folder, stage(adapter("qwen3_next")), kernels="native"), 2, narrow)
    assert choices(reused, 2) == choices(adapted(folder, narrow, kernels="native"), 2)


@pytest.mark.parametrize(
    ("family", "size", "whole_experts"),
    [
        *((family, 2, False) for family in KINDS),
        ("qwen3_next", 2, True),
        ("gpt_oss", 2, True),
        ("llama", 4, False),
    ],
)
def test_ranks_match_peft(checkpoint, adapter, stage, tmp_path, family, size, whole_experts):
    folder, digest = checkpoint(family), stage(adapter(family))
    found = on_ranks(
        size, tmp_path, lambda ranks: choices(adapted(folder, digest, ranks=ranks), 2), whole_experts
    )
    assert found[0] == found[1]
    assert errors(found[0][0], functools.partial(adapted_logits, folder, adapter(family))).max() < 3e-4


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "gptq-reordered"), ("llama", "awq"), ("qwen3_next", "block-fp8")]
)
def test_a_quantized_checkpoint_matches_peft_on_its_values(stage, tmp_path, family, name):
    folder, plain = quantize(make_checkpoint(family, tmp_path / "source", **SIZES[family]), name, tmp_path)
    adapter = make_adapter(plain, tmp_path / "adapter")
    assert peft_errors(adapted(folder, stage(adapter)), plain, adapter).max() < 1e-3
    assert peft_errors(adapted(folder, stage(adapter), kernels="native"), plain, adapter).median() < 0.15


def test_weights_that_are_quantized_as_they_load_take_adapters(checkpoint, adapter, stage):
    runner = adapted(checkpoint("qwen2"), stage(adapter("qwen2")), kernels="native", formats=Formats("int8"))
    assert peft_errors(runner, checkpoint("qwen2"), adapter("qwen2")).median() < 0.1


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"1.mlp.up_proj": 7}, "alpha_pattern": {"[qv]_proj": 2}},
        ),
        ("llama", {"layers_to_transform": [1], "targets": ["v_proj"], "init_lora_weights": "gaussian"}),
        ("qwen2", {"targets": ["embed_tokens"]}),
        ("qwen2", {"targets": ["lm_head"]}),
        ("qwen2", {"targets": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"targets": [], "target_parameters": ["experts.gate_up_proj"]}),
        (
            "qwen3_moe",
            {
                "targets": [],
                "target_parameters": ["down_proj", "gate.weight"],
                "alpha_pattern": {"gate.weight": 1},
            },
        ),
        ("mixtral", {"targets": ["w1", "w2", "w3", "gate"]}),
    ],
)
def test_pefts_options_have_their_meaning(checkpoint, stage, tmp_path, family, options):
    folder = checkpoint(family)
    adapter = make_adapter(folder, tmp_path, **{"targets": "all-linear"} | options)
    assert peft_errors(adapted(folder, stage(adapter)), folder, adapter).max() < 3e-4


@pytest.mark.parametrize(
    ("family", "module", "names"),
    [
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
    ],
)
def test_an_adapter_from_transformers_4_has_a_module_for_each_expert(
    checkpoint, stage, tmp_path, family, module, names
):
    folder, generator = checkpoint(family), torch.Generator().manual_seed(0)
    adapter, tensors = make_adapter(folder, tmp_path, targets=["q_proj"]), {}
    for name, stack in base_model(folder).named_parameters():
        if name.endswith("experts.down_proj"):
            count, hidden, inner = stack.shape
            for expert in range(count):
                prefix = name.replace("mlp.experts.down_proj", f"{module}.experts.{expert}")
                for own, (outputs, inputs) in zip(
                    names, [(inner, hidden)] * 2 + [(hidden, inner)], strict=True
                ):
                    tensors[f"{prefix}.{own}.lora_A.weight"] = (
                        torch.randn(RANK, inputs, generator=generator) / 8
                    )
                    tensors[f"{prefix}.{own}.lora_B.weight"] = (
                        torch.randn(outputs, RANK, generator=generator) / 8
                    )
    edit_adapter_tensors(adapter, lambda _: tensors)
    edit_adapter_config(adapter, target_modules=names)
    digest = stage(adapter)
    found = on_ranks(2, tmp_path, lambda ranks: choices(adapted(folder, digest, ranks=ranks), 2), True)
    assert errors(found[0][0], functools.partial(adapted_logits, folder, adapter)).max() < 3e-4


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_drafts_change_no_token(checkpoint, adapter, stage, family):
    folder, digest = checkpoint(family), stage(adapter(family))
    expected = choices(adapted(folder, digest, kernels="native"), 0, 2, scores=False, more=6)
    speculation = Speculation("mtp", tune=False) if family == "qwen3_5" else None
    runner = adapted(folder, digest, kernels="native", speculation=speculation)
    found = choices(runner, 0, 2, scores=False, more=0)
    # The base model's first draft is wrong, and so is the adapter's third.
    tokens = [[choice.token for choice in each] for each in expected]
    drafts = {0: [tokens[0][1] ^ 1, 5], 1: [*tokens[1][1:3], tokens[1][3] ^ 1]}
    for step in stream_step(runner, 0, 1, drafts=drafts, asked={1: 2}), stream_step(runner, 0, 1):
        for own, output in zip(found, runner.launch(step)(), strict=True):
            own += output.drawn
    assert found[0] == expected[0][:3]
    assert found[1] == expected[1][:5]


@pytest.fixture(scope="module")
def with_tower(tmp_path_factory):
    """with_tower(name) is a tiny checkpoint with a tower, and an adapter on every matrix of both."""

    @functools.cache
    def make(name):
        folder = make_vision_checkpoint(name, tmp_path_factory.mktemp(name))
        return folder, make_adapter(folder, tmp_path_factory.mktemp("adapter"))

    return make


def pictured_answer(runner, folder, slot):
    prompt = pictured.make_prompt(folder)
    prompt.adapter = slot
    pictured.encode(runner, prompt)
    return prompt, pictured.answer(runner, prompt)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "qwen3_vl_moe", "gemma4", "gemma4_unified"])
def test_images_match_peft(with_tower, stage, name):
    folder, adapter = with_tower(name)
    prompt, found = pictured_answer(adapted(folder, stage(adapter)), folder, 2)
    assert pictured.worst_error(folder, prompt, found, adapter) < 1e-3


def test_native_images_match_peft_and_the_base_model_keeps_its_bits(with_tower, stage):
    folder, adapter = with_tower("qwen3_5")
    runner = adapted(folder, stage(adapter), kernels="native")
    prompt, found = pictured_answer(runner, folder, 2)
    assert pictured.worst_error(folder, prompt, found, adapter) < 0.25
    runner.launch(Step([], dropped_images=[image.digest for image in prompt.images]))()
    assert pictured_answer(runner, folder, 0) == pictured_answer(start(folder, kernels="native"), folder, 0)


def test_a_model_without_its_tower_leaves_out_the_towers_factors(with_tower, stage, tmp_path):
    folder, adapter = with_tower("qwen3_5")
    runner = adapted(read_config(folder, FileOptions(language_model_only=True)), stage(adapter))
    assert runner.tower_info is None
    assert peft_errors(runner, folder, adapter).max() < 3e-4
    only_tower = make_adapter(folder, tmp_path / "adapter", targets=["qkv"])
    with pytest.raises(DisaggError, match="only modules that this server does not compute"):
        runner.check_adapter(find(stage(only_tower)))


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (renamed("layers.1.", "layers.9."), "targets 'model.layers.9."),
        (renamed("0.mlp.up_proj", "0.mlp.fc1"), "'model.layers.0.mlp.fc1', which is no matrix of this model"),
        (changed(f"{Q}.lora_A.weight", lambda a: a[:, :48]), "shapes [4, 48] and [64, 4], but this model"),
        (changed(f"{Q}.lora_B.weight", lambda b: b[:, :2]), "the rank 4 imply [4, 64] and [64, 4]"),
        (changed(f"{Q}.lora_B.weight", lambda b: b / 0), f"the factors of '{Q}' are not finite"),
        (changed("lm_head.base_layer.weight", lambda table: table + 0.01), "'lm_head', which differs"),
        (changed("lm_head.base_layer.weight", lambda table: table.repeat(2, 1)), "a resized vocabulary"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(dense_model, adapter, stage, tmp_path, change, message):
    edit_adapter_tensors(shutil.copytree(adapter("llama"), tmp_path / "edited"), change)
    with pytest.raises(DisaggError, match=re.escape(message)):
        adapted(dense_model, stage(tmp_path / "edited"))


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (AdapterLimits(1, RANK), "rank 8 in .*gate_up_proj' .PEFT doubles r.* is 4; .* --max-lora-rank 8"),
        (None, "--enable-lora"),
    ],
)
def test_an_adapter_beyond_the_limits_is_refused(checkpoint, adapter, stage, limits, message):
    runner = start(checkpoint("qwen3_moe"), kernels="torch", adapters=limits)
    with pytest.raises(DisaggError, match=message):
        runner.check_adapter(find(stage(adapter("qwen3_moe"))))


def test_stacks_that_an_old_peft_may_have_swapped_are_refused(stage, tmp_path):
    # The stacked gate and up projections are square, and the down projections are not.
    folder = make_checkpoint("qwen3_moe", tmp_path / "model", hidden_size=64, moe_intermediate_size=32)
    runner = start(folder, kernels="torch", adapters=LIMITS)
    adapter = make_adapter(folder, tmp_path / "adapter", targets=[], target_parameters=["gate_up_proj"])
    runner.check_adapter(find(stage(adapter)))
    for version in ("0.19.0", "0.19.1.dev0@UNKNOWN", None):
        edit_adapter_config(adapter, peft_version=version)
        with pytest.raises(DisaggError, match="square matrices do not show"):
            runner.check_adapter(find(stage(adapter)))

    make_adapter(folder, adapter, targets=[], target_parameters=["gate_up_proj", "down_proj"])
    edit_adapter_config(adapter, peft_version=None)
    runner.check_adapter(find(stage(adapter)))
    edit_adapter_tensors(
        adapter,
        lambda own: {
            name.replace("_A", "_B") if "_A" in name else name.replace("_B", "_A"): own[name].T
            for name in own
        },
    )
    with pytest.raises(DisaggError, match="down_proj' have their inputs and outputs swapped"):
        runner.check_adapter(find(stage(adapter)))


def test_two_forms_of_one_experts_factors_are_refused(checkpoint, adapter, stage, tmp_path):
    more = {f"model.layers.0.mlp.experts.0.up_proj.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}
    edit_adapter_tensors(shutil.copytree(adapter("qwen3_moe"), tmp_path / "edited"), lambda own: own | more)
    with pytest.raises(DisaggError, match="both stacked and for each expert"):
        adapted(checkpoint("qwen3_moe"), stage(tmp_path / "edited"))
