"""A runner that has taken new weights in place has the bits of one that was started on them."""

import contextlib
import itertools
import os
import shutil

import pytest
import torch

from disagg.bundles import Shelf, find
from disagg.errors import DisaggError
from disagg.models.adapters import AdapterLimits
from disagg.models.layers.ngram import NgramBlock
from disagg.models.loader import Formats
from disagg.process import WEIGHTS_FILE, open_files
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import Step
from tests.adapters import make_adapter
from tests.checkpoints import FAMILIES, make_checkpoint
from tests.disagg.models.driving import TOKENS, forced_logits, on_ranks, setup, start, streams, work
from tests.quantizing import quantize
from tests.tiny.vision import make_vision_checkpoint, random_pixels
from tests.updates import tensors_of, trained, trainer_tensors, write_tensors

NORM, UP = "model.norm.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def shelf():
    with contextlib.closing(Shelf("tcp://127.0.0.1:1", b"")) as own:
        yield own


@pytest.fixture
def stage(shelf, tmp_path):
    """stage(folder or tensors) is the digest of a bundle with those weights, over the last one staged."""
    staged, numbers = [None], itertools.count()

    def digest(weights):
        if isinstance(weights, dict):
            weights = write_tensors(weights, tmp_path / f"update {next(numbers)}")
        staged.append(shelf.stage_weights(str(weights), staged[-1]))
        return staged[-1].digest

    return digest


def update(runner, digest):
    runner.reloader.check(digest)
    runner.refill(digest)
    return runner


def logits(runner):
    return forced_logits(runner, TOKENS[:20], (19, 1))


def drawn(runner, **own):
    """A short answer with its logprobs, through the runner's steps, and so through its replays or graphs."""
    rules = setup(5, temperature=0, logprobs=0)
    for name, value in own.items():
        setattr(rules, name, value)
    steps = [Step([work(1, TOKENS[:5], samples=[0], setup=rules)]), streams(1), streams(1)]
    outputs = [runner.launch(step)()[0] for step in steps]
    runner.launch(Step([], released=[1]))()
    return [(each.drawn[0].token, each.drawn[0].logprob) for each in outputs]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_a_trainers_tensors(family, checkpoint, stage, tmp_path):
    old = shutil.copytree(checkpoint(family), tmp_path / "old")
    new = trained(old, tmp_path / "new")
    runner = start(old)
    before = logits(runner)
    shutil.rmtree(old)
    expected = logits(start(new))
    assert not before.equal(expected)
    runner.reloader.check_whole(digest := stage(trainer_tensors(new)))
    assert logits(update(runner, digest)).equal(expected)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "kimi_linear", "mixtral", "granitemoehybrid", "qwen4_moe"])
def test_a_checkpoint_in_either_layout_takes_a_folder_in_the_other(family, stage, tmp_path):
    folders = [
        make_checkpoint(family, tmp_path / str(seed), seed=seed, published=bool(seed)) for seed in (0, 1)
    ]
    for old, new in folders, folders[::-1]:
        text_only = {name: each for name, each in tensors_of(new).items() if ".visual." not in name}
        assert logits(update(start(old), stage(text_only))).equal(logits(start(new)))


def test_a_partial_update_changes_one_expert_of_a_stack(checkpoint, stage, tmp_path):
    old, module = checkpoint("qwen3_5_moe"), "model.language_model.layers.0.mlp.experts"
    tensors = tensors_of(old)
    stack = tensors[f"{module}.gate_up_proj"] = tensors[f"{module}.gate_up_proj"] * 2
    stage({f"{module}.gate_up_proj": stack})
    stack[1, 40:] *= -1
    digest = stage({f"{module}.1.up_proj.weight": stack[1, 40:]})
    new = write_tensors(tensors, tmp_path / "new")
    shutil.copy(old / "config.json", new)
    assert logits(update(start(old), digest)).equal(logits(start(new)))


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl_moe", "gemma4", "gemma4_unified"])
def test_the_tower_takes_new_weights(name, stage, tmp_path):
    old = make_vision_checkpoint(name, tmp_path / "old")
    new = trained(old, tmp_path / "new")
    runner, fresh = start(old), start(new)
    pixels = random_pixels(*[32 if name == "idefics3" else 2 * fresh.model.tower.token_side] * 2)
    shutil.rmtree(old)
    update(runner, stage(trainer_tensors(new, images=True)))
    assert runner.model.tower.encode(pixels).equal(fresh.model.tower.encode(pixels))
    assert logits(runner).equal(logits(fresh))


