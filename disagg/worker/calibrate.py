"""A worker's first estimate of its step costs, from a few steps on its empty pool. They warm it up too."""

from collections.abc import Callable

from disagg.costs import Costs
from disagg.protocol.messages import Card
from disagg.sampling_params import SamplingParams
from disagg.step import Draw, Step, Work

_FAR = 1024


def calibrate(card: Card, run: Callable[[Step], float]) -> Costs:
    """`run` gives a step's seconds. Real steps refine the result, so it need only be near."""
    room = min(card.num_pages * card.page_size, card.max_model_len)
    count = min(max(2, card.chunk // 8), room)
    far = min(_FAR, room - count)
    draw = Draw(SamplingParams(temperature=0, seed=0), 0, 1, [])

    def seconds(tokens: int, start: int) -> float:
        # Every position maps to page 0: the numbers are discarded, and the pool stays untouched.
        pages = [0] * -(-(start + tokens) // card.page_size)
        return run(Step([Work(-1, [0] * tokens, start, pages, 0 if card.num_slots else None, [draw])]))

    seconds(count, 0)
    seconds(1, 0)
    near_chunk, one, far_chunk = seconds(count, 0), seconds(1, 0), seconds(count, far)
    # A short chunk hides part of its arithmetic behind the weight read, so the difference would flatter it.
    token = max(near_chunk - one / 2, near_chunk / 10) / count
    pair = max(far_chunk - near_chunk, near_chunk / 50) / (count * max(far, 1))
    return Costs(step=one, token=token, sequence=token / 4, context=4 * pair, pair=pair)
