from itertools import pairwise

import pytest
import torch

import linear_attn.triton as fast
from linear_attn import reference
from tests.gpu.comparing import MARKS, close, moved
from tests.linear_attn import cases

pytestmark = MARKS

CONVOLUTIONS = ["causal_conv", "gated_conv"]
LAYERS = [*CONVOLUTIONS, "gated_delta", "mamba2"]
AWKWARD = [
    ("causal_conv", {}),
    ("causal_conv", {"channels": 300, "width": 2, "dtype": torch.float32, "bias": False}),
    ("causal_conv", {"channels": 3, "width": 7}),
    ("gated_delta", {"value_dim": 35}),
    ("gated_delta", {"key_heads": 1, "heads": 1, "key_dim": 3, "value_dim": 1}),
    ("mamba2", {"heads": 4, "head_dim": 35}),
    ("gated_conv", {"width": 3}),
    ("gated_delta", {"key_heads": 1, "heads": 2, "key_dim": 35, "value_dim": 19, "by_channel": True}),
]
EACH_KIND = [AWKWARD[0], AWKWARD[3], *AWKWARD[5:]]
REAL = [
    ("gated_delta", {"key_heads": 1, "heads": 1, "key_dim": 128, "value_dim": 128, "by_channel": True}),
    ("gated_delta", {"key_heads": 1, "heads": 1, "key_dim": 128, "value_dim": 128}),
    ("mamba2", {"groups": 1, "heads": 1, "state_dim": 128, "head_dim": 64}),
]


def compare(layer, arguments, batch, device, dtype, **options):
    per_token, fixed, state = arguments
    inputs = {name: x.to(dtype) for name, x in per_token.items()} | fixed | batch
    state[batch["slots"][(batch["fresh"] == 1) & (batch["starts"].diff() > 0)]] = torch.nan
    apart = torch.stack([state, state], dim=1).to(device)  # slots with gaps between them, as in a pool

    expected = getattr(reference, layer)(**inputs, state=state)
    found = getattr(fast, layer)(**moved(inputs, device), state=apart[:, 0], **options)

    live = batch["starts"][-1]
    close(found[:live], expected[:live], dtype)
    close(apart[:, 0], state, dtype if layer not in CONVOLUTIONS else state.dtype)
    assert torch.equal(apart[[0, 4], 0], apart[[0, 4], 1])


@pytest.mark.parametrize(("layer", "sizes"), AWKWARD)
def test_a_mixed_batch_with_padding(device, dtype, layer, sizes):
    if layer in CONVOLUTIONS:
        sizes = sizes | {"dtype": dtype}
    batch = cases.sequences([1, 131, 0, 1, 2, 0], slots=[1, 3, 0, 2, 5, 0], fresh=[1, 0, 1, 0, 1, 0])
    compare(layer, getattr(cases, layer)(140, **sizes), batch, device, dtype)


@pytest.mark.parametrize(("layer", "sizes"), EACH_KIND)
def test_a_decode_batch_with_padding(device, dtype, layer, sizes):
    if layer in CONVOLUTIONS:
        sizes = sizes | {"dtype": dtype}
    batch = cases.sequences([1, 1, 0, 0], slots=[5, 2, 0, 0], fresh=[0, 1, 0, 1])
    compare(layer, getattr(cases, layer)(4, **sizes), batch, device, dtype, longest=1)


@pytest.mark.parametrize(("layer", "sizes"), REAL)
def test_real_heads_in_half_precision(device, layer, sizes):
    batch = cases.sequences([129, 1], slots=[3, 1], fresh=[0, 0])
    compare(layer, getattr(cases, layer)(130, **sizes), batch, device, torch.bfloat16)


@pytest.mark.parametrize(("layer", "sizes"), EACH_KIND)
@pytest.mark.parametrize(
    ("answer", "edges"), [(1, [0, 1, 4, 5, 9]), (0, [0, 64, 128, 129])], ids=["step", "chunked"]
)
def test_a_form_gives_the_same_bits_however_its_rows_are_divided(device, dtype, layer, sizes, answer, edges):
    per_token, fixed, state = getattr(cases, layer)(edges[-1], **sizes)

    def run(cuts):
        own, results = state.to(device, copy=True), []
        for first, end in pairwise(cuts):
            given = {name: x[first:end].to(dtype) for name, x in per_token.items()} | fixed
            given |= cases.sequences([end - first], slots=[1], fresh=[0])
            if layer not in CONVOLUTIONS:
                given["stepwise"] = cases.ints([answer])
            results.append(getattr(fast, layer)(**moved(given, device), state=own, longest=end - first))
        return torch.cat(results), own

    (whole, whole_state), (divided, divided_state) = run([0, edges[-1]]), run(edges)
    assert torch.equal(divided, whole)
    assert torch.equal(divided_state, whole_state)
    inputs = (
        {name: x.to(dtype) for name, x in per_token.items()} | fixed | cases.sequences(edges[-1:], [1], [0])
    )
    close(whole, getattr(reference, layer)(**inputs, state=state), dtype)


def test_strong_decays_of_single_channels_cost_no_accuracy(device, dtype):
    compare("gated_delta", cases.strong_decays(140), cases.sequences([70, 70], [1, 2], [0, 1]), device, dtype)


@pytest.mark.parametrize("by_channel", [False, True])
def test_a_key_that_repeats_is_solved_stably(device, dtype, by_channel):
    per_token, fixed, state = cases.gated_delta(128, 1, 1, key_dim=16, value_dim=16, by_channel=by_channel)
    per_token |= {"k": per_token["k"][:1].repeat(128, 1, 1), "b": per_token["b"] + 9}
    compare("gated_delta", (per_token, fixed, state), cases.sequences([128], [1], [1]), device, dtype)


def test_more_sequences_than_are_searched_or_scanned_at_once(device, dtype):
    lengths = [2, *[0] * 7, 3, *[0] * 250, 70]
    slots = [1, *[0] * 7, 2, *[0] * 250, 3]
    arguments = cases.mamba2(75, groups=1, heads=1, head_dim=8)
    compare("mamba2", arguments, cases.sequences(lengths, slots, [0] * len(slots)), device, dtype)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"slots": torch.tensor([0, 1])}, "slots"),
        (lambda state: {"fresh": cases.ints([0])}, "fresh"),
        (lambda state: {"state": state[..., :-1].contiguous()}, "state"),
        (lambda state: {"state": state.mT.contiguous().mT}, "contiguous"),
    ],
)
def test_wrong_shapes_are_refused(layer, change, message):
    per_token, fixed, state = getattr(cases, layer)(5)
    good = {**per_token, **fixed, **cases.sequences([3, 2], slots=[0, 1], fresh=[0, 0]), "state": state}
    with pytest.raises(ValueError, match=message):
        getattr(fast, layer)(**good | change(state))
