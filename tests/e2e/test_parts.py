"""Windows and latents through every path that a cache takes, far beyond the window, with the same bits."""

import pytest

from disagg import LLM, SamplingParams
from disagg.kernels.native import instruction_sets
from tests.checkpoints import WINDOW, reference_logits
from tests.disagg.models.driving import random_tokens
from tests.e2e.cluster import wait_for
from tests.e2e.test_families import counters, crash_once

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")

PROMPTS = [random_tokens(length, seed=length) for length in (5, 100, 300)]
PARAMS = SamplingParams(max_tokens=3 * WINDOW, ignore_eos=True, seed=1, temperature=0.3, logprobs=5)
IN_PROCESS = {"transport": "loopback", "kernels": "native", "speculative_config": "off", "num_pages": 128}
FAMILIES = ["gemma3", "deepseek_v3", "gemma4", "gpt_oss", "glm_moe_dsa"]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, checkpoint):
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def expected(folder):
    """Each prompt's answer, computed alone by one worker with no prefix cache."""
    with LLM(folder, prefill=0, enable_prefix_caching=False, **IN_PROCESS) as llm:
        return [llm.generate(prompt, PARAMS)[0].outputs for prompt in PROMPTS]


def answers(llm, cached=None):
    outputs = llm.generate(PROMPTS, PARAMS)
    assert cached in (None, [output.cached_tokens for output in outputs])
    return [output.outputs for output in outputs]


def wait_until_saved(llm):
    wait_for(
        lambda: not any(each["unsaved"] for kind in ("workers", "stores") for each in llm.status()[kind])
    )


def test_preemption_changes_no_bit(folder, expected):
    with LLM(folder, prefill=0, **IN_PROCESS | {"num_pages": 29}) as llm:
        assert answers(llm) == expected
        assert llm.status()["preemptions"]


def test_a_failover_far_into_an_answer_changes_no_bit(folder, expected, monkeypatch):
    with LLM(folder, policy="strict", **IN_PROCESS) as llm:
        crash_once(monkeypatch, len(PROMPTS[2]) + 2 * WINDOW)
        assert llm.generate(PROMPTS[2], PARAMS)[0].outputs == expected[2]
        assert counters(llm)[1:] == (0, 1)


@pytest.mark.parametrize("folder", [*FAMILIES, "gemma4_moe", "mistral", "mixtral", "glm4_moe"], indirect=True)
def test_drafts_change_no_bit(folder, expected):
    """The model drafts for itself, greedily, so some of its drafts are drawn and others are not."""
    drafts = {"model": str(folder), "num_speculative_tokens": 4, "tune": False}
    with LLM(folder, policy="strict", **IN_PROCESS | {"speculative_config": drafts}) as llm:
        assert answers(llm) == expected
        assert counters(llm) == (len(PROMPTS), 0, 0)
        status = llm.status()
    assert WINDOW < status["accepted_tokens"] < status["drafted_tokens"]


def test_between_unlike_sizes_a_hit_from_a_worker_or_a_stores_disk_changes_no_bit(folder, tmp_path):
    prompt = random_tokens(1500)  # so long that the router would rather read it than compute it
    options = {"prefill_tp": 2, "policy": "strict", "store_dir": tmp_path, "store_memory": "32M"}
    with LLM(folder, kernels="native", **options) as llm:
        [cold], [again] = llm.generate(prompt, PARAMS), llm.generate(prompt, PARAMS)
        assert again.cached_tokens == 1488
        assert again.outputs == cold.outputs
        assert counters(llm) == (2, 0, 0)
        wait_until_saved(llm)
    with LLM(folder, kernels="native", **options) as llm:
        assert llm.generate(prompt, PARAMS)[0].outputs == cold.outputs
        assert llm.status()["store_hit_tokens"] == 1488
        assert llm.status()["store_failures"] == 0


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 1), (1, 2)])
def test_unlike_sizes_match_transformers_cold_and_after_a_hit(folder, prefill_tp, decode_tp):
    """In float32, since a choice of experts can flip in bfloat16."""
    sizes = {"prefill_tp": prefill_tp, "decode_tp": decode_tp}
    with LLM(folder, policy="strict", dtype="float32", num_pages=128, **sizes) as llm:
        for cached in ([0, 0, 0], [0, 96, 288]):
            for prompt, [answer] in zip(PROMPTS, answers(llm, cached), strict=True):
                rows = reference_logits(folder, [*prompt, *answer.token_ids])[len(prompt) - 1 : -1]
                wanted = rows.log_softmax(1)[range(len(rows)), answer.token_ids].tolist()
                assert [each.logprob for each in answer.logprobs] == pytest.approx(wanted, abs=2e-4)
        assert counters(llm) == (2 * len(PROMPTS), 0, 0)
