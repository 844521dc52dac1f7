"""The sampler on the device, against the definition and against the one on the CPU."""

import itertools
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from disagg.kernels.sampling import CARRY, Picks, result_width
from disagg.kernels.triton.nucleus import find_floors
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Choice
from disagg.runner.cuda import Cuda, DeviceQueue
from disagg.runner.residents import Resident
from disagg.runner.sampling import table
from disagg.runner.sampling.device import DeviceSampler
from disagg.runner.sampling.host import Distribution, Pick
from disagg.runner.sampling.results import read_choices
from disagg.runner.sampling.rules import LOWEST_LOGPROB
from tests.disagg.runner.test_logprobs_modes import CASES, HISTORY, MODES, check_report
from tests.disagg.runner.test_sampler import EXTREMES, NUM_PROMPT, logits_of, probabilities, rules_for
from tests.gpu.comparing import MARKS

pytestmark = MARKS


@dataclass
class Case:
    """A sequence and its one pick. On the device, the output's last token is the input of a stream's row."""

    position: int
    history: list
    sample: int
    token: int | None
    mask: bytes | None
    fields: dict

    @property
    def params(self):
        return SamplingParams(**self.fields)

    def on_host(self, logits):
        rules = rules_for(logits, self.history, **self.fields)
        return Distribution(logits).choose(Pick(rules, self.position, self.sample, self.token, self.mask))


def pick(position=NUM_PROMPT, history=(), sample=0, token=None, mask=None, **fields):
    return Case(position, list(history), sample, token, mask, fields)


def resident(index, rules):
    return Resident(index, index, rules, "", NUM_PROMPT, [], [])


def sampler_on(device, vocab_size, max_num_seqs):
    queue = (Cuda if device.type == "cuda" else DeviceQueue)(device)
    return DeviceSampler(queue, vocab_size, max_num_seqs, 4096)


def picks_of(device, residents, **columns):
    """A column that is left out has the value of an input's plain draw."""
    plain = {"positions": NUM_PROMPT, "samples": 0, "given": -1, "masks": -1, "tokens": 0, "counted": 0}
    columns = plain | columns | {"residents": residents}
    packed = np.array([np.broadcast_to(columns[name], len(residents)) for name in Picks._fields], np.int32)
    return Picks(*torch.tensor(packed, device=device))


