"""Pictures through `LLM`, `disagg generate` and `run-batch`. SmolVLM's trained weights read a word."""

import json

import numpy as np
import pytest

from disagg import LLM, SamplingParams
from disagg.checkpoint.hub import fetch
from disagg.errors import InvalidRequestError
from tests.disagg.api.test_images import part, user
from tests.e2e.cluster import refusal, succeed
from tests.pictures import noise, saved, sign
from tests.tiny.vision import (
    IMAGE_END,
    IMAGE_START,
    IMAGE_TOKEN,
    make_vision_checkpoint,
    with_special_image_tokens,
)

QUESTION = "What word is written in the image?"
TEXT = {"type": "text", "text": QUESTION}
ONE_TILE = '{"size": {"longest_edge": 512}}'  # which is quick, and enough for a word
GREEDY = SamplingParams(temperature=0, max_tokens=12)


@pytest.fixture(scope="module")
def smolvlm():
    return fetch("HuggingFaceTB/SmolVLM-256M-Instruct")


def test_llm_takes_each_form_of_a_picture(smolvlm, tmp_path):
    picture, text = sign("HELLO"), f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
    (path := tmp_path / "sign.png").write_bytes(saved(picture))
    with LLM(smolvlm, mm_processor_kwargs=json.loads(ONE_TILE)) as llm:
        [first] = llm.chat(user({"type": "image_pil", "image_pil": picture}, TEXT), GREEDY)
        assert "hello" in first.text.lower()
        assert first.handoff
        assert first.prompt == text
        forms = picture, [np.asarray(picture)], path, saved(picture)
        prompts = [{"prompt": text, "multi_modal_data": {"image": each}} for each in forms]
        prompts.append({"prompt_token_ids": llm.tokenizer.encode(text), "multi_modal_data": {"image": path}})
        for output in llm.generate(prompts, GREEDY):
            assert output.prompt_token_ids == first.prompt_token_ids
            assert output.token_ids == first.token_ids
            assert output.cached_tokens >= 64
        with pytest.raises(InvalidRequestError, match=r"1 of the token <image> .* each of 2 images"):
            llm.generate({"prompt": text, "multi_modal_data": {"image": [picture, picture]}})
        with pytest.raises(InvalidRequestError, match="the video of multi_modal_data"):
            llm.generate({"prompt": text, "multi_modal_data": {"video": [picture]}})


def test_generate_shows_a_file(smolvlm, tmp_path):
    flags = QUESTION, "--image", tmp_path / "sign.png", "--mm-processor-kwargs", ONE_TILE, "--max-tokens", 12
    assert "there is no such file" in refusal("generate", smolvlm, *flags)
    (tmp_path / "sign.png").write_bytes(saved(sign("HELLO")))
    done = succeed("generate", smolvlm, *flags)
    assert "hello" in done.stdout.lower(), done.stderr
    assert "Handed off" in done.stderr


def test_a_batch_reads_the_allowed_folder(smolvlm, tmp_path):
    (tmp_path / "sign.png").write_bytes(saved(sign("HELLO")))
    records = [
        {
            "custom_id": name,
            "url": "/v1/chat/completions",
            "body": {
                "messages": user(part((tmp_path / name).as_uri()), TEXT),
                "temperature": 0,
                "max_tokens": 12,
            },
        }
        for name in ("sign.png", "missing.png")
    ]
    flags = "--allowed-local-media-path", tmp_path, "--mm-processor-kwargs", ONE_TILE
    done = succeed(
        "run-batch", smolvlm, "-i", "-", "-o", "-", *flags, input="\n".join(map(json.dumps, records))
    )
    results = {each["custom_id"]: each for each in map(json.loads, done.stdout.splitlines())}
    assert "hello" in results["sign.png"]["response"]["body"]["choices"][0]["message"]["content"].lower()
    assert "No such file" in results["missing.png"]["error"]["message"]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_moe"])
def test_a_hybrid_and_a_windowed_model_reuse_a_picture_for_another_question(family, tmp_path):
    folder = with_special_image_tokens(make_vision_checkpoint(family, tmp_path))
    with LLM(folder, 0) as llm:
        first, second = (
            llm.chat(user(part(noise(64, 64)), question * 40), GREEDY)[0] for question in ("a", "b")
        )
    ids = first.prompt_token_ids
    start, end = ids.index(IMAGE_START), ids.index(IMAGE_END)
    assert ids[start + 1 : end] == [IMAGE_TOKEN] * 64
    assert second.cached_tokens >= end - end % 16
