"""The host's half of sampling on a device: packs picks into a few arrays, and unpacks the choices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from disagg.protocol.step import Choice
from disagg.runner.sampling.rules import Pick, uniforms


class Plan(NamedTuple):
    """The arrays that the device needs to sample some rows of logits, grouped by stage of sampling.

    A stage that no row needs has empty arrays, and does not run.
    """

    settings: NDArray[np.float64]  # [rows, 2]: 1 / temperature or 0, and the integer that seeds the noise
    given: NDArray[np.int64]  # [rows, 2]: the token to score or -1, and the sequence's index
    biased: NDArray[np.int64]  # the indices in the flattened logits to which `bias` is added
    bias: NDArray[np.float32]
    dense: list[tuple[NDArray[np.float32], list[int]]]  # each bias over the vocabulary, and its rows
    uncounted: NDArray[np.int64]  # (sequence's index, token) to add to the penalty counts
    penalties: NDArray[np.float64]  # (row, sequence's index, *Penalties)
    banned: NDArray[np.int64]  # the indices in the flattened logits that are set to -inf
    masked: NDArray[np.int64]  # the rows that have a mask
    masks: NDArray[np.uint8]  # the masks of those rows, concatenated
    filters: NDArray[np.float64]  # (row, 1 / temperature, *Filters)
    top: int | None  # the max number of top logprobs that any row reports; None if no row reports logprobs


def make_plan(picks: Sequence[Pick], vocab_size: int) -> Plan:
    settings: list[float] = []
    given: list[int] = []
    uncounted: list[int] = []
    penalties: list[float] = []
    filters: list[float] = []
    biased, bias, banned = [], [], []
    dense: dict[int, tuple[NDArray[np.float32], list[int]]] = {}
    for row, pick in enumerate(picks):
        rules = pick.rules
        if pick.token is not None:
            settings += 0, 0
            given += pick.token, pick.index
            continue
        given += -1, pick.index
        key = rules.inv_temperature and uniforms(rules.seed, pick.sample, pick.position)[0] * 2**48
        settings += rules.inv_temperature, key
        if len(rules.bias):
            biased.append(row * vocab_size + rules.biased)
            bias.append(rules.bias)
        if rules.dense_bias is not None:
            dense.setdefault(id(rules.dense_bias), (rules.dense_bias, []))[1].append(row)
        if rules.penalties:
            penalties += row, pick.index, *rules.penalties
            for token in pick.uncounted or ():
                uncounted += pick.index, token
        if pick.position < rules.ban_until:
            banned.append(row * vocab_size + rules.banned)
        if rules.filters:
            filters += row, rules.inv_temperature, *rules.filters
    masks = {row: pick.mask for row, pick in enumerate(picks) if pick.mask}
    return Plan(
        np.array(settings, np.float64).reshape(-1, 2),
        np.array(given, np.int64).reshape(-1, 2),
        _joined(biased),
        _joined(bias),
        list(dense.values()),
        np.array(uncounted, np.int64).reshape(-1, 2),
        np.array(penalties, np.float64).reshape(-1, 5),
        _joined(banned),
        np.array([*masks], np.int64),
        np.frombuffer(bytearray().join(masks.values()), np.uint8),
        np.array(filters, np.float64).reshape(-1, 5),
        max((top for pick in picks if (top := pick.top) is not None), default=None),
    )


def read_choices(
    picks: Sequence[Pick], ids: list[list[int]], logprobs: list[list[float]] | None
) -> list[Choice]:
    """Returns each pick's choice, from the device's results.

    Each row of `ids` has the chosen token and, with `logprobs`, the likeliest tokens and the chosen one's
    rank.
    """
    if logprobs is None:
        return [Choice(row[0]) for row in ids]
    return [
        Choice(row[0])
        if pick.top is None
        else Choice(row[0], scores[0], list(zip(row[:-1], scores, strict=True))[1 : 1 + pick.top], row[-1])
        for pick, row, scores in zip(picks, ids, logprobs, strict=True)
    ]


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(arrays) if arrays else np.empty(0)
