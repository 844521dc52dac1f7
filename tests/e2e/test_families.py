"""Every family through the whole engine, on the native kernels and in one process."""

import pytest

from disagg import LLM, DisaggError, SamplingParams
from disagg.kernels.native import instruction_sets
from disagg.runner.eager import EagerRunner
from tests.checkpoints import FAMILIES, make_checkpoint
from tests.disagg.models.driving import random_tokens
from tests.e2e.cluster import held, wait_for

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")

OPTIONS = {"transport": "loopback", "kernels": "native", "num_pages": 64, "num_state_slots": 12}
PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, seed=1, top_p=0.9, logprobs=3)
# The last is longer than a chunk.
PROMPTS = [random_tokens(length, seed=length) for length in (1, 17, 40, 270)]


def counters(llm):
    def settled():
        status = llm.status()
        return not held(status) and status

    status = wait_for(settled, "the workers to hold nothing")
    return status["handoffs"], status["handoff_failures"], status["failovers"]


def crash_once(monkeypatch, position):
    """End the worker that is about to decode at this position or, with drafts, beyond."""
    launch = EagerRunner.launch

    def crashing(runner, step):
        if any(runner.residents[sequence].length >= position for sequence in step.streams.sequences):
            monkeypatch.undo()
            raise RuntimeError("a planted crash")
        return launch(runner, step)

    monkeypatch.setattr(EagerRunner, "launch", crashing)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hand_off_a_prefix_hit_and_a_failover_change_no_bit(checkpoint, monkeypatch, family):
    folder = checkpoint(family)
    with LLM(folder, prefill=0, enable_prefix_caching=False, **OPTIONS) as llm:
        expected = [llm.generate(prompt, PARAMS)[0].outputs for prompt in PROMPTS]
        assert counters(llm) == (0, 0, 0)

    with LLM(folder, **OPTIONS) as llm:
        for turn, cached in enumerate([[0, 0, 0, 0], [0, 16, 32, 256]], 1):
            outputs = llm.generate(PROMPTS, PARAMS)
            assert [output.outputs for output in outputs] == expected
            assert [output.cached_tokens for output in outputs] == cached
            assert counters(llm) == (turn * len(PROMPTS), 0, 0)

        crash_once(monkeypatch, len(PROMPTS[2]) + 5)
        assert llm.generate(PROMPTS[2], PARAMS)[0].outputs == expected[2]
        assert counters(llm)[1:] == (0, 1)


def test_ranks_with_whole_experts_give_the_same_bits_alone_together_and_after_a_hit(tmp_path):
    folder = make_checkpoint("minimax_m2", tmp_path, intermediate_size=41)  # two ranks cannot slice these
    options = {"prefill_tp": 2, "enable_expert_parallel": True, "policy": "strict", "num_pages": 64}
    with LLM(folder, kernels="native", **options) as llm:
        alone = [llm.generate(prompt, PARAMS)[0].outputs for prompt in PROMPTS]
        together = llm.generate(PROMPTS, PARAMS)
        assert [output.outputs for output in together] == alone
        assert [output.cached_tokens for output in together] == [0, 16, 32, 256]
        assert counters(llm) == (2 * len(PROMPTS), 0, 0)


def test_float16_is_refused_for_a_family_that_overflows_it(checkpoint):
    with pytest.raises(DisaggError, match="gemma3 overflows float16"):
        LLM(checkpoint("gemma3"), dtype="float16")
