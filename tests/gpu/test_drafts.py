"""Drafts that are proposed, verified and accepted on the device, with two steps in flight."""

import functools
import random

import pytest
import torch
from msgspec.structs import replace

from disagg.kernels.sampling import result_width
from disagg.kernels.triton.lookup import look_up
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import Growth, Step, Streams
from disagg.runner.proposers.ngram import Ngram
from disagg.runner.residents import Resident
from tests.disagg.models import driving
from tests.disagg.models.driving import pages_of, setup, work
from tests.gpu.comparing import MARKS
from tests.gpu.streaming import Driver, small_model
from tests.gpu.test_runner import start
from tests.narrow import DIGITS

pytestmark = MARKS

# One sequence repeats a digit, and in another the seed alone chooses, so only some drafts are right.
_ANY_DIGIT = {"temperature": 1e4, "top_k": 3, "logit_bias": dict.fromkeys(DIGITS, 100), "seed": 4}
_ONE_DIGIT = {"temperature": 0, "logit_bias": {DIGITS[2]: 100}}
_PENALIZED = {"temperature": 2, "top_p": 0.95, "frequency_penalty": 0.3, "seed": 1}
_PROCESSED = "processed_logprobs"
PROMPTS = {
    1: ([*random.Random(3).choices(DIGITS, k=9), *[DIGITS[2]] * 4], _ONE_DIGIT | {"logprobs": 2}),
    2: (random.Random(2).choices(DIGITS, k=14), _PENALIZED | {"logprobs": 1, "logprobs_mode": _PROCESSED}),
    3: (random.Random(1).choices(DIGITS, k=9), _ANY_DIGIT | {"logprobs": 0}),
}
# For each step: the sequences that start, and the asks. The third step has drafts beside a prompt.
SCRIPT = [((1, 2), {}), ((), {1: 2, 2: 1}), ((3,), {1: 1, 2: 2}), ((), {2: 1, 3: 2}), ((), {})]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: small_model(name, tmp_path_factory.mktemp(name)))


def play(runner, script):
    driver = Driver(runner)
    for starting, asked in script:
        driver.run(driver.plan({sequence: PROMPTS[sequence] for sequence in starting}, asked))
    driver.collect()
    return driver


@functools.cache
def without_drafts(folder, device):
    """Has as many draws as `SCRIPT` could make."""
    return play(start(folder, device, enforce_eager=True), [(PROMPTS, {})] + [((), {})] * 8)


def host_lookup(speculation, text, count):
    resident = Resident(0, 0, None, "", len(text), text, [])
    return Ngram(speculation).propose({resident: count}, 1.0)[resident]


@pytest.mark.parametrize(("name", "method"), [("dense", "ngram"), ("hybrid", "ngram"), ("hybrid", "mtp")])
def test_blind_drafts_change_no_token_and_no_logprob(device, models, name, method):
    drafted = play(start(models(name), device, speculation=Speculation(method, tune=False)), SCRIPT)
    for sequence in PROMPTS:
        drawn = drafted.drawn(sequence)
        assert drawn == without_drafts(models(name), device).drawn(sequence)[: len(drawn)]
    accepted = sum(len(output.drawn) - 1 for outputs in drafted.outputs.values() for output in outputs)
    assert 0 < accepted < sum(sum(asked.values()) for _, asked in SCRIPT)


def test_only_a_step_with_many_alternatives_has_wide_results(device, models):
    runner, (prompt, usual) = start(models("dense"), device), PROMPTS[2]
    driver, downloads = Driver(runner), []
    runner._device.download = functools.partial(
        lambda download, tensor: downloads.append(len(tensor)) or download(tensor), runner._device.download
    )
    for prompts in ({1: (prompt, usual)}, {}, {2: (prompt, usual | {"logprobs": 21})}, {}):
        driver.run(driver.plan(prompts))
    driver.run(Step([], released=[2], streams=Streams([1])))
    driver.collect()
    assert [size > result_width(wide=True) for size in downloads] == [False, False, True, True, False]
    assert [len(choice.top) for choice in driver.drawn(2)] == [21, 21]
    assert [replace(choice, top=choice.top[:1]) for choice in driver.drawn(2)] == driver.drawn(1)[:2]


