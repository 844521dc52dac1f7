"""Chooses tokens from logits on the device, without ever waiting for it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.triton.draw import HUGE, apply_masks, draw, penalize
from disagg.kernels.triton.nucleus import nucleus_floors
from disagg.protocol.step import Choice
from disagg.runner.cuda import Host
from disagg.runner.sampling.plan import Plan, make_plan, read_choices
from disagg.runner.sampling.rules import LOWEST_LOGPROB, Pick, Rules


class DeviceSampler:
    """Keeps each sequence's latest draw and penalty counts on the device, so a step can follow unread draws.

    In `tokens`, the vocabulary's ids stand for themselves, and entry `vocab_size + index` for the latest draw
    of the sequence with that index.
    """

    def __init__(self, device: Host, vocab_size: int, max_num_seqs: int) -> None:
        self._device, self._vocab_size = device, vocab_size
        self.tokens = torch.arange(vocab_size + max_num_seqs, dtype=torch.int32, device=device.device)
        # For each sequence and token: twice its count in the output, plus 1 if it was there at the set-up.
        self.counts = self.tokens.new_empty(max_num_seqs, vocab_size)

    def start(self, index: int, rules: Rules) -> None:
        if rules.penalties:
            upload = self._device.upload
            self.counts[index].zero_().put_(upload(rules.seen), upload(2 * rules.counts + 1).int())

    def uncount(self, rejected: list[tuple[int, int]]) -> None:
        """Take these (index, draft) out of the penalty counts again."""
        places = self._device.upload(
            np.array([index * self._vocab_size + token for index, token in rejected])
        )
        self.counts.put_(places, torch.full_like(places, -2, dtype=torch.int32), accumulate=True)

    def choose(self, logits: Tensor, picks: Sequence[Pick]) -> Callable[[], list[Choice]]:
        """The result reads the choices, after the next fence. This edits `logits`."""
        device, plan = self._device, make_plan(picks, self._vocab_size)
        stages = plan.bias, plan.penalties, plan.banned, plan.masked, plan.filters
        if plan.top is not None or any(len(stage) for stage in stages):
            logits.nan_to_num_(-HUGE).clamp_(-HUGE, HUGE)
        logprobs = None if plan.top is None else logits.log_softmax(1)
        self._adjust(logits, plan)
        floors = self._floors(logits, plan) if len(plan.filters) else None
        tokens, given = draw(logits, device.upload(plan.settings), floors), device.upload(plan.given)
        if plan.given[:, 0].max() >= 0:
            tokens = torch.where(given[:, :1] < 0, tokens, given[:, :1])
        # Of a sequence's several picks any may stay, but only a sequence with one pick runs ahead.
        self.tokens[self._vocab_size :].put_(given[:, 1], tokens.int())

        if logprobs is None:
            chosen = device.download(tokens)
            return lambda: read_choices(picks, chosen.tolist(), None)
        ids = torch.cat([tokens, logprobs.topk(min(plan.top or 0, logits.shape[1])).indices], 1)
        scores = logprobs.gather(1, ids)
        ids = torch.cat([ids, (logprobs > scores[:, :1]).sum(1, keepdim=True) + 1], 1)
        found = device.download(ids), device.download(scores.clamp_(min=LOWEST_LOGPROB))
        return lambda: read_choices(picks, found[0].tolist(), found[1].tolist())

    def _floors(self, logits: Tensor, plan: Plan) -> Tensor:
        """The lowest logit of each row that top-k, min-p and top-p leave in. Ties stay in together."""
        floors, top_k = torch.full_like(logits[:, 0], -math.inf), plan.filters[:, 2]
        if (limited := top_k < self._vocab_size).any():
            filters = self._device.upload(plan.filters[limited])
            _top_k_floors(floors, logits, filters, int(top_k[limited].max()))
        if not limited.all():
            nucleus_floors(floors, logits, self._device.upload(plan.filters[~limited]))
        return floors

    def _adjust(self, logits: Tensor, plan: Plan) -> None:
        upload = self._device.upload
        if len(plan.bias):
            logits.put_(upload(plan.biased), upload(plan.bias), accumulate=True)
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


def _top_k_floors(floors: Tensor, logits: Tensor, filters: Tensor, most: int) -> None:
    """torch selects the `most` highest logits, and sorts only those."""
    rows, top_k = filters[:, 0].long(), filters[:, 2:3].long()
    _, inv_temperature, _, top_p, min_p = filters.float()[:, :, None].unbind(1)
    values = logits.index_select(0, rows).topk(most).values
    weights = (values - values[:, :1]).mul_(inv_temperature).exp_()
    weights *= (values >= values.gather(1, top_k - 1)) & (weights >= min_p)
    mass = weights.cumsum(1)
    kept = (weights > 0) & (mass - weights < top_p * mass[:, -1:])
    floors.index_copy_(0, rows, torch.where(kept, values, values[:, :1]).amin(1))
