import threading
from itertools import pairwise

import pytest
import torch

from linear_attn import chunked, native, reference
from linear_attn.runtime import NativeUnavailable, Runtime, instruction_sets
from tests.linear_attn import cases

LAYERS = ["causal_conv", "gated_conv", "gated_delta", "mamba2"]
VARIANTS = [
    *((layer, {}) for layer in LAYERS),
    ("causal_conv", {"channels": 800, "width": 2, "dtype": torch.float32, "bias": False}),
    ("causal_conv", {"channels": 3, "width": 1}),
    ("gated_delta", {"key_heads": 1, "heads": 1, "key_dim": 3, "value_dim": 1}),
    ("gated_delta", {"key_heads": 2, "heads": 2, "key_dim": 128, "value_dim": 128}),
    ("gated_conv", {"channels": 800, "width": 3, "dtype": torch.float32, "bias": False}),
    ("gated_delta", {"key_dim": 19, "by_channel": True}),
    ("gated_delta", {"key_heads": 2, "heads": 2, "key_dim": 128, "value_dim": 128, "by_channel": True}),
    ("mamba2", {"groups": 1, "heads": 3, "state_dim": 32, "head_dim": 64}),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def form(request, monkeypatch):
    """The chunked module, or the native one on an instruction set."""
    if request.param == "chunked":
        return chunked
    monkeypatch.setenv("DISAGG_ISA", request.param)
    monkeypatch.setattr(native, "_per_thread", threading.local())
    return native


@pytest.mark.parametrize("form", ["chunked", *instruction_sets()], indirect=True)
@pytest.mark.parametrize(("layer", "sizes"), VARIANTS)
def test_matches_the_reference_and_touches_only_its_slots(form, layer, sizes):
    per_token, fixed, state = getattr(cases, layer)(1 + 131 + 1 + 2, **sizes)
    batch = cases.sequences([1, 131, 0, 1, 2], slots=[1, 3, 0, 2, 5], fresh=[1, 0, 1, 0, 1])
    state[[1, 5]] = torch.nan
    apart = torch.stack([state, state], dim=1)  # slots with gaps between them, as in a pool

    expected = getattr(reference, layer)(**per_token, **fixed, **batch, state=state)
    found = getattr(form, layer)(**per_token, **fixed, **batch, state=apart[:, 0])

    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(apart[:, 0], state, atol=1e-4, rtol=1e-4)
    assert torch.equal(apart[[0, 4], 0], apart[[0, 4], 1])


@pytest.mark.parametrize("form", ["chunked", *instruction_sets()], indirect=True)
@pytest.mark.parametrize(("layer", "sizes"), VARIANTS)
def test_a_trial_gives_the_same_results_and_leaves_its_slot(form, layer, sizes):
    per_token, fixed, before = getattr(cases, layer)(5 + 1 + 3, **sizes)
    arguments = per_token | fixed | cases.sequences([5, 1, 3], slots=[1, 3, 0], fresh=[0, 0, 0])
    for function in (getattr(form, layer), getattr(reference, layer)):
        written, tried = before.clone(), before.clone()
        expected = function(**arguments, state=written)
        assert torch.equal(function(**arguments, state=tried, trial=cases.ints([1, 1, 0])), expected)
        assert torch.equal(tried, torch.cat([written[:1], before[1:]]))


@pytest.mark.parametrize("form", instruction_sets(), indirect=True)
@pytest.mark.parametrize(("layer", "sizes"), VARIANTS)
def test_chunking_changes_no_bit(form, layer, sizes):
    per_token, fixed, whole = getattr(cases, layer)(40, **sizes)
    pieces = whole.clone()

    def run(start, end, state):
        inputs = {name: x[start:end] for name, x in per_token.items()}
        batch = cases.sequences([end - start], slots=[2], fresh=[start == 0])
        return getattr(form, layer)(**inputs, **fixed, **batch, state=state)

    found = torch.cat([run(start, end, pieces) for start, end in pairwise([0, 1, 3, 4, 20, 39, 40])])
    assert torch.equal(found, run(0, 40, whole))
    assert torch.equal(pieces, whole)


@pytest.mark.parametrize("form", ["chunked", *instruction_sets()], indirect=True)
def test_strong_decays_of_single_channels_cost_no_accuracy(form):
    per_token, fixed, state = cases.strong_decays(70)
    arguments, own = per_token | fixed | cases.sequences([70], slots=[1], fresh=[0]), state.clone()
    expected = reference.gated_delta(**arguments, state=state)
    torch.testing.assert_close(form.gated_delta(**arguments, state=own), expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(own, state, atol=1e-5, rtol=1e-5)


def test_the_delta_rule_replaces_what_a_key_held():
    keys = torch.eye(4)[[0, 1, 0, 2], None]
    out = reference.gated_delta(
        q=torch.eye(4)[[0, 0, 0, 1], None],
        k=keys,
        v=torch.tensor([3.0, 5, 7, 9]).view(4, 1, 1),
        a=torch.zeros(4, 1),
        b=torch.full((4, 1), 30.0),
        rate=torch.zeros(1),
        dt_bias=torch.zeros(1),
        state=torch.zeros(1, 1, 4, 1),
        **cases.sequences([4], slots=[0], fresh=[1]),
    )
    assert (out.flatten() * 4**0.5).tolist() == pytest.approx([3, 3, 7, 5], rel=1e-4)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"slots": cases.ints([0, cases.SLOTS])}, "slots"),
        (lambda state: {"slots": cases.ints([0, -1])}, "slots"),
        (lambda state: {"slots": cases.ints([2, 2])}, "distinct"),
        (lambda state: {"slots": torch.tensor([0, 1])}, "int32"),
        (lambda state: {"starts": cases.ints([0, 3, 6])}, "starts"),
        (lambda state: {"starts": cases.ints([0, 6, 5])}, "starts"),
        (lambda state: {"fresh": cases.ints([0])}, "fresh"),
        (lambda state: {"state": state[..., :-1].contiguous()}, "state"),
        (lambda state: {"state": state.mT.contiguous().mT}, "contiguous"),
        (lambda state: {"state": state.double()}, "state"),
    ],
)
def test_native_refuses_what_would_go_out_of_bounds(layer, change, message):
    per_token, fixed, state = getattr(cases, layer)(5)
    good = {**per_token, **fixed, **cases.sequences([3, 2], slots=[0, 1], fresh=[0, 0]), "state": state}
    with pytest.raises(ValueError, match=message):
        getattr(native, layer)(**good | change(state))


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
@pytest.mark.parametrize(("name", "size"), [("mamba2", r"\d+"), ("not_built_yet", "unknown")])
def test_a_struct_of_another_size_is_refused(name, size):
    runtime = Runtime()
    with pytest.raises(NativeUnavailable, match=f"struct {name} is {size}, .* 16 bytes. Rebuild"):
        runtime.bind(runtime.library(), name, "2q")
