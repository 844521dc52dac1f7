"""The whole engine on native kernels: tokens and logprobs are the same bits however a request is served."""

import dataclasses
import functools
import random
import sys

import numpy as np
import pytest

from disagg import LLM, DisaggError, InvalidRequestError, SamplingParams
from disagg.api.generation import WeightVersionSpan
from disagg.launcher.hardware import Hardware
from disagg.protocol.costs import Costs
from disagg.worker.engine.engine import Engine
from tests.e2e.cluster import wait_for

PAGE, CHUNK, CONVOLUTION = 16, 40, 4
LENGTHS = sorted(
    {edge + step for edge in (2, CONVOLUTION, PAGE, 2 * PAGE, CHUNK) for step in (-1, 0, 1)} | {150}
)
PROMPTS = [random.Random(length).choices(range(3, 512), k=length) for length in LENGTHS]
GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=2)
SEEDED = dataclasses.replace(GREEDY, temperature=0.9, top_p=0.9, seed=5, repetition_penalty=1.2)
PARAMS = [(GREEDY, SEEDED)[index % 2] for index in range(len(PROMPTS))]


def start(model, **options):
    defaults = {"transport": "loopback", "kernels": "native", "num_pages": 256, "num_state_slots": 48}
    return LLM(model, **defaults | options)


def bits(outputs):
    return [[(sample.text, sample.logprobs) for sample in output.outputs] for output in outputs]


def settled(llm):
    def empty():
        status = llm.status()
        return (
            not any(w["pages_in_use"] + w["slots_in_use"] + w["leases"] for w in status["workers"]) and status
        )

    status = wait_for(empty, "nothing to be held")
    assert status["handoff_failures"] == 0
    return status


@pytest.fixture(scope="module", params=["llama", "qwen3_5"], ids=["dense", "hybrid"])
def model(request, checkpoint):
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def alone(model):
    """The reference: one request at a time, on one worker, in one chunk, with no reuse."""
    with start(model, prefill=0, enable_prefix_caching=False) as llm:
        yield lambda prompts, params: bits(
            llm.generate(*pair)[0] for pair in zip(prompts, params, strict=True)
        )


@pytest.fixture(scope="module")
def reference(alone):
    return alone(PROMPTS, PARAMS)


@pytest.mark.parametrize("chunk", [1, 7, 4096])
def test_batched_and_chunked(model, reference, chunk):
    with start(model, prefill=0, max_num_batched_tokens=chunk) as llm:
        assert bits(llm.generate(PROMPTS, PARAMS)) == reference


@pytest.mark.parametrize("model", ["qwen3_5"], ids=["hybrid"], indirect=True)
def test_processed_logprobs_keep_their_bits_in_a_batch_and_change_no_token(model, alone):
    prompts, params = PROMPTS[-4:], dataclasses.replace(SEEDED, top_k=50, logprobs=100)
    with start(model, logprobs_mode="processed_logprobs", max_logprobs=100) as llm:
        singly = [llm.generate(prompt, params.clone(cache_salt="alone"))[0] for prompt in prompts]
        together = llm.generate(prompts, params)
    assert bits(together) == bits(singly)
    [[(_, raw)]] = alone(prompts[:1], [params.clone(logprobs=0)])
    assert together[0].token_ids == [each.token for each in raw]
    for each in together[0].logprobs:
        assert np.exp([logprob for _, logprob in each.top]).sum() == pytest.approx(1)
    assert together[0].weight_versions == [WeightVersionSpan("default", 0, 20)]


@pytest.mark.parametrize("threads", [1, 2])
def test_on_one_thread_or_two(model, reference, monkeypatch, threads):
    cores = (Hardware.detect().cores * 2)[:threads]
    monkeypatch.setattr(Hardware, "detect", lambda: Hardware(cores, []))
    with start(model, prefill=0) as llm:
        assert bits(llm.generate(PROMPTS, PARAMS)) == reference


@pytest.mark.parametrize("prefill", [0, 1])
def test_preempted(model, reference, prefill):
    with start(model, prefill=prefill, num_pages=11) as llm:
        assert bits(llm.generate(PROMPTS, PARAMS)) == reference
        assert settled(llm)["preemptions"]


