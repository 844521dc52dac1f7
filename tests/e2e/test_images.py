"""Images through real processes: SmolVLM over HTTP, and tiny random models through `LLM`."""

import contextlib
import os
import signal
import urllib.error

import anthropic
import openai
import pytest

from disagg import LLM, SamplingParams
from disagg.checkpoint.hub import fetch
from disagg.protocol.images import FIRST_IMAGE_TOKEN
from tests.disagg.models.driving import random_tokens
from tests.e2e.cluster import Server, router, serve, wait_for, worker
from tests.e2e.namespaces import needs_namespaces, two_hosts
from tests.pictures import b64, data_url, noise, sign
from tests.tiny.vision import IMAGE_TOKEN, make_vision_checkpoint

QUESTION = "What word is written in this image?"
ONE_TILE = "--mm-processor-kwargs", '{"do_image_splitting": false}'
SMALL = "--num-pages", 128, "--max-model-len", 1024
PLACEHOLDER, TILE_TOKENS = 49190, 64  # SmolVLM's


@pytest.fixture(scope="module")
def smolvlm():
    return fetch("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="module")
def server(smolvlm):
    with serve(smolvlm, "--policy", "strict", "--served-model-name", "smol", *ONE_TILE, *SMALL) as server:
        yield server


def connect(module, url):
    kind = openai.OpenAI if module is openai else anthropic.Anthropic
    transport = module.DefaultHttpxClient(trust_env=False)
    return kind(base_url=url, api_key="none", max_retries=0, http_client=transport)


def chat(word, question=QUESTION):
    image = {"type": "image_url", "image_url": {"url": data_url(sign(word))}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    return {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 16}


def answer(server, word):
    return server.call("/v1/chat/completions", chat(word))["choices"][0]["message"]["content"].lower()


@contextlib.contextmanager
def handing_off(server, count):
    before = server.settled()
    yield
    after = server.settled()
    assert after["handoffs"] - before["handoffs"] == count
    assert after["handoff_failures"] == 0
    assert after["recomputed_tokens"] == before["recomputed_tokens"]


def test_the_openai_client_reads_a_word_and_a_second_question_is_cached(server):
    with connect(openai, f"{server.url}/v1") as client, handing_off(server, 2):
        first = client.chat.completions.create(**chat("HELLO"))
        second = client.chat.completions.create(**chat("HELLO", "What colour is the text?"))
    assert "hello" in first.choices[0].message.content.lower()
    assert "black" in second.choices[0].message.content.lower()
    assert second.usage.prompt_tokens_details.cached_tokens >= TILE_TOKENS


def test_the_anthropic_client_reads_another_word(server):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": b64(sign("TIGER"))},
    }
    messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    with connect(anthropic, server.url) as client, handing_off(server, 1):
        reply = client.messages.create(
            model="smol", messages=messages, max_tokens=16, extra_body={"temperature": 0}
        )
    assert "tiger" in reply.content[0].text.lower()


def test_a_reply_shows_the_placeholder_for_an_images_tokens(server):
    ids = server.call("/v1/chat/completions", chat("HELLO") | {"return_token_ids": True})["prompt_token_ids"]
    assert ids.count(PLACEHOLDER) == TILE_TOKENS
    assert max(ids) < FIRST_IMAGE_TOKEN


def test_a_client_cannot_send_an_image_token(server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.tokens([1, FIRST_IMAGE_TOKEN + 5])
    with refusal.value as response:
        assert response.status == 400
        assert b"must hold token ids" in response.read()


@needs_namespaces
def test_a_worker_pulls_pixels_from_front_ends_on_other_hosts(smolvlm):
    key, flags = (
        {"DISAGG_CLUSTER_KEY": "a key of more than sixteen characters"},
        ("--served-model-name", "smol"),
    )
    with two_hosts() as (near, far), contextlib.ExitStack() as stack:
        with near.entered():
            own = stack.enter_context(router(smolvlm, *flags, *ONE_TILE, control="0.0.0.0:0", env=key))
        control = own.control.replace("0.0.0.0", near.address)
        with far.entered():
            stack.enter_context(worker("decode", smolvlm, control, *ONE_TILE, *SMALL, env=key))
            other = Server("frontend", smolvlm, "--router", control, *flags, *ONE_TILE, env=key)
            stack.enter_context(other).workers(1)
            assert "hello" in answer(other, "HELLO")
        with near.entered():
            assert "tiger" in answer(own, "TIGER")


def prompts(salt):
    """Prompts with images of unlike sizes, of which one recurs under another prefix."""
    first, second, text = (
        noise(40, 64, 1),
        noise(56, 24, 2),
        [each % 500 for each in random_tokens(40, seed=1)],
    )
    listed = [
        ([*text[:7], IMAGE_TOKEN, *text[7:20], IMAGE_TOKEN, *text[20:]], [first, second]),
        ([*text[30:], IMAGE_TOKEN], [first]),
    ]
    return [
        {"prompt_token_ids": ids, "multi_modal_data": {"image": images}, "cache_salt": salt}
        for ids, images in listed
    ]


def draws(outputs):
    return [[each.logprobs for each in output.outputs] for output in outputs]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_moe"])
def test_the_same_bits_alone_batched_cached_with_drafts_and_after_a_death(name, tmp_path):
    model = make_vision_checkpoint(name, tmp_path)
    params = SamplingParams(max_tokens=200, ignore_eos=True, logprobs=1, seed=3, n=2, temperature=0.3)
    with LLM(model, prefill=0, num_pages=256) as llm:
        expected = [draws(llm.generate(each, params))[0] for each in prompts("alone")]
        [scored] = llm.generate(prompts("scored")[1], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert [each.token for each in scored.prompt_logprobs[1:]] == scored.prompt_token_ids[1:]
    assert IMAGE_TOKEN in scored.prompt_token_ids

    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "tune": False}
    with LLM(model, num_pages=256, max_num_batched_tokens=13, speculative_config=drafts) as llm:
        assert draws(llm.generate(prompts("batched"), params)) == expected
        cached = llm.generate(prompts("batched"), params)
        assert draws(cached) == expected
        assert cached[0].cached_tokens > 7
        assert llm.status()["handoffs"] == 4
        assert llm.status()["handoff_failures"] == 0
        assert llm.status()["drafted_tokens"] > 0

        pids = [llm.status()["router"]["pid"]]

        def kill(*_):
            while pids:
                os.kill(pids.pop(), signal.SIGKILL)

        assert draws(llm.generate(prompts("no router"), params, on_text=kill)) == expected
        wait_for(lambda: len(llm.status()["workers"]) == 2)
        pids += [each["pid"] for each in llm.status()["workers"]]
        assert draws(llm.generate(prompts("no workers"), params, on_text=kill)) == expected
        assert llm.status()["failovers"] > 0
