"""The layout of what the sampling kernels read and write, for the host's code too. It imports no Triton."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from disagg.protocol.sampling_params import MAX_LOGPROBS, USUAL_LOGPROBS


class Picks(NamedTuple):
    """What to do with each row of logits. Every field is a contiguous int32 [rows] on the device.

    Of a row of padding, only `residents` is read.
    """

    residents: Tensor  # the sequence's `Resident.index`, or -1 for padding
    positions: Tensor  # the position of the token that is drawn or scored
    samples: Tensor
    given: Tensor  # the token to score, or -1 to draw one
    masks: Tensor  # the row of the masks that applies, or -1 for none
    tokens: Tensor  # the input token of the row; read only where `counted` is above 0
    # How many of `tokens`, up to and including this row's, penalties add to the sequence's counts: r + 1
    # for a stream's row r, and 0 for an input's row. So a stream's rows are consecutive, and in one call.
    counted: Tensor


class Setting(IntEnum):
    """The columns of the int64 table that has a row for each sequence. A float is an fp64's bits."""

    SEED = 0
    LOGPROBS = 1  # the number of top logprobs of a draw, or -1 for no logprob at all
    PROMPT_LOGPROBS = 2  # the number of top logprobs of a scored token
    TOP_K = 3  # 0 if the sequence has no filter; the vocabulary's size if it has only top-p or min-p
    BAN_UNTIL = 4  # the bans apply at positions before this one
    REPORTS_PROCESSED = 5  # 1 if a draw's logprobs are of the logits that it was drawn from
    REPORTS_LOGITS = 6  # 1 if logits are reported in place of logprobs
    # Addresses, or 0 for none.
    BIAS = 7  # of a sparse vector
    BANS = 8  # of a sparse vector that is -inf at each banned token
    COUNTS = 9  # of penalty counts
    # Floats.
    INV_TEMPERATURE = 10  # 0 for greedy
    TOP_P = 11
    MIN_P = 12
    REPETITION = 13
    FREQUENCY = 14
    PRESENCE = 15


class Result(IntEnum):
    """The columns of the int32 results, which have a row for each pick. A logprob is an fp32's bits."""

    TOKEN = 0
    NUM_TOP = 1  # the number of top logprobs, or -1 if the pick reports no logprob and the rest is unwritten
    RANK = 2
    LOGPROB = 3
    TOP = 4  # from here on, each of the likeliest tokens is followed by its logprob


def result_width(wide: bool) -> int:
    """Returns the columns of the results. They must be `wide` for more than `USUAL_LOGPROBS` top logprobs."""
    return Result.TOP + 2 * (MAX_LOGPROBS if wide else USUAL_LOGPROBS)


# A sparse vector over the vocabulary is made of 32-bit words. It starts with a word for each run of RUN
# tokens: the index of the word at which the run's fp32 values begin. Runs that are all zeros share theirs.
RUN = 64

# Penalty counts start with a byte for each token, padded to whole 32-bit words. The byte is 0 for a token
# that has not occurred, and otherwise 1 plus its count in the output. When a byte would overflow, CARRY is
# taken from it, and the token is added to a list of int32 that follows the bytes and starts with its length.
CARRY = 254
