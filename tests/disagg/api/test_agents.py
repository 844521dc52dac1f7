"""Tools and reasoning through the three APIs, with their makers' clients and a scripted model."""

import json

import anthropic
import openai
import pytest

from tests import templates
from tests.disagg.api.served import lose_the_worker_at
from tests.schemas import record

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = record(city={"type": "string"}, days={"type": "integer"})
WEATHER = {"name": "weather", "description": "The forecast", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": WEATHER}]
ARGUMENTS = {"city": "São Paulo", "days": 3}
CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nSão Paulo\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
CALLING, ANSWERING = f"I should look.\n</think>\n\nOne moment.{CALL}", "I know.\n</think>\n\nSunny."
BOTH = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def agent(serve):
    server = serve(chat_template=templates.XML, reasoning_parser="auto", api_key="key")
    say(server, CALLING)
    return server


def say(server, text):
    server.worker.answer = server.frontend.tokenizer.encode(text + "<|im_end|>")


def prompt(server):
    return server.frontend.tokenizer.decode(server.submitted[-1].prompt, False)


def connect(module, server):
    kind, path = (openai.OpenAI, "/v1") if module is openai else (anthropic.Anthropic, "")
    transport = module.DefaultHttpxClient(trust_env=False, verify=False)  # plain HTTP needs no certificates
    return kind(
        base_url=server.url + path,
        api_key="key",
        max_retries=0,
        http_client=transport,
        _strict_response_validation=True,
    )


def assert_replayed(server):
    """The next prompt has the turn just as the model wrote it."""
    assert f"<think>\n{CALLING}<|im_end|>\n<|im_start|>tool\n25 C<|im_end|>" in prompt(server)


@BOTH
def test_a_tool_loop_in_chat_completions(agent, stream):
    def ask(messages):
        fields = {"model": "tiny", "messages": messages, "tools": TOOLS}
        if not stream:
            return client.chat.completions.create(**fields).choices[0]
        with client.chat.completions.stream(**fields) as events:
            return events.until_done().current_completion_snapshot.choices[0]

    with connect(openai, agent) as client:
        first = ask(HI)
        [call] = first.message.tool_calls
        assert (first.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
            "tool_calls",
            "weather",
            ARGUMENTS,
        )
        say(agent, ANSWERING)
        last = ask([*HI, first.message, {"role": "tool", "tool_call_id": call.id, "content": "25 C"}])
    assert_replayed(agent)
    assert (last.finish_reason, last.message.reasoning, last.message.content) == ("stop", "I know.", "Sunny.")


@BOTH
def test_a_tool_loop_in_responses(agent, stream):
    def ask(items):
        fields = {
            "model": "tiny",
            "input": items,
            "instructions": "Be brief.",
            "tools": [{"type": "function", "strict": False, **WEATHER}],
        }
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as events:
            seen, response = list(events), events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        deltas = [event.delta for event in seen if event.type.endswith(".delta")]
        assert "".join(deltas) == "".join(
            item.arguments if item.type == "function_call" else item.content[0].text
            for item in response.output
        )
        return response

    with connect(openai, agent) as client:
        first = ask(HI)
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
        assert json.loads(first.output[2].arguments) == ARGUMENTS
        say(agent, ANSWERING)
        last = ask(
            [
                *HI,
                *first.output,
                {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "25 C"},
            ]
        )
    assert_replayed(agent)
    assert (last.status, last.output_text, last.usage.input_tokens) == (
        "completed",
        "Sunny.",
        len(agent.submitted[-1].prompt),
    )
    assert 0 < last.usage.output_tokens_details.reasoning_tokens < last.usage.output_tokens


@BOTH
def test_a_tool_loop_in_messages(agent, stream):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    fields = {"model": "tiny", "system": system, "tools": [{"name": "weather", "input_schema": SCHEMA}]}

    def ask(messages):
        if not stream:
            return client.messages.create(**fields, messages=messages, max_tokens=200)
        with client.messages.stream(**fields, messages=messages, max_tokens=200) as events:
            return events.get_final_message()

    with connect(anthropic, agent) as client:
        first = ask(HI)
        thinking, text, use = first.content
        assert (thinking.thinking, text.text, use.input, first.stop_reason) == (
            "I should look.",
            "One moment.",
            ARGUMENTS,
            "tool_use",
        )
        say(agent, ANSWERING)
        result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "25 C"}]}
        last = ask(
            messages := [
                *HI,
                {"role": "assistant", "content": first.content},
                {"role": "user", "content": [result]},
            ]
        )
        counted = client.messages.count_tokens(**fields, messages=messages).input_tokens
    assert_replayed(agent)
    assert (last.content[1].text, last.stop_reason) == ("Sunny.", "end_turn")
    assert (
        last.usage.input_tokens + last.usage.cache_read_input_tokens
        == counted
        == len(agent.submitted[-1].prompt)
    )


