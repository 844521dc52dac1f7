"""Chooses tokens from logits, on the CPU.

The sampler works on one row at a time in numpy, which has no threads, so a result depends only on that row,
its request and its position. No draw sorts the vocabulary.
"""

import hashlib
import math
import struct
from itertools import count

import numpy as np
from numpy.typing import NDArray

from disagg.protocol.step import Choice
from disagg.protocol.wire import Value
from disagg.runner.sampling.rules import LOWEST_LOGPROB, Filters, Rules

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


class _Scores:
    """The logits from which logprobs are reported. `best` is the top token, and `scale` multiplies each."""

    def __init__(self, logits: Floats, best: int, scale: float) -> None:
        self._logits, self._best, self._scale = logits, best, scale
        self._log_total: float | None = None

    def report(self, token: int, top: int, *, as_logits: bool) -> Choice:
        """Returns `token` with its logprob or logit, its rank, and the `top` likeliest tokens."""
        logits, value = self._logits, self._logit if as_logits else self._logprob
        ids = _highest(logits, top) if top else np.empty(0, np.intp)
        likeliest = ids[np.argsort(-logits[ids], kind="stable")[:top]].tolist()
        rank = 1 if token == self._best else 1 + int(np.count_nonzero(logits > logits[token]))
        return Choice(token, value(token), [(other, value(other)) for other in likeliest], rank)

    def _logit(self, token: int) -> float:
        return max(float(self._logits[token]) * self._scale, LOWEST_LOGPROB)

    def _logprob(self, token: int) -> float:
        logit, peak = float(self._logits[token]), float(self._logits[self._best])
        if logit == -math.inf:
            return LOWEST_LOGPROB
        if self._log_total is None:
            weights = _weights(self._logits, peak, self._scale)
            self._log_total = math.log(weights.sum(axis=0).sum(dtype=np.float64))
        return max((logit - peak) * self._scale - self._log_total, LOWEST_LOGPROB)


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
        self._raw = _Scores(logits, self.best, 1.0)

    def choose(self, pick: Pick) -> Choice:
        token, top, rules = self._draw(pick) if pick.token is None else pick.token, pick.top, pick.rules
        if top is None:
            return Choice(token)
        processed = rules.reports_processed and pick.token is None
        scores = _processed(self.logits, pick, token) if processed else self._raw
        return scores.report(token, top, as_logits=rules.reports_logits)

    def _draw(self, pick: Pick) -> int:
        rules = pick.rules
        logits = _adjusted(self.logits, pick)
        best = self.best if logits is self.logits else int(logits.argmax())
        if pick.mask and (rules.inv_temperature or not pick.mask[best >> 3] >> (best & 7) & 1):
            logits = _masked(logits, pick.mask)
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


def _masked(logits: Floats, mask: bytes) -> Floats:
    """Returns a copy of the logits, with -inf for each token that the mask forbids."""
    masked: Floats = logits + _MASKED.take(np.frombuffer(mask, np.uint8), axis=0).reshape(-1)[: len(logits)]
    return masked


def _processed(logits: Floats, pick: Pick, drawn: int) -> _Scores:
    """Returns the logits from which the token `drawn` was drawn, with -inf for each that could not be."""
    rules, logits = pick.rules, _adjusted(logits, pick)
    if pick.mask:
        logits = _masked(logits, pick.mask)
    best = int(logits.argmax())
    if rules.filters and logits[best] > -math.inf:
        # The drawn token is always kept: at the edge of top-p, the draw's sums may round differently from
        # those of `_floor`.
        floor = min(_floor(logits, float(logits[best]), rules.inv_temperature, rules.filters), logits[drawn])
        logits = np.where(logits < floor, np.float32(-np.inf), logits)
    return _Scores(logits, best, rules.inv_temperature or 1.0)


def _floor(logits: Floats, peak: float, inv_temperature: float, filters: Filters) -> np.float32:
    """Returns the lowest logit that the filters keep. `peak` is the highest."""
    if filters.top_k < len(logits):
        logits = logits[_highest(logits, filters.top_k)]
    weights = _weights(logits, peak, inv_temperature).reshape(-1)[: len(logits)]
    kept = weights >= filters.min_p
    if filters.top_p < 1:
        limit = filters.top_p * np.sum(weights, where=kept, dtype=np.float64)
        # Only the weights from `bound` up are sorted. Those below it are dropped by min-p, or together have
        # less than half of the mass that top-p drops.
        bound = max(filters.min_p, (1 - filters.top_p) / (2 * len(logits)))
        ordered = np.sort(weights[weights >= bound])[::-1]
        last = min(int(ordered.cumsum(dtype=np.float64).searchsorted(limit)), len(ordered) - 1)
        kept = weights >= ordered[last]
    floor: np.float32 = logits[kept].min()
    return floor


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
