"""Anthropic's Messages API through its SDK, and what the model is shown for each kind of block."""

import asyncio

import anthropic
import openai
import pytest

from disagg.api.batch import answer_all
from disagg.checkpoint.hub import resolve
from disagg.text.marks import MARKS
from tests import templates
from tests.disagg.api.served import Served
from tests.disagg.api.test_agents import BOTH, HI, SCHEMA, connect, prompt, say
from tests.disagg.api.test_request_types import read_chat, read_message, refusal

WEATHER = {"name": "weather", "input_schema": SCHEMA}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
MARK = {"cache_control": {"type": "ephemeral"}}
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch={};"


@pytest.fixture(scope="module")
def agent(smollm):
    server = Served(resolve(str(smollm)), chat_template=templates.XML, api_key="key", max_model_len=512)
    say(server, "I know.\n</think>\n\nSunny.")
    yield server
    server.close()


@pytest.fixture(scope="module")
def client(agent):
    with connect(anthropic, agent) as client:
        yield client


@pytest.fixture
def shown(agent, client):
    """shown(messages, **fields) is the prompt of such a request."""

    def ask(messages=HI, **fields):
        client.beta.messages.create(model="tiny", max_tokens=1, messages=messages, **fields)
        return prompt(agent)

    return ask


def text(words, **more):
    return {"type": "text", "text": words, **more}


def answered(*content, **more):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [*content], **more}
    return [*HI, {"role": "assistant", "content": [USE]}, {"role": "user", "content": [result]}]


def create(client, stream, **fields):
    if not stream:
        return client.messages.create(model="tiny", **fields)
    with client.messages.stream(model="tiny", **fields) as events:
        return events.get_final_message()


def test_claude_codes_billing_line_never_reaches_the_prompt(shown):
    plain = shown(system="Be brief.")
    assert shown(system=[text(BILLING.format(1)), text("Be brief.")]) == plain
    assert shown(system=BILLING.format(2) + "\nBe brief.") == plain
    assert shown(system=BILLING.format(3)) == shown()
    assert BILLING in shown([{"role": "user", "content": BILLING}])


def test_the_billing_line_is_dropped_behind_a_gateway_too():
    system = {"role": "system", "content": [text(BILLING), text("Be brief.")]}
    assert read_chat(messages=[system, *HI]).messages[0].content == "Be brief."


def test_documents_and_search_results_are_shown_with_their_titles(shown):
    source = {"type": "text", "media_type": "text/plain", "data": "It rains."}
    document = {"type": "document", "source": source, "title": "Log"}
    found = {"type": "search_result", "source": "wiki", "title": "Rain", "content": [text("Wet.")]}
    both = "<document>\ntitle: Log\nIt rains.\n</document>\n"
    both += "<search_result>\ntitle: Rain\nsource: wiki\nWet.\n</search_result><|im_end|>"
    assert f"user\n{both}" in shown([{"role": "user", "content": [document, found]}])
    assert f"tool\n{both}" in shown(answered(document, found))


def test_the_model_is_told_that_a_call_failed(shown):
    assert "tool\nThe tool call failed.\nNo city<" in shown(answered(text("No city"), is_error=True))
    assert "tool\nThe tool call failed.<" in shown(answered(status="failed"))
    assert "tool\nNo city<" in shown(answered(text("No city"), is_error=False))


def test_a_hosted_tool_is_left_out_and_its_past_use_is_shown(shown, client):
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert shown(tools=[search, WEATHER]) == shown(tools=[WEATHER])
    page = {"type": "web_search_result", "title": "Rain", "url": "wiki", "encrypted_content": "AAAA"}
    use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "rain"}}
    result = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]}
    seen = shown([*HI, {"role": "assistant", "content": [use, result, text("It rains.")]}, *HI])
    assert seen.index("<function=web_search>") < seen.index('"title": "Rain"') < seen.index("It rains.")
    assert "AAAA" not in seen
    with pytest.raises(anthropic.BadRequestError, match="hosted tool"):
        shown(tools=[search], tool_choice={"type": "tool", "name": "web_search"})


def test_a_summary_replaces_what_came_before_it(shown):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "We met."}]}
    seen = shown([{"role": "user", "content": "Long ago"}, summary, *HI], system="Be brief.")
    assert seen.index("Be brief.") < seen.index("We met.") < seen.index("Hi")
    assert "Long ago" not in seen