def test_no_api_reports_a_call_that_was_cut_off(agent):
    limit = len(agent.worker.answer) - 25
    with connect(openai, agent) as client, connect(anthropic, agent) as other:
        [choice] = client.chat.completions.create(
            model="tiny", messages=HI, tools=TOOLS, max_tokens=limit
        ).choices
        assert (choice.finish_reason, choice.message.tool_calls, choice.message.content) == (
            "length",
            None,
            "One moment.",
        )
        tools = [{"type": "function", "strict": False, **WEATHER}]
        *events, last = client.responses.create(
            model="tiny", input="Hi", tools=tools, max_output_tokens=limit, stream=True
        )
        assert (last.type, [item.type for item in last.response.output]) == (
            "response.incomplete",
            ["reasoning", "message"],
        )
        assert (events[-2].type, events[-1].item.status) == (
            "response.function_call_arguments.delta",
            "incomplete",
        )
        message = other.messages.create(
            model="tiny", messages=HI, tools=[{"name": "weather", "input_schema": SCHEMA}], max_tokens=limit
        )
        assert (message.stop_reason, [block.type for block in message.content]) == (
            "max_tokens",
            ["thinking", "text"],
        )


def test_each_api_has_its_own_errors(serve):
    server = serve(api_key="key", worker_wait=0.1)
    with connect(openai, server) as client, connect(anthropic, server) as other:
        with pytest.raises(anthropic.AuthenticationError) as raised:
            other.with_options(api_key="wrong").messages.create(model="tiny", messages=HI, max_tokens=5)
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
            "error",
            "authentication_error",
        )
        with pytest.raises(anthropic.BadRequestError, match="image"):
            other.messages.create(
                model="tiny", messages=[{"role": "user", "content": [{"type": "image"}]}], max_tokens=5
            )
        for field, value in (
            ("previous_response_id", "resp_1"),
            ("tool_choice", {"type": "web_search_preview"}),
            ("top_logprobs", 2),
        ):
            with pytest.raises(openai.BadRequestError) as raised:
                client.responses.create(model="tiny", input="Hi", **{field: value})
            assert raised.value.param == field
        stopped = other.messages.create(model="tiny", messages=HI, max_tokens=50, stop_sequences=["world"])
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "world")
        lose_the_worker_at(server, 3)
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            list(other.messages.create(model="tiny", messages=HI, max_tokens=50, stream=True))


def test_reasoning_is_split_only_under_the_flag_or_in_the_new_apis(serve):
    server = serve(chat_template=templates.XML)
    say(server, ANSWERING)
    assert server.ask(CHAT, {"messages": HI})[1]["choices"][0]["message"] == {
        "role": "assistant",
        "content": ANSWERING,
    }
    assert [item["type"] for item in server.ask(RESPONSES, {"input": "Hi"})[1]["output"]] == [
        "reasoning",
        "message",
    ]
    assert [each["type"] for each in server.ask(MESSAGES, {"messages": HI})[1]["content"]] == [
        "thinking",
        "text",
    ]