def test_the_prediction_layer_takes_new_weights(hybrid_model, stage, tmp_path):
    def cached(runner):
        drawn(runner)
        return runner.pool.buffer  # has that layer's K and V too

    new, options = trained(hybrid_model, tmp_path / "new"), {"speculation": Speculation(method="mtp")}
    assert cached(update(start(hybrid_model, **options), stage(new))).equal(cached(start(new, **options)))


@pytest.mark.parametrize(
    ("kernels", "family", "kind"),
    [("native", "qwen2", "int4"), ("torch", "qwen4", "int8"), ("triton", "llama", "fp8")],
)
def test_each_kernel_set_rounds_an_update_and_frees_its_weights(
    kernels, family, kind, checkpoint, stage, tmp_path
):
    options = {"kernels": kernels, "formats": Formats(kind), "max_num_seqs": 2}
    if kernels == "triton":
        options |= {"dtype": "float32", "device": "cuda" if torch.cuda.is_available() else "cpu"}
    new = trained(checkpoint(family), tmp_path / "new")
    runner, digest, expected = start(checkpoint(family), **options), stage(new), drawn(start(new, **options))
    if kernels != "triton":  # the interpreter is slow, and records nothing
        assert drawn(runner) != expected
        assert drawn(update(runner, digest)) == expected
    pool = runner.pool
    runner.detach()
    runner.reloader.packed.release()
    update(runner, digest).attach(pool)
    assert drawn(runner) == expected


def test_tensors_keep_their_addresses(checkpoint, stage, tmp_path):
    runner = start(checkpoint("llama"), kernels="torch")
    addresses = runner.model.head.weight.data_ptr(), runner.model.stack.norm.data_ptr()
    assert not runner.reloader.fill(stage(trained(checkpoint("llama"), tmp_path / "new")))
    assert (runner.model.head.weight.data_ptr(), runner.model.stack.norm.data_ptr()) == addresses


def test_a_graph_finds_a_new_host_table_unless_its_shards_differ(checkpoint, stage, tmp_path):
    old, device = checkpoint("qwen4_moe"), "cuda" if torch.cuda.is_available() else "cpu"
    runner = start(old, kernels="triton", dtype="float32", device=device, max_num_seqs=2)
    layer = next(block.embedding for block in runner.model.stack.blocks if isinstance(block, NgramBlock))
    addresses, before = layer.table.arrays[0], layer.table.rows.addresses()
    assert not runner.reloader.fill(stage(trained(old, tmp_path / "new")))
    assert addresses.tolist() == layer.table.rows.addresses() != before
    assert runner.reloader.fill(stage(trainer_tensors(old)))
    assert layer.table.arrays[0].tolist() == layer.table.rows.addresses()


@pytest.mark.parametrize("whole_experts", [False, True])
def test_ranks_take_their_shares(whole_experts, checkpoint, stage, tmp_path):
    old = checkpoint("deepseek_v3")
    new = trained(old, tmp_path / "new")
    digest = stage(trainer_tensors(new))

    def job(ranks):
        return logits(update(start(old, ranks=ranks), digest)).equal(logits(start(new, ranks=ranks)))

    assert all(on_ranks(2, tmp_path, job, whole_experts))


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_filled_slot_outlives_an_update(kernels, dense_model, shelf, stage, tmp_path):
    new = trained(dense_model, tmp_path / "new")
    adapter = shelf.stage_adapter(str(make_adapter(dense_model, tmp_path / "adapter")))
    runner, fresh = (
        start(each, kernels=kernels, adapters=AdapterLimits(1, 8)) for each in (dense_model, new)
    )
    for each in runner, fresh:
        each.model.adapters.load(1, find(adapter.digest))
    drawn(runner, adapter=1)
    assert drawn(update(runner, stage(new)), adapter=1) == drawn(fresh, adapter=1)
    assert drawn(runner, adapter=1) != drawn(runner)


@pytest.mark.parametrize("family", ["qwen2", "mixtral", "gpt_oss", "qwen4_moe"])
def test_dummy_weights_take_an_update(family, checkpoint, stage):
    runner = start(checkpoint(family), load_format="dummy")
    before = logits(runner)
    runner.reloader.packed.release()
    assert logits(update(runner, None)).equal(before)
    head = "model.embed_tokens.weight"
    dummy = runner.reloader._load.weights.read(head, (512, 64))
    assert logits(update(runner, stage({head: dummy}))).equal(before)
    assert logits(update(runner, stage(checkpoint(family)))).equal(logits(start(checkpoint(family))))


