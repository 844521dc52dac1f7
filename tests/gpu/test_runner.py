"""Whole steps: padded, in static buffers, launched ahead, and on a card replayed as graphs."""

import math
from types import SimpleNamespace

import pytest
import torch

from cache_manager import CacheLayout, KVPool
from disagg.errors import DisaggError
from disagg.protocol.step import SeqOutput, Step, Streams
from disagg.runner import load_runner
from disagg.runner.captures import MAX_GRAPHS, Captures
from disagg.runner.rows import Shape
from disagg.runner.shapes import Shapes
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.sizing import pool_size
from tests.checkpoints import VOCAB_SIZE, make_checkpoint, reference_logits
from tests.disagg.models.driving import PAGES_EACH, SEQUENCES, TOKENS, setup, window_pages_of, work
from tests.gpu.comparing import MARKS
from tests.gpu.streaming import sequences_of

pytestmark = MARKS

GIB = 1 << 30


def start(folder, device, dtype="float32", **options):
    """A runner whose pool is full of NaN."""
    sizes = {"max_model_len": PAGES_EACH * 16, "max_num_seqs": SEQUENCES, "max_prefill_tokens": 12}
    runner = load_runner(folder, kernels="triton", device=device, dtype=dtype, **sizes | options)
    windows = [PAGES_EACH * SEQUENCES for _ in runner.layout.groups.windows]
    pool = KVPool(runner.layout, PAGES_EACH * SEQUENCES, SEQUENCES, *windows, device=device)
    pool.buffer.fill_(255)
    runner.attach(pool)
    return runner


def check(folder, tokens, choices, tolerance=1e-3):
    """The choices are the last of the tokens, and have transformers' logprobs."""
    logprobs = reference_logits(folder, tokens[:-1]).log_softmax(1)[-len(choices) :]
    assert [choice.token for choice in choices] == tokens[-len(choices) :]
    expected = [row[choice.token].item() for row, choice in zip(logprobs, choices, strict=True)]
    assert [choice.logprob for choice in choices] == pytest.approx(expected, abs=tolerance)


def test_steps_launched_ahead_match_transformers_and_padding_touches_nothing(device, hybrid_model):
    runner, prompts = start(hybrid_model, device), {1: TOKENS[:19], 2: TOKENS[19:21], 3: TOKENS[21:22]}
    steps = [
        Step([work(1, prompts[1], samples=[0])]),  # too long for any graph
        Step([work(2, prompts[2], samples=[0])], streams=Streams([1])),
        Step([work(3, prompts[3], samples=[0])], streams=Streams([1, 2])),
        Step([], streams=Streams([3, 1, 2])),
    ]
    drawn = {sequence: [] for sequence in prompts}
    for step, collect in [(step, runner.launch(step)) for step in steps]:
        for sequence, outcome in zip(sequences_of(step), collect(), strict=True):
            drawn[sequence] += outcome.drawn
    for sequence, choices in drawn.items():
        check(hybrid_model, prompts[sequence] + [choice.token for choice in choices], choices)
    # Padding names page 0 and slot 0.
    pool, slots = runner.pool, runner.pool.buffer[runner.layout.slot_offset(runner.pool.num_pages) :]
    assert (pool.buffer[: runner.layout.page_bytes] == 255).all()
    assert (slots[: runner.layout.slot_bytes] == 255).all()