def test_the_prediction_layer_drafts_as_on_the_host(device, models):
    speculation, script = Speculation("mtp", tune=False), [((1, 2), {}), ((), {1: 1, 2: 3})]
    on_device = play(start(models("hybrid"), device, speculation=speculation), script)
    host = driving.start(models("hybrid"), kernels="torch", dtype="float32", speculation=speculation)
    for sequence, count in script[1][1].items():
        prompt, [first, second] = PROMPTS[sequence][0], on_device.drawn(sequence)
        forced = setup(len(prompt), prompt, temperature=0, logit_bias={first.token: 100})
        host.launch(Step([work(sequence, prompt, samples=[0], setup=forced)]))
        only_second = (1 << second.token).to_bytes(-(-host.model.vocab_size // 8), "little")
        streams = Streams([sequence], masks={sequence: [only_second]}, asked={sequence: count})
        growth = Growth(sequence, 32, pages_of(sequence)[1:2], sequence)
        [expected] = host.launch(Step([], streams=streams, growth=[growth]))()
        assert on_device.outputs[sequence][-1].drafts == expected.drafts
        assert on_device.outputs[sequence][-1].draft_seconds > 0


def test_a_stream_that_is_asked_for_fewer_drafts_writes_nothing_beyond_its_room(device, models):
    """Sequence 2 has one page, which its one draft fills. Its page table names page 0 after that."""
    runner = start(models("hybrid"), device, speculation=Speculation("mtp"))
    play(runner, [((1, 2), {}), ((), {1: 3, 2: 1})])
    assert (runner.pool.buffer[: runner.layout.page_bytes] == 255).all()


def test_lookup_reads_a_prefix_that_was_pulled_and_a_page_that_was_copied(device, models):
    """The first 20 tokens are never computed here, and the page of the last ones is replaced by a copy."""
    speculation = Speculation("ngram", prompt_lookup_min=1, tune=False)
    runner, prompt = start(models("dense"), device, speculation=speculation), [*range(100, 122)]
    runner.pool.buffer.zero_()
    rules = setup(22, prompt, temperature=0, logit_bias={112: 100})
    runner.launch(Step([work(1, prompt[20:], 20, samples=[0], setup=rules)]))
    moved = [Growth(1, 32, [0], 1)]
    only = {1: [(1 << 113).to_bytes(-(-runner.model.vocab_size // 8), "little")]}
    streams = Streams([1], masks=only, asked={1: 9})
    [output] = runner.launch(Step([], [[(pages_of(1)[1], 0)]], streams=streams, growth=moved))()
    assert output.drafts == [*range(114, 122), 112]


@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize("lookup", [(2, 8), (1, 1), (3, 4)], ids=str)
def test_lookup_finds_what_the_host_finds(device, tune, lookup):
    speculation = Speculation("ngram", prompt_lookup_min=lookup[0], prompt_lookup_max=lookup[1], tune=tune)
    rng, page, width = random.Random(lookup[1]), 16, 140
    texts = [rng.choices(range(rng.choice([2, 3, 9])), k=rng.randrange(2, 60)) for _ in range(12)]
    distinct = [*range(2200)]
    texts += [[5] * 40, [1, 2, 3] * 4, [1, 2], distinct[:30], distinct + distinct[1010:1030]]
    asked = [rng.choice([1, 3, 15, 31]) for _ in texts]
    asked[3] = 0
    table = torch.randperm(len(texts) * width, dtype=torch.int32).view(-1, width)
    history = torch.zeros(table.numel(), page, dtype=torch.int32)
    for pages, text in zip(table.tolist(), texts, strict=True):
        for position, token in enumerate(text[:-1]):
            history[pages[position // page], position % page] = token
    columns = [len(text) - 1 for text in texts], [text[-1] for text in texts], asked
    given = history, table, *(torch.tensor(column, dtype=torch.int32) for column in columns)
    counts, drafts = look_up(*(each.to(device) for each in given), lookup=lookup, cautious=tune)
    found = [own[:count] for own, count in zip(drafts.tolist(), counts.tolist(), strict=True)]
    assert found == [host_lookup(speculation, *each) for each in zip(texts, asked, strict=True)]
    assert [] in found
    assert found[-1][0] == 1030


def test_penalties_do_not_count_a_rejected_draft(device, dense_model):
    """Three tokens share the lead, and each falls out of it once it is counted."""
    params = {"temperature": 0, "logit_bias": {7: 100, 8: 80, 9: 60}, "repetition_penalty": 1000}
    runner = start(dense_model, device)
    runner.launch(Step([work(1, [1, 2], samples=[0], setup=setup(2, [1, 2], **params))]))
    rejecting = runner.launch(Step([], streams=Streams([1], drafts={1: [9]})))
    following = runner.launch(Step([], streams=Streams([1])))
    assert [choice.token for choice in rejecting()[0].drawn] == [8]
    assert [choice.token for choice in following()[0].drawn] == [9]
