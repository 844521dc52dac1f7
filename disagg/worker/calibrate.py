"""A worker's first estimate of its step costs, from a few steps on its empty pool that also warm it up."""

from collections.abc import Callable

from disagg.protocol.costs import Costs
from disagg.protocol.peers import WorkerInfo
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import SampleRequest, SeqInput, SeqSetup, Step

_FAR_POSITION = 1024  # where the chunk starts that measures the cost of attention
_SLOW_STEP_SECONDS = 0.05  # if one token takes longer, the calibration is cut short


def calibrate(info: WorkerInfo, run: Callable[[Step], float]) -> Costs:
    """Returns the costs that a few timed steps suggest. `run` runs a step and returns its seconds.

    Real steps refine the costs later, so they need only be roughly right.
    """
    count = min(max(2, info.chunk // 8), info.capacity)
    far = min(_FAR_POSITION, info.capacity - count)
    params, slot = SamplingParams(temperature=0), 0 if info.num_slots else None

    def seconds(tokens: int, start: int) -> float:
        # A single token counts as part of the answer, so it is timed as a decode step.
        setup = SeqSetup(params, start + tokens if tokens > 1 else start)
        # Every position maps to page 0: the numbers are discarded, and the pool stays untouched.
        pages = [0] * -(-(start + tokens) // info.page_size)
        item = SeqInput(-1, start, [0] * tokens, pages, slot, [SampleRequest(tokens - 1)], setup)
        item.windows = [pages] * len(info.windows)
        return run(Step([item]))

    seconds(1, 0)
    # Slow steps need no warming up, and long chunks would delay the start.
    if (one := seconds(1, 0)) > _SLOW_STEP_SECONDS:
        count = min(count, 8)
    else:
        seconds(count, 0)
    near_chunk, far_chunk = seconds(count, 0), seconds(count, far)
    run(Step([], released=[-1]))
    # Part of a short chunk's arithmetic overlaps the reading of the weights. Subtracting all of `one` would
    # therefore make a token seem too cheap.
    token = max(near_chunk - one / 2, near_chunk / 10) / count
    pair = max(far_chunk - near_chunk, near_chunk / 50) / (count * max(far, 1))
    return Costs(step=one, token=token, sequence=token / 4, context=4 * pair, pair=pair)