@pytest.mark.parametrize(
    "family",
    [
        *("qwen2", "qwen3_next", "nemotron_h_moe", "granitemoehybrid", "lfm2_moe", "kimi_linear"),
        *("mixtral", "minimax_m2", "glm4_moe"),
    ],
)
def test_a_family_matches_transformers(device, checkpoint, family):
    runner, tokens = start(checkpoint(family), device, enforce_eager=device.type == "cpu"), TOKENS[:7]
    (prompt,) = runner.launch(Step([work(1, tokens[:5], scored=tokens[1:6])]))()
    (decoded,) = runner.launch(Step([work(1, tokens[5:6], 5, scored=tokens[6:])]))()
    check(checkpoint(family), tokens, prompt.scored + decoded.scored)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"num_hidden_layers": 2, "sliding_window_pattern": 2}),
        ("deepseek_v3", {"num_hidden_layers": 2}),
        (
            "gemma4",
            {
                "num_hidden_layers": 3,
                "layer_types": ["full_attention", "sliding_attention", "full_attention"],
                "num_kv_shared_layers": 1,
            },
        ),
        ("gemma4_moe", {}),
        ("gpt_oss", {}),
        ("mistral", {"num_hidden_layers": 2}),
        ("glm_moe_dsa", {"num_hidden_layers": 2, "index_topk": 40}),
    ],
)
def test_windows_and_latents_match_transformers_with_the_same_bits_however_served(
    device, tmp_path, family, options
):
    """A prompt of 43 tokens outgrows Gemma's window by more than a page, and an answer of 2 follows it."""
    folder, tokens = make_checkpoint(family, tmp_path, **options), TOKENS[:46]
    runner = start(folder, device, max_prefill_tokens=48, enforce_eager=device.type == "cpu")

    def rows(sequence, first, end):
        rules = None if first else setup(43, temperature=0, logprobs=0)
        item = work(sequence, tokens[first:end], first, scored=tokens[first + 1 : end + 1], setup=rules)
        item.windows = [
            window_pages_of(sequence)[first // 16 : -(-end // 16)] for _ in runner.layout.groups.windows
        ]
        return item

    def scored(*steps):
        """Returns the choices of each step's last input."""
        return [choice for items in steps for choice in runner.launch(Step(items))()[-1].scored]

    alone = scored([rows(1, 0, 43)], [rows(1, 43, 44)], [rows(1, 44, 45)])
    check(folder, tokens, alone)
    mixed = scored([rows(2, 0, 42)], [rows(3, 0, 2), rows(2, 42, 43)], [rows(3, 2, 3), rows(2, 43, 45)])
    assert mixed == alone


def test_copies_several_draws_and_blocks_of_logits_in_bf16(device, dense_model, monkeypatch):
    monkeypatch.setattr("disagg.runner.device_step._LOGITS_AT_ONCE", 4 * VOCAB_SIZE)
    runner, tokens = start(dense_model, device, "bfloat16"), TOKENS[:6]
    rules = setup(seed=1, temperature=2, logprobs=0)
    original = work(0, tokens[:3])
    fork = work(1, tokens[3:], 3, samples=range(3), scored=tokens[4:], setup=rules)
    assert runner.launch(Step([original]))() == [SeqOutput(3)]
    assert runner.launch(Step([], copies=[[(original.pages[0], fork.pages[0])]]))() == []
    (outcome,) = runner.launch(Step([fork]))()
    (following,) = runner.launch(Step([work(1, [outcome.drawn[0].token], 6, samples=[0])]))()
    assert len({choice.token for choice in outcome.drawn}) == 3
    choices = [*outcome.scored, outcome.drawn[0], *following.drawn]
    check(dense_model, tokens[:4] + [choice.token for choice in choices], choices, 0.2)


def test_penalties_count_tokens_that_the_host_has_not_read(device, dense_model):
    """Three tokens share the lead, and each falls out of it once it has been drawn."""
    params = {"temperature": 0, "logit_bias": {7: 100, 8: 80, 9: 60}, "repetition_penalty": 1000}
    runner, rules = start(dense_model, device), setup(2, [1, 2], **params)
    steps = [Step([work(1, [1, 2], samples=[0], setup=rules)]), *[Step([], streams=Streams([1]))] * 2]
    steps.append(Step([work(2, [1, 2], samples=[0], setup=rules)]))
    steps.append(Step([], streams=Streams([2], drafts={2: [8]})))  # a row counts the drafts before it too
    collects = [runner.launch(step) for step in steps]
    assert [choice.token for collect in collects for choice in collect()[0].drawn] == [7, 8, 9] * 2


def test_work_that_cannot_run_is_refused(device, dense_model):
    runner = start(dense_model, device, enforce_eager=True)
    for items, cause in (
        ([work(0, [1], 128, setup=setup())], "longer than"),
        ([work(sequence, [1]) for sequence in range(5)], "more than the 4 sequences"),
    ):
        with pytest.raises(ValueError, match=cause):
            runner.launch(Step(items))


def test_a_second_pool_is_refused(device, dense_model):
    runner = start(dense_model, device)
    with pytest.raises(ValueError, match="already has a pool"):
        runner.attach(KVPool(runner.layout, 1, 1, device=device))


def test_a_stream_that_outgrows_its_pages_is_an_error(device, dense_model):
    runner = start(dense_model, device, enforce_eager=True)
    runner.launch(Step([work(1, TOKENS[:15], samples=[0])]))
    assert runner.launch(Step([], streams=Streams([1])))()[0].computed == 16
    with pytest.raises(ValueError, match="did not fit"):
        runner.launch(Step([], streams=Streams([1])))()


@pytest.mark.parametrize("most", [1, 3, 100, 256])
def test_every_decode_batch_and_short_prefill_has_a_graph_that_wastes_little(most):
    shapes, used = Shapes(most, 8192), set()
    for count in range(1, most + 1):
        decode = shapes.padded(Shape(1, count, count, count, False))
        assert decode.longest == 1
        assert count <= decode.rows <= max(count + 7, math.ceil(1.25 * count))
        mixed = shapes.padded(Shape(700, 699 + count, count, count - 1, True))
        assert 699 + count <= mixed.rows < 699 + count + 128
        assert mixed.sequences >= count
        assert mixed.stepwise_rows >= count - 1
        used |= {decode, mixed}
    assert len(used) <= 30


def test_a_rare_step_is_captured_on_a_later_use_and_only_once_in_a_while():
    captured = []
    captures = Captures(lambda key: captured.append(key) or key)
    assert [captures.for_step(key) for key in "abababa"] == [None] * 7
    assert captures.for_step("c") is None
    assert captures.for_step("b") == "b"
    assert captures.for_step("a") is None
    assert captures.for_step("b") == "b"
    assert captured == ["b"]


def test_the_least_recently_used_graph_makes_room():
    captures = Captures(str)
    for key in range(MAX_GRAPHS):
        captures.add(key)
    captures.for_step(0)
    captures.add(MAX_GRAPHS)
    assert captures.for_step(0) == "0"
    assert captures.for_step(1) is None


def test_workers_that_share_a_card_divide_its_memory(monkeypatch):
    layout = CacheLayout(4, 2, 128)

    def pool_gib(sharers, free=80, weights=10, **options):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, 80 * GIB))
        kernels = SimpleNamespace(device=torch.device("cuda:0"))
        runner = SimpleNamespace(
            layout=layout,
            kernels=kernels,
            max_model_len=4096,
            speculation=None,
            tower_info=None,
            device_bytes=lambda: weights * GIB,
        )
        spec = WorkerSpec(
            id="", role="decode", model="", options=EngineOptions(**options), gpus=["0"], gpu_sharers=sharers
        )
        return layout.nbytes(*pool_size(spec, runner, None)) / GIB

    assert pool_gib(1) == 72 - 11
    assert pool_gib(2) == pool_gib(2, free=33) == 36 - 11
    assert pool_gib(2, gpu_memory_utilization=0.5) == 20 - 11
    with pytest.raises(DisaggError, match=r"gpu_memory_utilization .* 36.0 GiB .* needs 41.0 GiB"):
        pool_gib(2, weights=40)
    with pytest.raises(DisaggError, match=r"only 20.0 GiB are free"):
        pool_gib(1, free=20)
