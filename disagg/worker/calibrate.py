"""A worker's first estimate of its step costs, from a few steps on its empty pool. They warm it up too."""

from collections.abc import Callable

from disagg.protocol.costs import Costs
from disagg.protocol.messages import WorkerInfo
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import SampleRequest, SeqInput, SeqSetup, Step

_FAR = 1024
_SLOW = 0.05  # seconds


def calibrate(info: WorkerInfo, run: Callable[[Step], float]) -> Costs:
    """`run` gives a step's seconds. Real steps refine the result, so it need only be near."""
    count = min(max(2, info.chunk // 8), info.capacity)
    far = min(_FAR, info.capacity - count)
    params, slot = SamplingParams(temperature=0), 0 if info.num_slots else None

    def seconds(tokens: int, start: int) -> float:
        setup = SeqSetup(params, start + tokens if tokens > 1 else start)  # a single token is an answer's
        # Every position maps to page 0: the numbers are discarded, and the pool stays untouched.
        pages = [0] * -(-(start + tokens) // info.page_size)
        return run(Step([SeqInput(-1, start, [0] * tokens, pages, slot, [SampleRequest(tokens - 1)], setup)]))

    seconds(1, 0)
    if (one := seconds(1, 0)) > _SLOW:  # such steps need no warming up, and would delay the start
        count = min(count, 8)
    else:
        seconds(count, 0)
    near_chunk, far_chunk = seconds(count, 0), seconds(count, far)
    run(Step([], released=[-1]))
    # A short chunk hides part of its arithmetic behind the weight read, so the difference would flatter it.
    token = max(near_chunk - one / 2, near_chunk / 10) / count
    pair = max(far_chunk - near_chunk, near_chunk / 50) / (count * max(far, 1))
    return Costs(step=one, token=token, sequence=token / 4, context=4 * pair, pair=pair)
