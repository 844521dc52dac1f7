"""Adapters in whole steps: padded, launched ahead, with drafts, and on a card replayed as graphs."""

import contextlib
import functools
from types import SimpleNamespace

import pytest

from disagg.bundles import Shelf
from disagg.models.adapters import AdapterLimits
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import Step, Streams
from tests.adapters import RANK, adapted_logits, make_adapter
from tests.checkpoints import reference_logits
from tests.disagg.models.driving import TOKENS
from tests.disagg.runner import pictured
from tests.gpu.comparing import MARKS
from tests.gpu.streaming import CHANNEL_DECAYS, SMALL, Driver, small_model
from tests.gpu.test_runner import start
from tests.narrow import DIGITS, make_narrow
from tests.tiny.vision import make_vision_checkpoint

pytestmark = MARKS

LIMITS = AdapterLimits(3, 2 * RANK)
GREEDY = {"temperature": 0, "logprobs": 2}
# By sequence. The first two have the adapter of their number, and the third has none.
PROMPTS = {1: (TOKENS[:5], GREEDY), 2: (TOKENS[5:8], GREEDY), 3: (TOKENS[8:10], GREEDY)}
OTHERS = {
    "mixture": ("deepseek_v3", {"first_k_dense_replace": 0, "num_key_value_heads": 2}),
    "channel-decays": CHANNEL_DECAYS,
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """cases(name) has a model's `folder`, and the folders and digests of two adapters of all its matrices."""
    with contextlib.closing(Shelf("127.0.0.1:1", bytes(32))) as shelf:

        @functools.cache
        def make(name):
            root = tmp_path_factory.mktemp(name)
            if name in OTHERS:
                family, options = OTHERS[name]
                folder = make_narrow(family, root / "model", **SMALL | {"num_hidden_layers": 1} | options)
            else:
                folder = small_model(name, root / "model")
            adapters = {seed: make_adapter(folder, root / str(seed), seed=seed) for seed in (1, 2)}
            digests = {seed: shelf.stage_adapter(str(path)).digest for seed, path in adapters.items()}
            return SimpleNamespace(folder=folder, adapters=adapters, digests=digests)

        yield make


def plan(driver, case, slots, prompts=PROMPTS, asked=None):
    """Returns the next step, which starts the sequences in `slots` and loads their adapters there."""
    step = driver.plan({sequence: prompts[sequence] for sequence in slots}, asked)
    for item in step.inputs:
        item.setup.adapter = slots[item.sequence]
    step.adapter_loads = [(slot, case.digests[sequence]) for sequence, slot in slots.items() if slot]
    return step


def play(runner, case, *script, prompts=PROMPTS):
    """Runs a step for each of `script`'s (slots, asks), each before the last is read."""
    driver = Driver(runner)
    for slots, asked in script:
        driver.run(plan(driver, case, slots, prompts, asked))
    driver.collect()
    return driver


@pytest.mark.parametrize("name", ["dense", "hybrid", "mixture"])
def test_a_mixed_batch_matches_peft_and_has_each_sequences_bits_alone(device, cases, name):
    case = cases(name)
    runner = start(case.folder, device, adapters=LIMITS)
    mixed = play(runner, case, ({1: 3, 3: 0}, {}), ({2: 1}, {}), ({}, {}))
    for sequence, (prompt, _) in PROMPTS.items():
        drawn = mixed.drawn(sequence)
        tokens, adapter = prompt + [each.token for each in drawn[:-1]], case.adapters.get(sequence)
        logits = (
            adapted_logits(case.folder, adapter, tokens) if adapter else reference_logits(case.folder, tokens)
        )
        logprobs = logits[-len(drawn) :].log_softmax(1)
        expected = [row[each.token].item() for row, each in zip(logprobs, drawn, strict=True)]
        assert [each.logprob for each in drawn] == pytest.approx(expected, abs=1e-3)

    plain = play(start(case.folder, device), case, ({2: 0, 3: 0}, {}), ({}, {}))
    assert plain.drawn(3) == mixed.drawn(3)[:2]
    assert plain.drawn(2) != mixed.drawn(2)
    runner.launch(Step([], released=[*PROMPTS]))()
    assert play(runner, case, ({2: 2}, {}), ({}, {})).drawn(2) == mixed.drawn(2)


def test_in_the_served_dtype_one_graph_serves_any_mix_with_the_same_bits(device, cases):
    """Each round takes the last one's slot and rows of the table, while that one's steps are in flight."""
    case = cases("dense")
    runner = start(case.folder, device, "bfloat16", adapters=LIMITS)
    collects, released, graphs = [], [], set()
    for slots in ({1: 1, 2: 0}, {2: 1, 1: 0}, {1: 2, 2: 1}):
        first = plan(Driver(runner), case, slots)
        first.released, released = released, [*slots]
        runner.launch(first)
        collects.append(runner.launch(Step([], streams=Streams([1, 2]))))
        graphs.add(not runner.warming_up)
    only_first, only_second, both = (collect() for collect in collects)
    assert graphs == {True}
    assert both == [only_first[0], only_second[1]]
    assert only_second[0] != both[0]
    assert only_first[1] != both[1]


@pytest.mark.parametrize(("name", "method"), [("hybrid", "mtp"), ("channel-decays", "ngram")])
def test_drafts_take_their_sequences_adapter(device, cases, name, method):
    """Kimi Linear's states are advanced by a product of only the accepted rows."""
    case, speculation = cases(name), Speculation(method, num_speculative_tokens=2, tune=False)
    prompts = {
        1: (TOKENS[:3], GREEDY),
        2: ([DIGITS[2]] * 5, GREEDY | {"logit_bias": {DIGITS[2]: 100}}),
    }
    script = ({1: 1, 2: 2}, {}), ({}, {1: 2, 2: 2}), ({}, {}), ({}, {})
    drafting = play(
        start(case.folder, device, adapters=LIMITS, speculation=speculation), case, *script, prompts=prompts
    )
    steps = [({1: 1, 2: 2}, {})] + [({}, {})] * (max(len(drafting.drawn(each)) for each in prompts) - 1)
    plain = play(start(case.folder, device, adapters=LIMITS), case, *steps, prompts=prompts)
    assert len(drafting.drawn(1)) < len(script) + 2  # so some rows were rejected
    for sequence in prompts:
        assert drafting.drawn(sequence) == plain.drawn(sequence)[: len(drafting.drawn(sequence))]


def test_a_towers_adapter_matches_peft(device, tmp_path):
    folder = make_vision_checkpoint("qwen3_vl", tmp_path / "model", num_hidden_layers=1)
    adapter, runner = make_adapter(folder, tmp_path / "adapter"), start(folder, device, adapters=LIMITS)
    with contextlib.closing(Shelf("127.0.0.1:1", bytes(32))) as shelf:
        runner.launch(Step([], adapter_loads=[(2, shelf.stage_adapter(str(adapter)).digest)]))()
    prompt = pictured.make_prompt(folder, grids=[(2, 3)])
    prompt.adapter = 2
    pictured.encode(runner, prompt)
    assert pictured.worst_error(folder, prompt, pictured.answer(runner, prompt, count=1), adapter) < 2e-3
