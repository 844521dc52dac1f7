"""Chooses tokens from logits, on the CPU.

The sampler works on one row at a time in numpy, which has no threads, so a result depends only on that row,
its request and its position. Nothing here sorts the vocabulary.
"""

import hashlib
import math
import struct
from itertools import count

import numpy as np
from numpy.typing import NDArray

from disagg.protocol.step import Choice
from disagg.protocol.wire import Value
from disagg.runner.sampling.rules import LOWEST_LOGPROB, Rules

_HUGE = 1e38  # logits are clipped to this size, so that the difference of two is still finite
_COLUMNS = 1024  # logits are reshaped to this many columns, since numpy reduces across rows fastest

# What to add to eight logits, for each byte of a mask.
_MASKED = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)

Floats = NDArray[np.float32]


class Pick(Value):
    """A request to the host's sampler for one row of logits: to draw a token, or to score `token`."""

    rules: Rules
    position: int  # the position of the token that is drawn or scored
    sample: int = 0
    token: int | None = None
    mask: bytes | None = None

    @property
    def top(self) -> int | None:
        """The number of top logprobs to report, or None to report no logprob at all."""
        return self.rules.logprobs if self.token is None else self.rules.prompt_logprobs


def uniforms(seed: int, sample: int, position: int, attempt: int = 0) -> tuple[float, float]:
    """Returns two uniform random numbers in [0, 1) that are a pure function of the arguments."""
    digest = hashlib.blake2b(struct.pack("<4q", seed, sample, position, attempt), digest_size=12).digest()
    return int.from_bytes(digest[:6]) / 2**48, int.from_bytes(digest[6:]) / 2**48


class Distribution:
    """One row of logits, from which tokens are drawn or scored.

    The caller's array is never changed. A NaN counts as the lowest logit.
    """

    def __init__(self, logits: Floats) -> None:
        self.best = int(logits.argmax())  # the first NaN, if there is one
        if not abs(logits[self.best]) <= _HUGE:
            logits = np.nan_to_num(logits, nan=-_HUGE).clip(-_HUGE, _HUGE)
            self.best = int(logits.argmax())
        self.logits = logits
        self._log_total: float | None = None

    def choose(self, pick: Pick) -> Choice:
        token, top = self._draw(pick) if pick.token is None else pick.token, pick.top
        if top is None:
            return Choice(token)
        ids = _highest(self.logits, top) if top else np.empty(0, np.intp)
        likeliest = ids[np.argsort(-self.logits[ids], kind="stable")[:top]].tolist()
        rank = 1 if token == self.best else 1 + int(np.count_nonzero(self.logits > self.logits[token]))
        return Choice(
            token, self._logprob(token), [(other, self._logprob(other)) for other in likeliest], rank
        )

    def _logprob(self, token: int) -> float:
        peak = float(self.logits[self.best])
        if self._log_total is None:
            self._log_total = math.log(_weights(self.logits, peak, 1.0).sum(axis=0).sum(dtype=np.float64))
        return max(float(self.logits[token]) - peak - self._log_total, LOWEST_LOGPROB)

    def _draw(self, pick: Pick) -> int:
        rules = pick.rules
        logits = _adjusted(self.logits, pick)
        best = self.best if logits is self.logits else int(logits.argmax())
        if pick.mask and (rules.inv_temperature or not pick.mask[best >> 3] >> (best & 7) & 1):
            logits = (
                logits + _MASKED.take(np.frombuffer(pick.mask, np.uint8), axis=0).reshape(-1)[: len(logits)]
            )
            best = int(logits.argmax())
        peak = float(logits[best])
        if not rules.inv_temperature or peak == -math.inf:
            return best
        top_k, top_p, min_p = rules.filters or (len(logits), 1, 0)
        ids = _highest(logits, top_k) if top_k < len(logits) else None
        weights = _weights(logits if ids is None else logits[ids], peak, rules.inv_temperature)
        if min_p:
            weights *= weights >= min_p
        index = _nucleus(weights, top_p, (rules.seed, pick.sample, pick.position))
        return index if ids is None else int(ids[index])