def test_a_system_message_changes_the_tools_and_the_effort_and_may_expire():
    def read(*content, after=(), **more):
        system = {"role": "system", "content": [*content], **more}
        return read_message(messages=[*HI, system, *after], tools=[WEATHER])

    added = {"type": "tool_definition", "definition": WEATHER | {"name": "tide"}}
    removed = {"type": "tool_reference", "name": "weather"}
    changed = read({"type": "tool_addition", "tool": added}, {"type": "tool_removal", "tool": removed})
    assert [tool.function.name for tool in changed.tools] == ["tide"]
    assert read(output_config={"effort": "low"}).reasoning_effort == "low"
    assert read(text("Hurry."), clear_at="next_user_message").messages[1].content == "Hurry."
    assert read(text("Hurry."), clear_at="next_user_message", after=HI).messages[1].content == "Hi"


def test_cache_marks_are_kept():
    messages = answered(text("25"), text("C"), **MARK)
    messages[1] = {"role": "assistant", "content": [USE | MARK]}
    system = [text(BILLING), text("One.", **MARK), text("Two.")]
    chat = read_message(system=system, messages=messages)
    assert [message.model_dump().get(MARKS) for message in chat.messages] == [[4], None, [0], [4]]


def test_thinking_is_switched_and_bounded(agent, client, shown):
    assert shown(thinking={"type": "between_tools"}).endswith("</think>\n\n")
    assert shown(thinking={"type": "adaptive"}).endswith("<think>\n")
    thinking = {"type": "enabled", "budget_tokens": 3}
    client.messages.create(model="tiny", messages=HI, max_tokens=8, thinking=thinking)
    assert agent.submitted[-1].params.thinking_token_budget == 3
    assert agent.submitted[-1].resolved.reasoning_limit


@BOTH
def test_no_tokens_at_all_only_fill_the_cache(client, stream):
    message = create(client, stream, messages=HI, max_tokens=0)
    assert message.content == []
    assert message.stop_reason == "max_tokens"
    assert message.usage.output_tokens == 0


@BOTH
def test_an_answer_runs_to_the_end_of_the_context(client, stream):
    long = [{"role": "user", "content": "a " * 495}]
    room = 512 - client.messages.count_tokens(model="tiny", messages=long).input_tokens
    message = create(client, stream, messages=long, max_tokens=8000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.output_tokens == room
    assert create(client, stream, messages=long, max_tokens=room).stop_reason == "max_tokens"
    assert create(client, stream, messages=HI, max_tokens=8000).stop_reason == "end_turn"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(client, stream, messages=long * 2, max_tokens=8000)


def test_a_negative_limit_is_refused():
    assert str(refusal(read_message, max_tokens=-1)) == "max_tokens must be at least 0"


def test_the_sdk_finds_request_ids(client):
    message = client.messages.create(model="tiny", messages=HI, max_tokens=1)
    assert message._request_id == message.id
    assert client.messages.count_tokens(model="tiny", messages=HI)._request_id
    with pytest.raises(anthropic.NotFoundError) as raised:
        client.models.retrieve("other")
    assert anthropic.types.ErrorResponse.model_validate(raised.value.body).request_id
    assert raised.value.request_id == raised.value.body["request_id"]


def test_the_sdk_lists_the_models(client):
    [model] = client.models.list()
    assert model.max_input_tokens == 512
    assert client.models.retrieve("tiny") == model
    assert [each.id for each in client.beta.models.list()] == ["tiny"]


@pytest.mark.parametrize(
    ("key", "fields", "code"),
    [
        ("wrong", {}, "invalid_api_key"),
        ("key", {"model": "other"}, "model_not_found"),
        ("key", {"n": 0}, "400"),
    ],
)
def test_openais_error_codes_are_strings(agent, key, fields, code):
    with connect(openai, agent) as client, pytest.raises(openai.APIStatusError) as raised:
        client.with_options(api_key=key).chat.completions.create(**{"model": "tiny", "messages": HI} | fields)
    assert openai.types.ErrorObject.model_validate(raised.value.body, strict=True).code == code


@pytest.mark.parametrize("url", ["/chat/completions", "/v1/chat/completions"])
def test_a_batch_line_may_have_azures_url(url):
    async def app(scope, receive, send):
        await send({"status": 200, "headers": [(b"x-request-id", b"a")]})
        await send({"body": f'"{scope["path"]}"'.encode()})

    results = {}
    asyncio.run(answer_all(app, {1: {"custom_id": "a", "url": url, "body": {}}}, results.__setitem__))
    assert results[1]["response"]["body"] == "/v1/chat/completions"
