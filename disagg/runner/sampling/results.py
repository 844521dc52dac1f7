"""Turns the results that the device sampler wrote, once they are on the host, into choices."""

import numpy as np
from numpy.typing import NDArray

from disagg.kernels.sampling import Result
from disagg.protocol.step import Choice
from disagg.runner.sampling.rules import LOWEST_LOGPROB


def read_choices(results: NDArray[np.int32]) -> list[Choice]:
    """Returns a choice for each row of `results`, laid out as `Result` says. Padding gives `Choice(0)`."""
    choices = list(map(Choice, results[:, Result.TOKEN].tolist()))
    rows = (results[:, Result.NUM_TOP] >= 0).nonzero()[0]
    if not len(rows):
        return choices
    reported = results[rows, : Result.TOP + 2 * results[:, Result.NUM_TOP].max()]
    logprobs = np.fmax(reported.view(np.float32), LOWEST_LOGPROB)
    for row, words, floats in zip(rows.tolist(), reported.tolist(), logprobs.tolist(), strict=True):
        end = Result.TOP + 2 * words[Result.NUM_TOP]
        top = list(zip(words[Result.TOP : end : 2], floats[Result.TOP + 1 : end : 2], strict=True))
        choices[row] = Choice(words[Result.TOKEN], floats[Result.LOGPROB], top, words[Result.RANK])
    return choices
