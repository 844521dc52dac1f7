"""The native kernels of vision towers, against the reference."""

from dataclasses import replace

import pytest
import torch

from disagg.kernels.weight import Weight
from tests.disagg.kernels.native_sets import CORES, REFERENCE, close, exact, rounding
from tests.disagg.kernels.patches import LAYERS, layer, rotary


@pytest.mark.parametrize("width", [5, 100])
def test_layer_norm_matches_the_reference_far_from_zero(kernels, width):
    arguments = exact(35, width) + 100, torch.randn(width), torch.randn(width), 1e-2
    close(kernels.vision.layer_norm(*arguments), REFERENCE.vision.layer_norm(*arguments), 3e-4)


@pytest.mark.parametrize("is_exact", [False, True])
def test_each_gelu_matches_the_reference(kernels, is_exact):
    found = 3 * torch.randn(131, 129)
    expected = torch.nn.functional.gelu(found, approximate="none" if is_exact else "tanh")
    kernels.vision.gelu(found, exact=is_exact)
    close(found, expected, 1e-5)  # the two differ by up to 5e-4


@pytest.mark.parametrize("name", LAYERS)
def test_rotation_matches_the_reference(kernels, name):
    spec = layer(name)
    found, table = exact(19, spec.input_width), rotary(19, spec)
    REFERENCE.vision.rotate(expected := found.clone(), spec, table)
    kernels.vision.rotate(found, spec, table)
    close(found, expected)


@pytest.mark.parametrize("count", [1, 97, 531])
@pytest.mark.parametrize("name", LAYERS)
def test_attention_matches_the_reference_on_any_threads_and_range(kernels, monkeypatch, name, count):
    monkeypatch.setattr(kernels.runtime, "empty", lambda *shape: torch.full(shape, torch.nan))
    spec = layer(name)
    qkv = exact(count, spec.input_width)
    found, later = kernels.vision.attention(qkv, spec)(slice(None)), slice(count // 3, None)
    close(found, REFERENCE.vision.attention(qkv, spec)(slice(None)), rounding(kernels))
    kernels.use_cores(CORES[:1])
    assert torch.equal(kernels.vision.attention(qkv, spec)(later), found[later])


def test_shapes_that_would_reach_outside_a_tensor_are_refused(kernels):
    spec = layer("qwen")
    qkv = exact(4, spec.input_width)
    with pytest.raises(ValueError, match="qkv must be"):
        kernels.vision.attention(qkv[:, 1:], spec)
    with pytest.raises(ValueError, match="cannot attend with 2 and 3 heads"):
        kernels.vision.attention(qkv, replace(spec, kv_heads=3))
    with pytest.raises(ValueError, match="rotary must be"):
        kernels.vision.rotate(qkv, spec, rotary(3, spec))
    with pytest.raises(ValueError, match="do not fill 72 elements"):
        kernels.vision.rotate(qkv, replace(spec, pair_distance=16), rotary(4, spec))


@pytest.mark.parametrize(("count", "outputs", "inputs"), [(1, 3, 5), (389, 37, 70), (7, 70, 4304)])
def test_a_towers_products_are_close_and_a_rows_bits_are_its_own(kernels, count, outputs, inputs):
    weight, bias, x = exact(outputs, inputs) * 2**-6, torch.randn(outputs), exact(count, inputs)
    products, matrix = kernels.vision.products, kernels.matrix(weight, bias)
    found, expected = products.linear(x, matrix), x @ weight.T + bias
    assert (found - expected).norm() < 1e-3 * (expected - bias).norm()
    products.linear_add(residual := torch.ones(count, outputs), x, matrix)
    assert torch.equal(residual, found + 1)
    kernels.use_cores(CORES[:1])
    assert torch.equal(products.logits(x[-1:], matrix), found[-1:])


def test_a_towers_products_hold_for_parallel_spiked_and_empty_vectors(kernels):
    vectors = torch.stack([torch.ones(3072), -torch.ones(3072), torch.eye(3072)[9], torch.zeros(3072)])
    x = torch.cat([vectors * 2**40, vectors * 2**-80])
    found = kernels.vision.products.linear(x, kernels.matrix(vectors))
    torch.testing.assert_close(found, x @ vectors.T, rtol=2e-3, atol=1e-15)


def test_a_row_that_is_not_finite_shows_and_spoils_no_other(kernels):
    matrix, x = kernels.matrix(exact(20, 70)), exact(9, 70)
    expected = kernels.vision.products.linear(x, matrix)
    x[0, 3], x[1, 69] = torch.nan, torch.inf
    found = kernels.vision.products.linear(x, matrix)
    assert not found[:2].isfinite().any()
    assert torch.equal(found[2:], expected[2:])


def test_a_towers_quantized_matrix_takes_the_sets_own_product(kernels):
    matrix, x = kernels.matrix(Weight(exact(20, 64)).quantized("int8")), exact(9, 64)
    assert torch.equal(kernels.vision.products.linear(x, matrix), kernels.linear(x, matrix))