@pytest.mark.parametrize("transport", ["loopback", "shm"])
def test_handed_off_and_then_hit_in_the_prefix_cache(model, reference, transport):
    with start(model, transport=transport, max_num_batched_tokens=CHUNK) as llm:
        cold = llm.generate(PROMPTS, PARAMS)
        assert bits(cold) == reference
        assert [output.handoff.pages for output in cold] == [-(-length // PAGE) for length in LENGTHS]
        assert (cold[0].handoff.prefill_pid != cold[0].handoff.decode_pid) == (transport == "shm")
        assert not any(output.cached_tokens for output in cold)

        warm = llm.generate(PROMPTS, PARAMS)
        assert bits(warm) == reference
        assert [output.cached_tokens for output in warm] == [
            (length - 1) // PAGE * PAGE for length in LENGTHS
        ]
        assert warm[-1].handoff.pages == 1  # the receiver has the rest
        status = settled(llm)
        assert (status["handoffs"], status["recomputed_tokens"]) == (2 * len(PROMPTS), 0)
        assert {worker["transport"] for worker in status["workers"]} == {transport}


def test_under_the_adaptive_policy(model, reference):
    with start(model, prefill=2, policy="adaptive", max_num_batched_tokens=CHUNK) as llm:
        for _ in range(3):
            assert bits(llm.generate(PROMPTS, PARAMS)) == reference
        assert settled(llm)["handoffs"]


def test_a_chat_continues_from_the_cache_of_its_last_reply(model, alone, monkeypatch):
    # A tiny model's tokens cost nothing beside a step, so the workers report a real model's costs.
    costs = Costs(step=0.01, token=0.002, sequence=1e-4, context=1e-6, pair=1e-7)
    monkeypatch.setattr("disagg.worker.worker.Engine", lambda *given: Engine(*given[:2], costs, *given[3:]))
    monkeypatch.setattr(Costs, "updated", lambda *_: costs)
    history, handoffs = [], []
    with start(model, policy="adaptive") as llm:
        for question in (PROMPTS[-1], [7, 8, 9], PROMPTS[-1], [7]):
            (output,) = llm.generate(history + question, GREEDY)
            assert bits([output]) == alone([history + question], [GREEDY])
            assert output.cached_tokens >= len(history) - PAGE
            history += question + output.token_ids
            handoffs.append(settled(llm)["handoffs"])
    # A short question stays on the decode worker. A long one is pulled back, and handed off again.
    assert handoffs == [1, 1, 3, 3]


def test_several_samples_share_one_prefill_and_one_handoff(model, alone):
    params = dataclasses.replace(SEEDED, n=4)
    with start(model) as llm:
        outputs = llm.generate(PROMPTS[-1], params)
        assert bits(outputs) == alone(PROMPTS[-1:], [params])
        assert len({sample.text for sample in outputs[0].outputs}) == 4
        status = settled(llm)
        assert (status["handoffs"], status["recomputed_tokens"]) == (1, 0)


def test_free_pages_and_slots_may_hold_nan(model, reference):
    with start(model, max_num_batched_tokens=1) as llm:
        for name in ("worker prefill-0", "worker decode-0"):
            llm._server.supervisor.running[name].worker._rank.runner.pool.buffer.fill_(0xFF)
        assert bits(llm.generate(PROMPTS, PARAMS)) == reference
        assert settled(llm)["handoffs"] == len(PROMPTS)


def test_a_request_that_ends_at_its_first_token_is_not_handed_off(dense_model):
    with start(dense_model) as llm:
        (output,) = llm.generate("hello", SamplingParams(max_tokens=1))
        assert (len(output.token_ids), output.handoff) == (1, None)
        assert settled(llm)["handoffs"] == 0


def test_a_bad_prompt_runs_none_of_its_batch_and_spoils_nothing(dense_model):
    with start(dense_model, num_pages=4) as llm:
        generate = functools.partial(llm.generate, params=GREEDY)
        for bad, cause in (("", "is empty"), ([5] * 70, "pool holds 64"), ([512], "token ids from 0 to 511")):
            with pytest.raises(InvalidRequestError, match=f"prompt 2: .*{cause}"):
                generate(["fine", bad])
        assert llm.status()["prompt_tokens"] == 0
        assert generate([]) == []
        assert len(generate("fine")[0].token_ids) == GREEDY.max_tokens
    with pytest.raises(DisaggError, match="closed"):
        generate("fine")


def test_odd_values_and_callbacks_hang_no_caller(dense_model):
    with start(dense_model) as llm:
        expected = llm.generate("fine", GREEDY)[0].token_ids
        for odd in (
            {"cache_salt": None, "stop": None, "logit_bias": None, "stop_token_ids": None},
            {"ignore_eos": 1},
            {"ignore_eos": np.True_, "max_tokens": np.int64(20), "temperature": np.float32(0)},
            {"logit_bias": {np.int32(5): np.float16(0)}, "seed": np.uint8(1)},
        ):
            assert llm.generate("fine", dataclasses.replace(GREEDY, **odd))[0].token_ids == expected
        for name, bad in (
            ("ignore_eos", "yes"),
            ("cache_salt", 5),
            ("top_k", 1.5),
            ("stop_token_ids", ["a"]),
        ):
            with pytest.raises(InvalidRequestError, match=name):
                SamplingParams(**{name: bad})
        seen = []
        llm.generate("fine", GREEDY, on_output=lambda *_: seen.append(llm.status()["policy"]))
        assert seen == ["strict"]
        with pytest.raises(SystemExit):
            llm.generate(["fine"] * 9, GREEDY, on_text=lambda *_: sys.exit())
        assert llm.generate("fine", GREEDY)[0].token_ids == expected
        settled(llm)
