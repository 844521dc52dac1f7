"""Chooses tokens from logits on the device, without ever waiting for the device.

A row's results have the same bits whatever other rows are sampled with it. Every sum of floats is in a Triton
kernel, in an order that depends only on the row. torch does only exact or elementwise operations.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.triton.draw import apply_masks, clip, draw, penalize
from disagg.kernels.triton.logprobs import logprobs
from disagg.kernels.triton.nucleus import nucleus_floors, top_k_floors
from disagg.protocol.step import Choice
from disagg.runner.cuda import DeviceQueue
from disagg.runner.sampling.plan import Plan, make_plan, read_choices
from disagg.runner.sampling.rules import LOWEST_LOGPROB, Pick, Rules


class DeviceSampler:
    """A sampler that keeps each sequence's latest draw and penalty counts on the device.

    A step can therefore be launched before the host has read the previous draws. `tokens` maps an input id to
    a token: the vocabulary's ids map to themselves, and `vocab_size + index` to the latest draw of the
    sequence with that index.
    """

    def __init__(self, device: DeviceQueue, vocab_size: int, max_num_seqs: int) -> None:
        self._device, self._vocab_size = device, vocab_size
        self.tokens = torch.arange(vocab_size + max_num_seqs, dtype=torch.int32, device=device.device)
        # For each sequence and token: twice the token's count in the output, plus 1 if the prompt or the
        # output had the token when the sequence was set up.
        self.counts = self.tokens.new_empty(max_num_seqs, vocab_size)

    def start(self, index: int, rules: Rules) -> None:
        """Initializes the penalty counts of a sequence that has just been set up."""
        if rules.penalties:
            upload = self._device.upload
            self.counts[index].zero_().put_(upload(rules.seen), upload(2 * rules.counts + 1).int())

    def uncount(self, rejected: list[tuple[int, int]]) -> None:
        """Subtracts rejected drafts, each a (sequence's index, token), from the penalty counts."""
        places = self._device.upload(
            np.array([index * self._vocab_size + token for index, token in rejected])
        )
        self.counts.put_(places, torch.full_like(places, -2, dtype=torch.int32), accumulate=True)

    def choose(self, logits: Tensor, picks: Sequence[Pick]) -> Callable[[], list[Choice]]:
        """Queues a choice for each row. Returns a function that reads the choices, after the next fence."""
        device, plan = self._device, make_plan(picks, self._vocab_size)
        stages = plan.bias, plan.dense, plan.penalties, plan.banned, plan.masked, plan.filters
        staged = any(len(stage) for stage in stages)
        adjusted = self._adjusted(logits, plan) if staged else logits
        floors = self._floors(adjusted, plan) if len(plan.filters) else None
        tokens = draw(adjusted, device.upload(plan.settings), floors, clipped=staged)
        given = device.upload(plan.given)
        if plan.given[:, 0].max() >= 0:
            tokens = torch.where(given[:, :1] < 0, tokens, given[:, :1])
        # If a sequence has several picks, `put_` keeps an arbitrary one. That is safe: the next step reads
        # this entry only for a sequence that had one.
        self.tokens[self._vocab_size :].put_(given[:, 1], tokens.int())

        if plan.top is None:
            chosen = device.download(tokens)
            return lambda: read_choices(picks, chosen.tolist(), None)
        ids, scores = logprobs(logits, tokens, plan.top)
        found = device.download(ids), device.download(scores.clamp_(min=LOWEST_LOGPROB))
        return lambda: read_choices(picks, found[0].tolist(), found[1].tolist())

    def _floors(self, logits: Tensor, plan: Plan) -> Tensor:
        """Returns each row's lowest logit that top-k, min-p and top-p keep. Tied logits are kept together."""
        floors, top_k = torch.full_like(logits[:, 0], -math.inf), plan.filters[:, 2]
        if (limited := top_k < self._vocab_size).any():
            filters = self._device.upload(plan.filters[limited])
            top_k_floors(floors, logits, filters, int(top_k[limited].max()))
        if not limited.all():
            nucleus_floors(floors, logits, self._device.upload(plan.filters[~limited]))
        return floors

    def _adjusted(self, logits: Tensor, plan: Plan) -> Tensor:
        """Returns a clipped copy of the logits, with the bias, penalties, bans and masks applied."""
        logits, upload = clip(logits), self._device.upload
        if len(plan.bias):
            logits.put_(upload(plan.biased), upload(plan.bias), accumulate=True)
        for bias, rows in plan.dense:
            logits.index_add_(0, upload(np.array(rows)), upload(bias).expand(len(rows), -1))
        if len(plan.uncounted):
            indices, tokens = upload(plan.uncounted).unbind(1)
            tokens = self.tokens.index_select(0, tokens)
            self.counts.put_(indices * self._vocab_size + tokens, torch.full_like(tokens, 2), accumulate=True)
        if len(plan.penalties):
            penalize(logits, self.counts, upload(plan.penalties))
        if len(plan.banned):
            logits.put_(upload(plan.banned), logits.new_full((len(plan.banned),), -math.inf))
        if len(plan.masked):
            apply_masks(logits, upload(plan.masked), upload(plan.masks))
        return logits
