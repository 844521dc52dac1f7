"""Schemas and tools on real workers. The model is random, so only the grammar makes its answers valid."""

import itertools
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from disagg import LLM, SamplingParams, StructuredOutputsParams
from tests import templates
from tests.e2e import rigged
from tests.e2e.cluster import router
from tests.e2e.failing import SALTS, Cluster
from tests.ports import free_port
from tests.schemas import SCHEMAS, SMALL, WORD, record

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": record(a=WORD, b=SMALL)}} for name in "fg"
]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def test_200_answers_are_valid_and_the_same_unsplit_handed_off_and_through_deaths(hybrid_model, tmp_path):
    bodies = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": each}}} for each in SCHEMAS
    ] * 10
    bodies += [{"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}] * 10

    def ask(seed):
        body = (
            {"messages": HI, "seed": seed, "logprobs": True, "cache_salt": next(SALTS)}
            | NO_THINKING
            | bodies[seed]
        )
        [choice] = cluster.server.call("/v1/chat/completions", body)["choices"]
        calls = [call["function"]["arguments"] for call in choice["message"].get("tool_calls", [])]
        return calls or [choice["message"]["content"]], choice["logprobs"]

    flags = "--policy", "strict", "--chat-template", templates.XML
    with (
        router(hybrid_model, *flags, control=f"127.0.0.1:{free_port()}") as server,
        ThreadPoolExecutor(14) as pool,
    ):
        cluster = Cluster(server, hybrid_model, tmp_path / "trigger", "shm")
        try:
            cluster.start("decode")
            unsplit = list(pool.map(ask, range(210)))
            cluster.start("prefill")
            assert list(pool.map(ask, range(210))) == unsplit
            assert (server.settled()["handoffs"], server.settled()["handoff_failures"]) == (210, 0)
            for first in range(0, 210, 70):
                rigged.arm(cluster.trigger, "decode", cluster.workers["decode"].pid, signal.SIGKILL)
                assert list(pool.map(ask, range(first, first + 70))) == unsplit[first : first + 70]
                cluster.workers["decode"].join()
                cluster.start("decode")
            assert server.settled()["failovers"] >= 3
        finally:
            cluster.stop()
    for ([text], _), schema in zip(unsplit, SCHEMAS * 10 + [record(a=WORD, b=SMALL)] * 10, strict=True):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert len({text for [text], _ in unsplit}) > 150


@pytest.fixture(scope="module")
def llm(hybrid_model):
    with LLM(hybrid_model, chat_template=templates.XML, num_pages=512, num_state_slots=16) as made:
        yield made


def test_llm_returns_no_answer_that_breaks_its_schema(llm):
    params = SamplingParams(max_tokens=200, stop=":", structured_outputs={"json": SCHEMAS[0]})
    with pytest.raises(ValueError, match="not complete JSON: a stop string"):
        llm.generate("Hi", params)


def test_llm_chat_calls_tools_and_keeps_to_a_schema(llm):
    named = {"type": "function", "function": {"name": "g"}}
    [output] = llm.chat(HI, tools=TOOLS, tool_choice=named, reasoning_effort="none")
    assert ([call.name for call in output.tool_calls], output.finish_reason, output.text) == (
        ["g"],
        "tool_calls",
        "",
    )
    wanted = StructuredOutputsParams(json=SCHEMAS[0])
    outputs = llm.chat(
        [HI, HI],
        SamplingParams(n=3, max_tokens=200, presence_penalty=1, structured_outputs=wanted),
        **NO_THINKING,
    )
    for sample in [sample for each in outputs for sample in each.outputs] + llm.generate(
        "a", SamplingParams(max_tokens=200, structured_outputs=wanted)
    ):
        jsonschema.validate(json.loads(sample.text), SCHEMAS[0])


def test_a_second_turn_hits_at_every_length_though_the_think_block_is_dropped(llm):
    for extra in range(16):
        params = SamplingParams(max_tokens=3, cache_salt=str(extra))
        first = [{"role": "user", "content": "1" * (100 + extra)}]
        [turn] = llm.chat(first, params, **NO_THINKING)
        [following] = llm.chat(
            [*first, {"role": "assistant", "content": turn.text}, *HI], params, **NO_THINKING
        )
        assert following.cached_tokens > len(llm.tokenizer.encode_chat(first, False)) - 18


@pytest.mark.parametrize("shared", ["system prompt", "marked part"])
def test_a_second_conversation_hits_what_it_shares_and_gets_the_same_tokens(llm, shared):
    def ask(question, salt):
        messages = [{"role": "system", "content": "1" * 300}, {"role": "user", "content": question * 40}]
        if shared == "marked part":
            parts = [{"text": "1" * 300, "cache_control": {"type": "ephemeral"}}, {"text": question * 40}]
            messages = [{"role": "user", "content": parts}]
        return llm.chat(messages, SamplingParams(max_tokens=4, seed=1, logprobs=0, cache_salt=salt))[0]

    ask("2", shared)
    second, uncached = ask("3", shared), ask("3", f"other {shared}")
    assert second.cached_tokens >= 288
    assert uncached.cached_tokens == 0
    assert second.logprobs == uncached.logprobs


def test_a_question_after_a_tool_loop_hits_up_to_the_reasoning_that_the_template_drops(llm):
    params = SamplingParams(max_tokens=2, cache_salt="loop")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    step = [
        {"role": "assistant", "reasoning": "2" * 30, "tool_calls": [call]},
        {"role": "tool", "content": "3" * 30},
        {"role": "system", "content": "4"},
    ]
    question = [{"role": "user", "content": "1" * 200}]
    turns = [llm.chat(question + step * count, params)[0] for count in range(1, 11)]
    for before, turn in itertools.pairwise(turns):
        assert turn.cached_tokens > len(before.prompt_token_ids) - 40
    [last] = llm.chat([*question, *step * 10, {"role": "assistant", "content": "5"}, *HI], params)
    assert last.cached_tokens >= 200
