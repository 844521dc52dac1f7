"""The Triton kernels of vision towers against the reference, and whole towers against transformers."""

import pytest
import torch

from disagg.checkpoint.config import Config
from disagg.kernels.torch_set import TorchKernels
from disagg.models.loader import Loader
from disagg.models.parallel.collectives import Collectives
from disagg.models.towers import load_tower
from disagg.models.weights import StoredWeights
from tests.disagg.kernels.patches import LAYERS, layer, rotary
from tests.gpu.comparing import MARKS, close, moved, rows
from tests.tiny.vision import make_vision_checkpoint, random_pixels, reference_embeddings

pytestmark = MARKS
REFERENCE = TorchKernels(torch.float32).vision


@pytest.mark.parametrize("fp32", [False, True])
def test_layer_norm_matches_the_reference(kernels, device, dtype, fp32):
    arguments = rows(5, 100, torch.float32) + 10, torch.randn(100), torch.randn(100), 1e-2
    found = kernels.vision.layer_norm(*(moved(each, device) for each in arguments), fp32=fp32)
    assert found.dtype == (torch.float32 if fp32 else dtype)
    close(found, REFERENCE.layer_norm(*arguments), found.dtype)


@pytest.mark.parametrize("exact", [False, True])
def test_each_gelu_matches_the_reference(kernels, device, exact):
    expected = 3 * torch.randn(3, 1100)
    kernels.vision.gelu(found := moved(expected, device), exact=exact)
    REFERENCE.gelu(expected, exact=exact)
    torch.testing.assert_close(found.cpu(), expected, rtol=2e-5, atol=2e-5)  # the two differ by up to 5e-4


@pytest.mark.parametrize("name", LAYERS)
def test_rotation_matches_the_reference(kernels, device, dtype, name):
    spec = layer(name)
    expected, table = rows(7, spec.input_width, dtype), rotary(7, spec)
    kernels.vision.rotate(found := moved(expected, device), moved(spec, device), moved(table, device))
    REFERENCE.rotate(expected, spec, table)
    close(found, expected, dtype)


@pytest.mark.parametrize("count", [1, 150])
@pytest.mark.parametrize("name", LAYERS)
def test_attention_matches_the_reference(kernels, device, dtype, name, count):
    spec = layer(name)
    qkv = rows(count, spec.input_width, dtype)
    attend = kernels.vision.attention(moved(qkv, device), spec)
    found, later = attend(slice(None)), slice(count // 3, None)
    close(found, REFERENCE.attention(qkv, spec)(slice(None)), dtype)
    assert torch.equal(attend(later), found[later])


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4", "gemma4_unified"])
def test_a_tower_gives_the_embeddings_of_transformers(kernels, dtype, tmp_path, name):
    folder = make_vision_checkpoint(name, tmp_path)
    tower = load_tower(Loader(Config(folder), StoredWeights(folder), kernels, Collectives(), 16, 16))
    pixels = random_pixels(2 * tower.token_side, (2 if name == "idefics3" else 3) * tower.token_side)
    found = tower.encode(pixels)
    assert found.dtype == torch.float32
    close(found, reference_embeddings(folder, pixels), dtype)