def test_runners_share_one_new_copy_and_free_the_old(dense_model, stage, tmp_path):
    def copies():
        found = open_files(WEIGHTS_FILE, [os.getpid()])
        for descriptor in found.values():
            os.close(descriptor)
        return found.keys() - others

    others = set()
    others = copies()
    old = trained(dense_model, tmp_path / "old", seed=2)
    runners = [start(old, share=True) for _ in range(2)]
    (first,), digest = copies(), stage(dense_model)
    for runner in runners:
        drawn(runner)
        assert drawn(update(runner, digest)) == drawn(start(dense_model))
    assert len(copies()) == 1
    assert first not in copies()
    for runner in runners:
        runner.reloader.packed.release()
    assert not copies()


def test_a_tied_model_takes_either_table_or_both(checkpoint, stage, tmp_path):
    old = checkpoint("qwen2")
    runner, embedding, head = start(old), "model.embed_tokens.weight", "lm_head.weight"
    before, table = logits(runner), tensors_of(old)[embedding]
    assert not logits(update(runner, stage({embedding: -table, head: -table}))).equal(before)
    assert logits(update(runner, stage({embedding: table}))).equal(before)
    with pytest.raises(DisaggError, match="this model ties the two"):
        runner.reloader.check(stage({embedding: table, head: -table}))


def test_an_untied_head_outlives_a_later_embedding(dense_model, stage, tmp_path):
    new = trained(dense_model, tmp_path / "new")
    stage(new)
    digest = stage({"model.embed_tokens.weight": tensors_of(new)["model.embed_tokens.weight"]})
    assert logits(update(start(dense_model), digest)).equal(logits(start(new)))


@pytest.mark.parametrize(
    ("tensors", "error"),
    [
        ({"model.layers.7.mlp.up_proj.weight": torch.ones(96, 64)}, "no tensor 'model.layers.7.mlp.up_proj"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "no tensor .*up_proj.bias"),
        ({"model.visual.pos_embed.weight": torch.ones(4, 4)}, "no tensor 'model.visual"),
        ({UP: torch.ones(64, 96)}, r"has the shape \[64, 96\], and the model's is \[96, 64\]"),
        ({NORM: torch.ones(64, dtype=torch.float64)}, "is F64, and the model's is BF16"),
    ],
)
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_tensor_that_does_not_fit_is_refused(tensors, error, load_format, dense_model, stage):
    with pytest.raises(DisaggError, match=error):
        start(dense_model, load_format=load_format).reloader.check(stage(tensors))


@pytest.mark.parametrize("name", ["block-fp8", "awq"])
def test_a_quantized_checkpoint_takes_only_its_own_format(name, dense_model, stage, tmp_path):
    old, _ = quantize(dense_model, name, tmp_path / "old")
    new = trained(old, tmp_path / "new")
    runner = start(old)
    assert logits(update(runner, stage(new))).equal(logits(start(new)))
    with pytest.raises(DisaggError, match=r"up_proj.weight' is not quantized.*--quantization"):
        runner.reloader.check(stage({UP: tensors_of(dense_model)[UP]}))


def test_an_update_with_another_order_of_columns_is_refused(dense_model, stage, tmp_path):
    old, new = (quantize(dense_model, name, tmp_path / name)[0] for name in ("gptq", "gptq-reordered"))
    with pytest.raises(DisaggError, match="quantized differently from the checkpoint's"):
        start(old).reloader.check(stage(new))


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_an_update_is_not_whole_without_one_expert_of_a_stack(load_format, checkpoint, stage):
    old, module = checkpoint("qwen3_5_moe"), "model.language_model.layers.0.mlp.experts"
    tensors = tensors_of(old)
    stack = tensors.pop(f"{module}.down_proj")
    tensors |= {f"{module}.{index}.down_proj.weight": stack[index] for index in range(1, len(stack))}
    with pytest.raises(DisaggError, match=r"no update has brought model\.layers\.0\.mlp\.experts\."):
        start(old, load_format=load_format).reloader.check_whole(stage(tensors))


def test_an_overwritten_checkpoint_is_never_read(dense_model, stage, tmp_path):
    old, new = shutil.copytree(dense_model, tmp_path / "old"), trained(dense_model, tmp_path / "new")
    runner, partial = start(old), stage({NORM: torch.ones(64)})
    runner.reloader.check(partial)
    shutil.copyfile(new / "model.safetensors", old / "model.safetensors")
    for attempt in runner.reloader.check, runner.refill:
        with pytest.raises(DisaggError, match="has been overwritten since the worker started"):
            attempt(partial)
    assert logits(update(runner, stage(old))).equal(logits(start(new)))
