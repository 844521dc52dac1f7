"""A replayed step gives the bits of one that Python runs, and is checked as well."""

import pytest

from cache_manager import KVPool
from disagg import SamplingParams
from disagg.kernels.native import instruction_sets
from disagg.protocol.step import SampleRequest, SeqInput, SeqSetup, Step
from disagg.runner import load_runner
from tests.checkpoints import FAMILIES

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
SETUP = SeqSetup(SamplingParams(temperature=0, logprobs=3), 0)


def start(folder):
    runner = load_runner(folder, max_model_len=64, page_size=4, kernels="native")
    windows = [32] * len(runner.layout.groups.windows)
    runner.attach(KVPool(runner.layout, 32, 4 if runner.layout.states else 0, *windows))
    return runner


def chunk(runner, owner, count, rows):
    """Returns the first `count` tokens of a prompt, which draw at `rows`."""
    pages = [*range(8 * owner, 8 * owner + (count + 3) // 4)]
    windows = [[31 - each for each in pages]] * len(runner.layout.groups.windows)
    tokens, requests = [3 + owner + count + i for i in range(count)], [*map(SampleRequest, rows)]
    setup = SeqSetup(SETUP.params, 32)
    return SeqInput(owner, 0, tokens, pages, owner, requests, setup, windows=windows)


def step(runner, position, owners, token=None, page=0):
    inputs = []
    for owner in owners:
        pages = [*range(page + 8 * owner, page + 8 * owner + position // 4 + 1)]
        windows = [[31 - each for each in pages]] * len(runner.layout.groups.windows)
        tokens, requests = [token or 3 + owner + position], [SampleRequest(0)]
        inputs.append(SeqInput(owner, position, tokens, pages, owner, requests, SETUP, windows=windows))
    return [output.drawn for output in runner.launch(Step(inputs))()]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_changes_no_bit(checkpoint, family):
    replayed, plain = start(checkpoint(family)), start(checkpoint(family))
    plain._replays = None
    for position in range(20):
        for owners in ([0, 1], [3, 2]) if position % 3 else ([2], [1, 0, 3]):
            assert step(replayed, position, owners) == step(plain, position, owners)
    assert 0 < len(replayed._replays._recordings) < 20

    # These steps have one form, and differ in their sequences, their chunks' lengths and their wanted row.
    for wanted in (1, 0):
        for number in range(6):
            lengths, owners = (4 + number % 3, 4 - number % 3), (number % 4, (number + 1) % 4)
            first = chunk(plain, owners[0], lengths[0], [number % 4] * wanted)
            prompts = Step([first, chunk(plain, owners[1], lengths[1], [])])
            assert replayed.launch(prompts)() == plain.launch(prompts)()
            for owner, length in zip(owners, lengths, strict=True):  # reads what that step has cached
                assert step(replayed, length, [owner]) == step(plain, length, [owner])


@pytest.mark.parametrize("rows", [[], [4]])
def test_a_prompt_is_recorded_only_if_its_form_comes_again(hybrid_model, monkeypatch, rows):
    runner = start(hybrid_model)
    prompt = Step([chunk(runner, 0, 5, rows)])
    expected = runner.launch(prompt)()
    assert not runner._replays._recordings
    for _ in range(2):
        runner.launch(prompt)()
    monkeypatch.setattr(runner.model.stack, "forward", None)
    assert runner.launch(prompt)() == expected


def test_a_replay_refuses_what_would_write_outside_the_pool(hybrid_model):
    runner = start(hybrid_model)
    for _ in range(3):
        step(runner, 0, [0])
    for owner, token, page, cause in ((0, 10**6, 0, "tokens"), (0, 1, 32, "page"), (4, 1, -32, "slots")):
        with pytest.raises(ValueError, match=cause):
            step(runner, 0, [owner], token, page)
