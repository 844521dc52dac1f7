"""Each family's sizes, pixels and tokens are those of transformers' processor."""

import json
import random

import numpy as np
import pytest
import transformers
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from disagg.checkpoint.hub import resolve
from disagg.checkpoint.vision import Vision, read_vision
from disagg.errors import DisaggError, InvalidRequestError
from disagg.images.decoding import bitmap, decode
from disagg.images.expansion import Expansion
from disagg.images.families import Processors, processor_for
from disagg.images.gemma4 import Gemma4Processor
from disagg.images.library import MAX_SIDE, Picture
from disagg.images.processor import Settings
from disagg.images.qwen import QwenProcessor
from disagg.settings.options import FileOptions
from disagg.text import Tokenizer
from tests.pictures import noise
from tests.tiny.vision import IMAGE_END, IMAGE_START, IMAGE_TOKEN, make_vision_checkpoint

SHAPES = [(1, 1), (3, 500), (333, 517), (700, 90)]
EXTREMES = [(1, 1), (1, MAX_SIDE), (MAX_SIDE, 1), (40, MAX_SIDE), (8192, 8192)]
RAW = {"do_rescale": False, "do_normalize": False}


def made(kind, **settings):
    """A processor with the published models' patches."""
    vision = Vision("", {"patch_size": 16, "spatial_merge_size": 2, "pooling_kernel_size": 3}, (), (), [])
    return kind(vision, Settings({}, ""), Settings(settings, "preprocessor_config.json"))


def loaded(folder, **changes):
    return processor_for(resolve(str(folder), None, FileOptions(mm_processor_kwargs=changes)))


def sizes(count=5000):
    draw = random.Random(0).uniform
    return [(int(2 ** draw(0, 13)), int(2 ** draw(0, 13))) for _ in range(count)]


def decoded(processor, picture):
    plan = processor.plan(picture.height, picture.width)
    return Picture(b"", plan, 0, None, decode(bitmap(picture), plan))


def tiles(picture):
    assert sum(len(each.data) for _, each in picture.tiles) == picture.plan.nbytes
    return [np.frombuffer(p.data, np.uint8).reshape(p.height, p.width, 3) for _, p in picture.tiles]


@pytest.mark.parametrize(("least", "most"), [(65536, 1 << 24), (4096, 200_000), (262144, 262144)])
def test_qwens_sizes(least, most):
    processor = made(QwenProcessor, min_pixels=least, max_pixels=most)
    for size in sizes():
        plan = processor.plan(*size)
        assert plan.num_tokens <= processor.max_tokens
        if max(size) <= 200 * min(size):
            assert plan.sizes == (smart_resize(*size, 32, least, most),)


@pytest.mark.parametrize("tokens", [70, 280, 1120])
def test_gemmas_sizes(tokens):
    processor = made(Gemma4Processor, max_soft_tokens=tokens)
    for size in sizes():
        assert processor.plan(*size).sizes == (get_aspect_ratio_preserving_size(*size, 16, 9 * tokens, 3),)


@pytest.mark.parametrize("edge", [512, 1000, 2048, 5000])
def test_idefics_cuts(smolvlm_files, edge):
    changes = {"size": {"longest_edge": edge}}
    ours = loaded(smolvlm_files, **changes)
    theirs = transformers.Idefics3ImageProcessorPil.from_pretrained(smolvlm_files, **changes)
    theirs.resize = lambda image, size, **_: np.broadcast_to(0, (3, size.height, size.width))
    scaled = transformers.models.idefics3.image_processing_pil_idefics3.get_resize_output_image_size
    for size in sizes(2000):
        first = scaled(np.broadcast_to(0, size), edge)
        second = theirs.resize_for_vision_encoder(np.broadcast_to(0, first), 512).shape[1:]
        assert ours.plan(*size).sizes == (first, second)


@pytest.mark.parametrize("size", EXTREMES)
def test_no_shape_exceeds_the_max_tokens(smolvlm_files, size):
    for processor in (made(QwenProcessor, max_pixels=200_000), made(Gemma4Processor), loaded(smolvlm_files)):
        rows, columns = processor.plan(*size).grid
        assert 1 <= rows * columns <= processor.max_tokens