def _adjusted(logits: Floats, pick: Pick) -> Floats:
    """Returns the logits with the bias, the penalties and `min_tokens`' ban on stop tokens applied.

    If none of those applies, the result is `logits` itself, not a copy.
    """
    rules, bans = pick.rules, pick.position < pick.rules.ban_until
    if rules.dense_bias is None and not (len(rules.bias) or rules.penalties or bans):
        return logits
    logits = logits.copy() if rules.dense_bias is None else logits + rules.dense_bias
    logits[rules.biased] += rules.bias
    if rules.penalties:
        repetition, frequency, presence = rules.penalties
        if repetition != 1:
            seen = logits[rules.seen].astype(np.float64)
            with np.errstate(over="ignore"):
                penalized = np.where(seen > 0, seen / repetition, seen * repetition)
            logits[rules.seen] = penalized.clip(-_HUGE, _HUGE)
        output = rules.counts > 0
        logits[rules.seen[output]] -= rules.counts[output] * frequency + presence
    if bans:
        logits[rules.banned] = -np.inf
    return logits


def count_output(rules: Rules, token: int) -> None:
    """Adds a token of the output to a sequence's penalty counts."""
    place = rules.seen.searchsorted(token)
    if place == len(rules.seen) or rules.seen[place] != token:
        rules.seen, rules.counts = np.insert(rules.seen, place, token), np.insert(rules.counts, place, 0)
    rules.counts[place] += 1


def _highest(logits: Floats, k: int) -> NDArray[np.intp]:
    """Returns the ids of the k highest logits and of any that tie with them, in ascending order of id."""
    folded = len(logits) // _COLUMNS * _COLUMNS
    if folded and k <= _COLUMNS // 2:
        # At least k logits reach the k-th highest of the columns' maxima, and few more do.
        bound = np.partition(logits[:folded].reshape(-1, _COLUMNS).max(axis=0), -k)[-k]
        ids = np.flatnonzero(logits >= bound)
    else:
        ids = np.arange(len(logits))
    values, k = logits[ids], min(k, len(ids))
    kept: NDArray[np.intp] = ids[values >= np.partition(values, -k)[-k]]
    return kept


def _weights(logits: Floats, peak: float, inv_temperature: float) -> Floats:
    """Returns exp((logits - peak) / temperature), in rows of up to `_COLUMNS`, padded with zeros.

    `peak` is the highest logit, so the highest weight is 1.
    """
    size, columns = len(logits), min(len(logits), _COLUMNS)
    folded = np.empty((-(-size // columns), columns), np.float32)
    weights, padding = folded.reshape(-1)[:size], folded.reshape(-1)[size:]
    padding[:] = 0
    with np.errstate(over="ignore", under="ignore"):
        np.subtract(logits, peak, out=weights)
        if inv_temperature != 1:
            weights *= inv_temperature
        np.exp(weights, out=weights)
    return folded


def _nucleus(weights: Floats, top_p: float, counter: tuple[int, int, int]) -> int:
    """Draws a token by top-p rejection sampling, and returns its flat index in `weights`, which it changes.

    The nucleus has each token for which all likelier ones together have less than `top_p` of the mass. A
    drawn token outside the nucleus rules out every token no likelier than itself, and the draw is repeated
    among the rest. That is exact, and takes at most 1 / top_p attempts on average.
    """
    edges = weights.sum(axis=0).cumsum(dtype=np.float64)
    limit = top_p * edges[-1]
    for attempt in count():
        across, down = uniforms(*counter, attempt)
        column = int(edges.searchsorted(across * edges[-1], "right"))
        steps = weights[:, column].cumsum(dtype=np.float64)
        row = int(steps.searchsorted(down * steps[-1], "right"))
        weight = weights[row, column]
        if top_p == 1 or weight >= 1 or edges[-1] - weight < limit:
            break
        weights *= weights > weight
        edges = weights.sum(axis=0).cumsum(dtype=np.float64)
        if edges[-1] < limit:
            break
    return row * int(weights.shape[1]) + column