def run(sampler, logits, picks, masks=(b"\0",)):
    """`logits` is one row for every pick, or a row for each."""
    device, size = picks.residents.device, logits.shape[-1]
    rows = np.broadcast_to(logits, (len(picks.residents), size))
    padded = torch.tensor(np.pad(rows, [(0, 0), (0, 3)], constant_values=1e9), device=device)  # as a head's
    masks = torch.tensor(
        [list(mask.ljust(size // 8 + 9)) for mask in masks], dtype=torch.uint8, device=device
    )
    results = sampler.choose(padded[:, :size], picks, masks)
    assert np.array_equal(padded[:, :size].cpu(), rows, equal_nan=True)
    return read_choices(results.cpu().numpy())


def choices(device, logits, cases):
    row, count = logits.reshape(-1, logits.shape[-1])[0], len(cases)
    sampler, indices = sampler_on(device, len(row), count), range(count)[::-1]
    known = [case.history[: max(NUM_PROMPT, len(case.history) - 1)] for case in cases]
    rules = [rules_for(row, history, **case.fields) for case, history in zip(cases, known, strict=True)]
    sampler.update([], list(map(resident, indices, rules)))
    picks = picks_of(
        device,
        indices,
        positions=[case.position for case in cases],
        samples=[case.sample for case in cases],
        given=[-1 if case.token is None else case.token for case in cases],
        masks=[number if case.mask else -1 for number, case in enumerate(cases)],
        tokens=[case.history[-1] if case.history else 0 for case in cases],
        counted=[len(case.history) > NUM_PROMPT for case in cases],
    )
    return run(sampler, logits, picks, [case.mask or b"" for case in cases])


def floors_of(device, logits, cases, monkeypatch):
    found = []

    def recording(*arguments):
        found.append(find_floors(*arguments))
        return found[0]

    monkeypatch.setattr("disagg.runner.sampling.device.find_floors", recording)
    choices(device, logits, cases)
    return found[0].tolist()


def test_draws_follow_the_distribution(device):
    logits, trials = logits_of(12, spread=1.0), 20_000 if device.type == "cuda" else 250
    picks = [pick(NUM_PROMPT + trial, temperature=0.6, top_p=0.9) for trial in range(trials)]
    seen = np.bincount([choice.token for choice in choices(device, logits, picks)], minlength=len(logits))
    expected = probabilities(logits, picks[0].params, []) * trials
    assert (abs(seen - expected) <= 3 * np.sqrt(expected)).all()


def test_filters_keep_exactly_the_tokens_of_the_definition(device, monkeypatch):
    logits = logits_of(2500)
    picks = [
        pick(top_p=0.8),
        pick(top_k=2499),
        pick(top_p=0.3, temperature=2.0),
        pick(top_k=7),
        pick(top_p=0.999, temperature=0.7),
        pick(top_p=1e-9),
        pick(top_p=0.6, min_p=0.02, logit_bias=dict.fromkeys(range(2500), -50)),
        pick(top_k=900, top_p=0.9),
        pick(min_p=0.1, temperature=1.5),
        pick(top_k=12, top_p=0.7, min_p=0.05, temperature=1.3),
    ]
    for each, floor in zip(picks, floors_of(device, logits, picks, monkeypatch), strict=True):
        assert np.array_equal(
            logits + np.float32(each.params.logit_bias.get(0, 0)) >= floor,
            probabilities(logits, each.params, []) > 0,
        )


def test_filters_keep_tied_logits_together_as_on_the_cpu(device, monkeypatch):
    """The second token's ties have mass, so top-p reaches them. A zero's sign does not break a tie."""
    logits = np.array([0.0, -0.0, 1, 0.0, -0.0, -3], np.float32)
    picks = [pick(top_k=2, top_p=0.7), pick(top_p=0.5), pick(top_k=2)]
    for each, floor in zip(picks, floors_of(device, logits, picks, monkeypatch), strict=True):
        on_host = {pick(position, **each.fields).on_host(logits).token for position in range(200)}
        assert set(np.flatnonzero(logits >= floor)) == on_host


def test_a_draw_is_a_function_of_seed_sample_and_position(device):
    flat = np.zeros(5000, np.float32)
    picks = [pick(seed=seed) for seed in (0, 1, 2**32, 2**62, -(2**63))]
    picks += [pick(sample=1), pick(NUM_PROMPT + 1), pick(1, sample=NUM_PROMPT), pick(NUM_PROMPT + 2**16)]
    drawn = choices(device, flat, picks)
    assert len({choice.token for choice in drawn}) == len(picks)
    assert choices(device, flat, [pick(top_k=3), *picks[::-1]])[1:] == drawn[::-1]


def test_greedy_choices_and_logprobs_equal_the_cpus(device):
    logits = logits_of(2100)
    logits[-1] = logits.max() + 0.1
    a, b, c = np.argsort(-logits)[:3].tolist()
    cases = [
        {"logprobs": 0},
        {"history": [a, a, a], "presence_penalty": 2, "frequency_penalty": 2},
        {"history": [a, 0, 0], "repetition_penalty": 2, "logprobs": 20},
        {"history": [0, 0, 0, a, a, a, b], "frequency_penalty": 0.6, "presence_penalty": -0.1},
        {"history": [c, 0, 0], "repetition_penalty": 2, "logit_bias": {c: 4}},
        {"logit_bias": {5: 100}, "logprobs": 3},
        {"logit_bias": dict.fromkeys(range(1500), -1) | {9: 100}},
        {"logit_bias": dict.fromkeys(range(1500), 50)},
        {"mask": np.packbits(np.arange(2112) % 7 == 3, bitorder="little").tobytes(), "logit_bias": {5: 100}},
        {"min_tokens": 1, "stop_token_ids": [a, b, 9999], "logit_bias": {a: 100}},
    ]
    picks = [pick(max(NUM_PROMPT, len(case.get("history", []))), temperature=0, **case) for case in cases]
    picks.append(pick(token=17, prompt_logprobs=2))
    expected = [case.on_host(logits) for case in picks]
    for found, wanted in zip(choices(device, logits, picks), expected, strict=True):
        assert found.token == wanted.token
        assert found.rank == wanted.rank
        assert list(dict(found.top)) == list(dict(wanted.top))
        assert found.logprob == pytest.approx(wanted.logprob, abs=1e-4)
        assert dict(found.top) == pytest.approx(dict(wanted.top), abs=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_reports_what_transformers_processors_give(device, mode):
    logits = logits_of(2100)
    picks = [pick(len(HISTORY), HISTORY, logprobs=4, logprobs_mode=mode, **case) for case in CASES]
    for choice, case in zip(choices(device, logits, picks), picks, strict=True):
        check_report(choice, logits, case.params, case.mask)


def test_a_mask_shows_in_processed_logprobs_but_never_in_a_prompts(device):
    """The mask empties the first block of logits, and leaves fewer tokens than are asked for."""
    logits, mask = logits_of(2100), np.packbits(np.arange(2112) // 3 == 690, bitorder="little").tobytes()
    fields = {"temperature": 0.5, "top_k": 9, "logprobs_mode": "processed_logprobs"}
    picks = [pick(mask=mask, logprobs=30, **fields), pick(token=7, prompt_logprobs=2, **fields)]
    drawn, scored, raw = choices(device, logits, [*picks, pick(token=7, prompt_logprobs=2)])
    check_report(drawn, logits, picks[0].params, mask)
    assert list(dict(drawn.top)) == list(dict(picks[0].on_host(logits).top))
    assert scored == raw


def test_ties_go_to_the_lower_token_as_on_the_cpu(device):
    """The ties lie within blocks of the vocabulary and across them. The 20 likeliest end within a tie."""
    logits = logits_of(4500).round().clip(max=4)
    logits[[4499, 2048, 2047, 7]] = 5
    logits[:4000][logits[:4000] == 4] = 3
    tied = int(np.flatnonzero(logits == 3)[-1])
    picks = [pick(temperature=0, logprobs=20), pick(token=tied, prompt_logprobs=3)]
    for found, case in zip(choices(device, logits, picks), picks, strict=True):
        wanted = case.on_host(logits)
        assert found.token == wanted.token
        assert found.rank == wanted.rank
        assert list(dict(found.top)) == list(dict(wanted.top))


def test_a_row_has_the_same_bits_alone_and_in_company(device):
    """On a card the vocabulary is a real one, at which torch would change its algorithms with the block."""
    size = 248_077 if device.type == "cuda" else 2100
    smooth, tied = logits_of(size), logits_of(size, seed=1).round()
    # Every token but one ties for the second place.
    ledge = np.where(np.arange(size) == 9, 1, 0).astype(np.float32)
    broken = np.where(np.arange(size) % 2, np.nan, -np.inf).astype(np.float32)
    mask = np.packbits(np.arange(size) % 3 == 1, bitorder="little").tobytes()
    cases = [
        (smooth, pick()),
        (smooth, pick(top_p=0.9, logprobs=1)),
        (smooth, pick(top_k=600, top_p=0.8, logprobs=0, logprobs_mode="processed_logprobs")),
        (smooth, pick(5, [1, 2, 3, 4, 4], repetition_penalty=1.3, logit_bias={4: 9}, logprobs=2)),
        (tied, pick(temperature=0, logprobs=3)),
        (tied, pick(min_p=0.01, mask=mask, logprobs=20)),
        (tied, pick(token=size - 1, prompt_logprobs=2)),
        (ledge, pick(top_k=2, top_p=0.7)),
        (broken, pick(temperature=0)),
    ]
    alone = [choices(device, logits, [case])[0] for logits, case in cases]
    for order in (range(9), [8, 7, 6, 5, 4, 3, 2, 1, 0] * (29 if device.type == "cuda" else 1), [8, 0, 4]):
        rows, picks = zip(*(cases[number] for number in order), strict=True)
        assert choices(device, np.stack(rows), picks) == [alone[number] for number in order]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_no_logits_or_parameters_give_an_invalid_token(device, bad):
    logits = logits_of(9)
    logits[::2] = bad
    fields = [each | {"logprobs_mode": mode} for each in EXTREMES for mode in MODES if "logprobs" in mode]
    for choice in choices(device, logits, [pick(4, [0, 0, 0, 8], logprobs=2, **each) for each in fields]):
        assert 0 <= choice.token < len(logits)
        assert all(LOWEST_LOGPROB <= value <= 0 for value in [choice.logprob, *dict(choice.top).values()])
    plain = choices(device, logits, [pick(), pick(temperature=0)])
    assert [choice.token % 2 for choice in plain] == [bad != np.inf] * 2


def test_no_filter_lets_a_masked_token_through(device):
    logits, mask = logits_of(40), bytes([0, 0b100, 0, 0, 0b1000_0000])
    filters = [{}, {"top_k": 5}, {"top_p": 0.99}] * 6
    picks = [pick(4 + n, mask=mask, temperature=50, **each) for n, each in enumerate(filters)]
    assert {choice.token for choice in choices(device, logits, picks)} == {10, 39}
    assert {case.on_host(logits).token for case in picks} == {10, 39}


def test_a_row_has_the_same_bits_however_many_programs_share_it(device, monkeypatch):
    logits = logits_of(4500)
    cases = [pick(top_p=0.9, logprobs=2), pick(4, [1, 2, 3, 4400], top_k=20, presence_penalty=1, logprobs=0)]
    a_program_a_block = choices(device, logits, cases)
    monkeypatch.setattr("disagg.kernels.triton.picks._PROGRAMS", 1)
    assert choices(device, logits, cases) == a_program_a_block


def test_padding_reads_only_its_resident_and_changes_nothing(device):
    logits, sampler = np.array([1, 0.5, 0], np.float32), sampler_on(device, 3, 1)
    sampler.update([], [resident(0, rules_for(logits, temperature=0, presence_penalty=2, logprobs=1))])
    padding = picks_of(device, [-1, -1], given=[-1, 2**30], masks=2**30, counted=[1, 2**30])
    assert run(sampler, logits, padding) == [Choice(0)] * 2
    sampler.count(padding, None)
    assert run(sampler, logits, picks_of(device, [0]))[0].token == 0


def test_results_go_into_the_given_columns_of_a_buffer(device):
    sampler, buffer = (
        sampler_on(device, 3, 1),
        torch.full((2, result_width(wide=False) + 1), 7, dtype=torch.int32, device=device),
    )
    sampler.update([], [resident(0, rules_for(range(3), temperature=0))])
    masks = torch.zeros(1, 1, dtype=torch.uint8, device=device)
    sampler.choose(torch.eye(3, device=device)[1:], picks_of(device, [0, 0]), masks, buffer[:, 1:])
    assert buffer[:, :2].tolist() == [[7, 1], [7, 2]]


@pytest.mark.parametrize("temperature", [0, 0.05])
def test_a_streams_rows_are_penalized_as_if_each_had_its_own_step(device, temperature):
    logits, history, rows = logits_of(24, spread=0.3), [1, 2, 3, 9], np.arange(8)
    logits[[2, 5, 7, 9]] += 4
    fields = {"frequency_penalty": 0.9, "presence_penalty": 0.3, "repetition_penalty": 1.2}
    rules, sampler = rules_for(logits, history, temperature=temperature, **fields), sampler_on(device, 24, 2)
    sampler.update([], [resident(0, rules), resident(1, rules)])
    inputs = [5]
    for row in rows:
        picks = picks_of(device, [0], positions=5 + row, tokens=inputs[row], counted=1)
        inputs.append(run(sampler, logits, picks)[0].token)
        sampler.count(picks, None)
    stepwise = list(map(Choice, inputs[1:]))
    assert set(inputs) == {2, 5, 7, 9}
    on_host = [pick(5 + row, history + inputs[: row + 1], temperature=0, **fields) for row in rows]
    assert temperature or stepwise == [case.on_host(logits) for case in on_host]
    at_once = picks_of(device, [1] * 8, positions=5 + rows, tokens=inputs[:8], counted=1 + rows)
    assert run(sampler, logits, at_once) == stepwise
    sampler.count(at_once, torch.tensor(rows < 4, device=device))
    rest = picks_of(device, [1] * 4, positions=9 + rows[:4], tokens=inputs[4:8], counted=1 + rows[:4])
    assert run(sampler, logits, rest) == stepwise[4:]


def count_of(sampler, device, index, token, expected):
    """Finds a count near `expected`, of a greedy sequence with a frequency penalty of 1 and no token 0."""
    rivals = np.arange(max(expected - 3, 0), expected + 3)
    logits = np.full((len(rivals), 5), -1e6, np.float32)
    logits[:, token], logits[:, 0] = 0, -rivals - 0.5
    drawn = run(sampler, logits, picks_of(device, [index] * len(rivals)))
    return min(rival for rival, choice in zip(rivals, drawn, strict=True) if choice.token == token)


def test_only_the_kept_rows_of_streams_are_counted(device):
    sampler, rules = sampler_on(device, 5, 3), rules_for(range(5), temperature=0, frequency_penalty=1)
    sampler.update([], [resident(index, rules) for index in range(3)])
    picks = picks_of(device, [1, 1, 1, 0, 2, -1], tokens=4, counted=[1, 2, 3, 1, 0, 1])
    sampler.count(picks, torch.tensor([1, 1, 0, 1, 1, 1], dtype=torch.int32, device=device))
    assert [count_of(sampler, device, index, 4, 2) for index in range(3)] == [1, 2, 0]


@pytest.mark.parametrize("before", [CARRY - 2, CARRY, CARRY + 1, 2 * CARRY - 1, 2 * CARRY, 3000])
def test_counts_stay_exact_beyond_a_byte(device, before):
    sampler, history = sampler_on(device, 5, 1), [1, 1, 4] + [4] * before + [3] * 300
    sampler.update([], [resident(0, rules_for(range(5), history, temperature=0, frequency_penalty=1))])
    assert count_of(sampler, device, 0, 4, before) == before
    sampler.count(picks_of(device, [0] * 3, tokens=4, counted=[1, 2, 3]), None)
    assert count_of(sampler, device, 0, 4, before + 3) == before + 3
    assert count_of(sampler, device, 0, 3, 300) == 300


def test_bans_end_within_a_streams_rows(device):
    logits, sampler = np.array([3, 2, 1], np.float32), sampler_on(device, 3, 1)
    sampler.update([], [resident(0, rules_for(logits, temperature=0, min_tokens=2, stop_token_ids=[0]))])
    picks = picks_of(device, [0] * 4, positions=NUM_PROMPT + np.arange(4), counted=[1, 2, 3, 4])
    assert [choice.token for choice in run(sampler, logits, picks)] == [1, 1, 0, 0]


def test_a_sequence_inherits_nothing_from_the_last_with_its_index(device):
    logits, sampler = np.array([3, 2, 1], np.float32), sampler_on(device, 3, 1)
    old = resident(0, rules_for(logits, [0] * 9, frequency_penalty=2, logit_bias={2: 50}, logprobs=1))
    sampler.update([], [old])
    sampler.update([old], [resident(0, rules_for(logits, temperature=0))])
    assert run(sampler, logits, picks_of(device, [0])) == [Choice(0)]


@pytest.fixture
def arrays(monkeypatch):
    """The arrays that sequences hold on the device, by a number."""
    held, made, on_device = weakref.WeakValueDictionary(), itertools.count(), table.SettingsTable._on_device

    def recording(self, words):
        held[next(made)] = array = on_device(self, words)
        return array

    monkeypatch.setattr(table.SettingsTable, "_on_device", recording)
    return held


def test_only_sequences_that_need_memory_take_it_and_samples_share_a_bias(device, arrays):
    logits, sampler = np.zeros(100, np.float32), sampler_on(device, 100, 5)
    sampler.update([], [resident(4, rules_for(logits, top_p=0.5, stop_token_ids=[1]))])
    assert len(arrays) == 0
    rules = rules_for(logits, temperature=0, logit_bias={70: 9}, presence_penalty=1)
    samples = [resident(index, rules.for_sibling([])) for index in range(4)]
    sampler.update([], samples)
    assert len(arrays) == 1 + 4
    sampler.update(samples[:3], [])
    assert len(arrays) == 1 + 1
    assert run(sampler, logits, picks_of(device, [3]))[0].token == 70
    sampler.update(samples[3:], [])
    assert len(arrays) == 0


def test_many_set_ups_take_two_uploads(device, monkeypatch):
    sampler, uploads, upload = sampler_on(device, 100, 50), [], DeviceQueue.upload
    monkeypatch.setattr(DeviceQueue, "upload", lambda *given: uploads.append(given) or upload(*given))
    fields = {"logit_bias": {1: 1}, "presence_penalty": 1, "min_tokens": 1, "stop_token_ids": [2]}
    sampler.update([], [resident(index, rules_for(range(100), [1, 2, 3], **fields)) for index in range(50)])
    assert len(uploads) == 2


def test_biases_beyond_the_reserved_memory_still_apply(device, arrays, monkeypatch):
    monkeypatch.setattr(table, "_VECTOR_BYTES", 20_000)
    monkeypatch.setattr(table, "_UPLOAD_BYTES", 1000)
    logits, sampler, started = np.zeros(2000, np.float32), sampler_on(device, 2000, 6), []
    for shift in (0, 100):
        biases = [dict.fromkeys(range(2000), -1) | {shift + index: 1} for index in range(6)]
        rules = [rules_for(logits, temperature=0, logit_bias=bias) for bias in biases]
        ended, started = started, list(map(resident, range(6), rules))
        sampler.update(ended, started)
        assert 10_000 < sum(array.nbytes for array in arrays.values()) <= 20_000
        drawn = run(sampler, logits, picks_of(device, range(6)))
        assert [choice.token for choice in drawn] == list(range(shift, shift + 6))


def test_the_reserve_is_about_a_byte_for_each_token_and_sequence():
    sampler = DeviceSampler(DeviceQueue(torch.device("meta")), 248_320, 256, 262_144)
    assert 256 * 248_320 < sampler.reserved_bytes < 105 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_graph_captured_on_padding_serves_any_settings(device):
    logits, queue = logits_of(50_000), Cuda(device)
    sampler, picks = DeviceSampler(queue, len(logits), 2, 4096), picks_of(device, [-1, -1])
    rows, masks = (
        torch.tensor(np.stack([logits] * 2), device=device),
        torch.zeros(1, 1, dtype=torch.uint8).cuda(),
    )
    replay = queue.record(lambda: sampler.choose(rows, picks, masks))
    cases = [pick(top_k=9, top_p=0.9, logprobs=3), pick(logit_bias={7: 9}, presence_penalty=1)]
    sampler.update([], [resident(n, rules_for(logits, **case.fields)) for n, case in enumerate(cases)])
    picks.residents.copy_(torch.arange(2))
    assert read_choices(replay().cpu().numpy()) == choices(device, logits, cases)