@pytest.mark.parametrize("shape", SHAPES)
def test_qwens_pixels(shape):
    size = {"shortest_edge": 65536, "longest_edge": 131072}
    theirs = transformers.Qwen2VLImageProcessorPil(patch_size=16, size=size, **RAW)
    [tile] = tiles(decoded(made(QwenProcessor, size=size), noise(*shape)))
    patches, *_ = theirs.patchify(tile.transpose(2, 0, 1), 16, 2, 2)
    assert np.array_equal(patches, theirs(noise(*shape))["pixel_values"])


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_gemmas_pixels(shape):
    theirs = transformers.Gemma4ImageProcessorPil(**RAW)
    picture = decoded(made(Gemma4Processor), noise(*shape))
    expected, again = theirs(noise(*shape)), theirs(tiles(picture), do_resize=False)
    assert picture.plan.num_tokens == expected["num_soft_tokens_per_image"][0]
    assert np.array_equal(again["pixel_values"], expected["pixel_values"])


@pytest.mark.parametrize("changes", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 512}}])
def test_smolvlms_ids_and_pixels(smolvlm_files, changes):
    ours, tokenizer = loaded(smolvlm_files, **changes), Tokenizer.load(smolvlm_files)
    theirs = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(smolvlm_files, **changes, **RAW),
        transformers.AutoTokenizer.from_pretrained(smolvlm_files),
        image_seq_len=64,
    )
    text, given = "User:<image><image> and\n<image>\n\nWhat?", [noise(*shape) for shape in SHAPES[1:]]
    pictures, tokens = [decoded(ours, each) for each in given], tokenizer.encode(text)
    places = [place for place, token in enumerate(tokens) if token == ours.placeholder]
    expansion = Expansion(tokens, places, pictures, ours, tokenizer.encode)
    expected = theirs(text=text, images=given)
    assert expansion.ids == expected["input_ids"][0]
    assert expansion.pictured().shown() == expansion.ids
    assert expansion.moved(len(tokens)) == len(expansion.ids)
    assert expansion.moved(places[0]) == places[0]
    prompt = expansion.pictured()
    for image, tile in zip(prompt.images, expected["pixel_values"][0], strict=True):
        assert prompt.pixels[image.digest].data == tile.transpose(1, 2, 0).astype(np.uint8).tobytes()


def test_gemma_puts_its_two_tokens_around_a_picture(tmp_path):
    processor = loaded(make_vision_checkpoint("gemma4", tmp_path))
    picture = decoded(processor, noise(30, 50))
    expansion = Expansion([1, IMAGE_TOKEN, 2], [1], [picture], processor, None)
    assert expansion.ids == [1, IMAGE_START, *[IMAGE_TOKEN] * picture.plan.num_tokens, IMAGE_END, 2]


def test_the_operator_overrides_the_files_and_a_request_stays_within_them(tmp_path, caplog):
    folder = make_vision_checkpoint("qwen3_vl", tmp_path)
    checkpoint = resolve(str(folder))
    processors = Processors(checkpoint, read_vision(checkpoint.config()))
    assert processors.for_request({"max_pixels": 1024}).plan(800, 800).grid == (4, 4)
    with pytest.raises(InvalidRequestError, match="mm_processor_kwargs allow an image"):
        processors.for_request({"max_pixels": 1 << 20})
    assert loaded(folder).plan(800, 800).grid == (8, 8)
    assert loaded(folder, max_pixels=1024).plan(800, 800).grid == (4, 4)
    nested = {"image_processor": {"max_pixels": 256, "min_pixels": 64}}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    assert loaded(folder).plan(800, 800).grid == (2, 2)
    assert loaded(folder, size={"longest_edge": 1024}, fps=2).plan(800, 800).grid == (4, 4)
    assert "['fps']" in caplog.text
    assert processor_for(resolve(str(folder), None, FileOptions(language_model_only=True))) is None


@pytest.mark.parametrize(
    "wrong",
    [{"max_pixels": "many"}, {"max_pixels": 9}, {"min_pixels": 10**400}, {"size": 3}, {"resample": 9}],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(DisaggError, match=f"{min(wrong)} must be"):
        made(QwenProcessor, **wrong)
