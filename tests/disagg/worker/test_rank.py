"""What a rank does for a step beside running it."""

import contextlib
import os
import queue

from disagg import SamplingParams
from disagg.protocol.step import Growth, SeqInput, SeqSetup, Step
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.rank import Rank, Stepper


def test_the_pool_is_prepared_for_each_block_that_a_step_may_write_first(hybrid_model, monkeypatch):
    spec = WorkerSpec(id="", role="decode", model=str(hybrid_model), options=EngineOptions(max_model_len=128))
    results, prepared = queue.SimpleQueue(), []
    with contextlib.ExitStack() as closing:
        closing.callback(os.close, store := os.memfd_create("ranks"))
        rank = Rank(spec, 0, store)
        rank.open(8, 4)
        endpoint = closing.enter_context(rank.exchange.endpoint)
        monkeypatch.setattr(endpoint.memory, "prepare", lambda ranges: prepared.append(ranges.tolist()))
        stepper = Stepper(rank, lambda outputs, *_: results.put(outputs), results.put)
        closing.callback(stepper.close)
        prompt = SeqInput(0, 0, [5] * 16, [6], 2, setup=SeqSetup(SamplingParams(), 16))
        later = Step([], copies=[[(6, 1)], [(2, 3)]], growth=[Growth(0, 32, [4], 3)])
        for step in Step([prompt]), later:
            stepper.submit(step, [*os.sched_getaffinity(0)][:1])
            assert isinstance(results.get(), list)

    (page, slot), first_slot = rank.exchange.pool.block_bytes, rank.exchange.pool.offsets[1]
    assert prepared[0] == [[6 * page, page], [first_slot + 2 * slot, slot]]
    assert {offset for offset, _ in prepared[1]} == {page, 4 * page, first_slot + 3 * slot}