def test_what_turns_thinking_on_and_off(serve):
    server = serve(chat_template=templates.XML, default_chat_template_kwargs={"enable_thinking": False})
    for path, fields, thinks in (
        (CHAT, {}, False),
        (CHAT, {"reasoning_effort": "low"}, True),
        (CHAT, {"reasoning_effort": "none"}, False),
        (CHAT, {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, False),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
    ):
        assert server.ask(path, {"messages": HI, "max_tokens": 1} | fields)[0] == 200
        assert prompt(server).endswith("<think>\n") == thinks


@pytest.mark.parametrize(
    ("fields", "rendered"),
    [
        *(
            (
                {
                    "messages": [
                        *HI,
                        {
                            "role": "assistant",
                            name: "Hm.",
                            "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}],
                        },
                    ]
                },
                "<think>\nHm.\n</think>\n\n<tool_call>\n<function=f>\n<parameter=a>\n1\n",
            )
            for name in ("reasoning", "reasoning_content")
        ),
        (
            {"messages": [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *HI]},
            "system\nA\n\nB<|im_end|>",
        ),
    ],
)
def test_histories_are_rendered_whole(serve, fields, rendered):
    server = serve(chat_template=templates.XML)
    assert server.ask(CHAT, fields | {"max_tokens": 1})[0] == 200
    assert rendered in prompt(server)


@pytest.mark.parametrize(
    ("template", "end"), [(templates.XML, "It is"), (templates.HERMES, "It is ")], ids=["trims", "keeps"]
)
def test_a_continued_message_is_trimmed_as_its_template_trims(serve, template, end):
    server = serve(chat_template=template)
    assert (
        server.ask(
            MESSAGES, {"messages": [*HI, {"role": "assistant", "content": "It is "}], "max_tokens": 1}
        )[0]
        == 200
    )
    assert prompt(server).endswith(end)


def test_a_template_without_tools_names_the_flag(server):
    status, body = server.ask(CHAT, {"messages": HI, "tools": TOOLS})
    assert (status, "--chat-template" in body["error"]["message"]) == (400, True)


def test_with_tool_choice_none_the_tools_are_shown_and_no_call_is_read(serve):
    server = serve(chat_template=templates.XML)
    say(server, CALL)
    [choice] = server.ask(CHAT, {"messages": HI, "tools": TOOLS, "tool_choice": "none"})[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"], "The forecast" in prompt(server)) == (
        CALL,
        "stop",
        True,
    )


def test_a_schema_that_cannot_be_enforced_is_refused_by_its_cause_and_hurts_nobody(server):
    chain = "".join(f"d{n}: d{n + 1}\n" for n in range(20_000)) + 'd20000: "a"\nstart: d0'
    deep = json.loads('{"items": ' * 70 + "{}" + "}" * 70)
    for wanted, cause in (
        ({"json": {"type": "array", "contains": {"const": 1}}}, "contains"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "unsatisfiable"),
        ({"json": {"$ref": "https://example.invalid/schema"}}, "example.invalid"),
        ({"json": deep}, "64 levels"),
        ({"grammar": chain}, "too deep"),
        ({"json": {"const": "a" * 2**20}}, "the limit is 1,048,576"),
        ({"regex": "a?" * 100_000}, "it is too"),
        ({"regex": "("}, "regex"),
        ({"grammar": "start: absent"}, "absent"),
    ):
        status, body = server.ask(CHAT, {"messages": HI, "structured_outputs": wanted})
        assert (status, cause in body["error"]["message"]) == (400, True), body
    assert not server.submitted
    say(server, "yes")
    [choice] = server.ask(CHAT, {"messages": HI, "structured_outputs": {"choice": ["yes", "no"]}})[1][
        "choices"
    ]
    assert choice["message"]["content"] == "yes"
