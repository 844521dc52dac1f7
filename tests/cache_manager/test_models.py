"""On real forward passes, a prefix hit gives the very bits of a cold run."""

import pytest

from cache_manager import KVCacheManager, KVPool
from disagg.kernels.native import instruction_sets
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import SampleRequest, SeqInput, SeqSetup, Step
from disagg.runner import load_runner

PARAMS = SamplingParams(temperature=0, seed=0, logprobs=5)


def generate(runner, manager, prompt):
    """The hit, and 5 choices. The last token is not computed, as in a server."""
    choices = []
    with manager.acquire(prompt) as a:
        hit = a.num_computed
        while len(choices) < 5:
            start, end = a.num_computed, a.next_snapshot or len(a.tokens)
            draws = [SampleRequest(end - start - 1)] * (end == len(a.tokens))
            copies = manager.take_copies()
            work = SeqInput(
                0,
                start,
                a.tokens[start:end],
                a.pages[: -(-end // 16)],
                a.slot,
                draws,
                SeqSetup(PARAMS, len(prompt)),
            )
            (outcome,) = runner.launch(Step([work], copies.by_group))()
            a.mark_computed(end)
            choices += outcome.drawn
            a.publish(snapshot=not draws or len(choices) == 5)
            a.extend(choice.token for choice in outcome.drawn)
    return hit, choices


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels are not built")
@pytest.mark.parametrize(("model", "next_turn_hit"), [("dense_model", 32), ("hybrid_model", 44)])
def test_a_hit_is_bit_identical_to_a_cold_run(model, next_turn_hit, request):
    runner = load_runner(request.getfixturevalue(model), kernels="native", max_model_len=128)
    slots = 6 * bool(runner.layout.states)
    pool = KVPool(runner.layout, 16, slots)
    pool.buffer.fill_(255)  # NaN in every dtype
    runner.attach(pool)
    prompt = list(range(10, 50))
    _, first = generate(runner, KVCacheManager(16, 16, slots, prefix_caching=False), prompt)
    chat = [*prompt, *(choice.token for choice in first), 7, 8, 9]
    _, second = generate(runner, KVCacheManager(16, 16, slots, prefix_caching=False), chat)

    pool.buffer.fill_(255)
    manager = KVCacheManager(16, 16, slots)
    assert generate(runner, manager, prompt) == (0, first)
    assert generate(runner, manager, prompt) == (32, first)
    assert generate(runner, manager, chat) == (next_turn_hit, second)
    assert manager.empty()
