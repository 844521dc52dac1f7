"""A budget for reasoning on real workers. The model is random, so only the budget closes its reasoning."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from disagg import LLM, SamplingParams
from tests import templates
from tests.e2e import rigged
from tests.e2e.cluster import router
from tests.e2e.failing import SALTS, Cluster
from tests.e2e.test_agents import HI, TOOLS
from tests.ports import free_port
from tests.schemas import SCHEMAS

FORCED = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
STRUCTURED = {"structured_outputs": {"json": SCHEMAS[0]}}
FREE = {"ignore_eos": True, "max_tokens": 60}
KINDS = [
    FREE,
    FREE | {"n": 2, "bad_words": ["<"]},
    FREE | {"allowed_token_ids": [70, 71]},
    FORCED,
    STRUCTURED,
]
BODIES = [kind | {"thinking_token_budget": budget} for kind in KINDS for budget in (0, 5, 11, 25)]


def assert_the_other_apis_close_it(server):
    body = {"thinking_token_budget": 4, "allowed_token_ids": [70]}
    response = server.call("/v1/responses", body | {"input": "Hi", "max_output_tokens": 30})
    assert [item["type"] for item in response["output"]] == ["reasoning", "message"]
    message = server.call("/v1/messages", body | {"messages": HI, "max_tokens": 30})
    assert [block["type"] for block in message["content"]] == ["thinking", "text"]


def test_answers_are_the_same_unsplit_handed_off_and_through_a_death(hybrid_model, tmp_path):
    def ask(seed):
        body = {"messages": HI, "seed": seed, "return_token_ids": True, "cache_salt": next(SALTS)}
        choices = server.call("/v1/chat/completions", body | BODIES[seed])["choices"]
        for choice in choices:
            calls = choice["message"].pop("tool_calls", [])
            choice["arguments"] = [call["function"]["arguments"] for call in calls]
        return choices

    flags = "--policy", "strict", "--chat-template", templates.XML, "--reasoning-parser", "qwen3"
    seeds = range(len(BODIES))
    with (
        router(hybrid_model, *flags, control=f"127.0.0.1:{free_port()}") as server,
        ThreadPoolExecutor(len(BODIES)) as pool,
    ):
        cluster = Cluster(server, hybrid_model, tmp_path / "trigger", "shm")
        try:
            cluster.start("decode")
            unsplit = list(pool.map(ask, seeds))
            cluster.start("prefill")
            assert_the_other_apis_close_it(server)
            assert list(pool.map(ask, seeds)) == unsplit
            rigged.arm(cluster.trigger, "decode", cluster.workers["decode"].pid, signal.SIGKILL)
            assert list(pool.map(ask, seeds)) == unsplit
            assert server.settled()["failovers"]
        finally:
            cluster.stop()
    for body, choices in zip(BODIES, unsplit, strict=True):
        for choice in choices:
            content = choice["message"]["content"]
            if "tools" in body:
                jsonschema.validate(json.loads(choice["arguments"][0]), TOOLS[0]["function"]["parameters"])
            elif "structured_outputs" in body:
                jsonschema.validate(json.loads(content), SCHEMAS[0])
            else:
                assert content
                assert "</think>" not in content


def test_drafts_do_not_move_the_close(hybrid_model):
    """With one token allowed, every draft is right until the close."""
    speculation = {"method": "ngram", "num_speculative_tokens": 4, "tune": False}
    with LLM(hybrid_model, chat_template=templates.XML, num_pages=256, speculative_config=speculation) as llm:
        close = llm.tokenizer.encode("\n</think>", False)
        for budget in range(20, 26):
            params = SamplingParams(max_tokens=50, allowed_token_ids=[70], thinking_token_budget=budget)
            [chat], [completion] = llm.chat(HI, params), llm.generate("<think>\n", params)
            expected = ([70] * (budget - 1) + close + [70] * 50)[:50]  # the prompt's newline counts
            assert chat.token_ids == expected
            assert completion.token_ids == expected
            params = params.clone(allowed_token_ids=None, logit_bias={70: 100})
            assert llm.chat(HI, params)[0].token_ids == expected
        assert llm.status()["accepted_tokens"]
