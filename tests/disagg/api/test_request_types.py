"""Every field and block of the SDKs' and vLLM's requests is served, ignored, or refused with a remedy.

A test here fails when an SDK gains a field. Decide which of the three it is, and then add it.
"""

import json
import logging
import re

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import BetaToolParam
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from disagg.api import unserved
from disagg.api.anthropic import request as messages_api
from disagg.api.anthropic.typed_tools import TYPED_TOOLS
from disagg.api.chat import Chat
from disagg.api.openai.bodies import ChatCompletion, Completion, validate
from disagg.api.pictures import as_notes
from disagg.errors import InvalidRequestError
from tests.disagg.api.sdk_types import examples, fields_of, nested_names

HI = [{"role": "user", "content": "Hi"}]
SDK_CHAT = fields_of(chat_create_params.CompletionCreateParamsStreaming)
SDK_COMPLETION = fields_of(completion_create_params.CompletionCreateParamsStreaming)
SDK_MESSAGES = [
    fields_of(message_create_params.MessageCreateParamsStreaming),
    fields_of(message_count_tokens_params.MessageCountTokensParams),
    fields_of(beta_create_params.MessageCreateParamsStreaming),
    fields_of(beta_count_params.MessageCountTokensParams),
]
SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}


def words(text):
    return set(text.split())


# The fields of vLLM 0.32's requests that the SDKs lack.
VLLM_SAMPLING = words("""
    add_special_tokens allowed_token_ids bad_words cache_salt ec_transfer_params echo ignore_eos
    include_stop_str_in_output kv_transfer_params length_penalty logprob_token_ids min_p min_tokens mm_payload
    priority prompt_logprobs repetition_detection repetition_penalty request_id response_format
    return_mm_kwargs return_token_ids return_token_offsets return_tokens_as_token_ids return_weight_versions
    routed_experts_prompt_start session_id skip_special_tokens spaces_between_special_tokens stop_token_ids
    stream_interval structured_outputs thinking_token_budget top_k truncate_prompt_tokens truncation_side
    use_beam_search vllm_xargs watermarking""")
VLLM_CHAT = words("""
    add_generation_prompt chat_template chat_template_kwargs continue_final_message documents
    include_reasoning media_io_kwargs mm_processor_kwargs return_prompt_text""")
VLLM_MESSAGES = words("""
    cache_salt chat_template_kwargs ec_transfer_params kv_transfer_params min_tokens mm_payload
    return_mm_kwargs temperature top_k top_p vllm_xargs watermarking""")


def read_completion(**fields):
    return validate(Completion, {"prompt": "Hi"} | fields)


def read_chat(**fields):
    return validate(ChatCompletion, {"messages": HI} | fields)


def read_message(**fields):
    chat = messages_api.as_chat({"messages": HI} | fields)
    return validate(messages_api.MessagesChat, {key: each for key, each in chat.items() if each is not None})


def refusal(read, **fields):
    with pytest.raises(InvalidRequestError) as raised:
        read(**fields)
    return raised.value


@pytest.mark.parametrize(
    ("read", "names", "served"),
    [
        (read_completion, {*SDK_COMPLETION, *VLLM_SAMPLING, "prompt_embeds"}, Completion.model_fields),
        (read_chat, {*SDK_CHAT, *VLLM_SAMPLING, *VLLM_CHAT}, ChatCompletion.model_fields),
        (
            read_message,
            VLLM_MESSAGES.union(*SDK_MESSAGES) - SENT_AS_HEADERS,
            ChatCompletion.model_fields | messages_api._Body.model_fields,
        ),
    ],
    ids=["completions", "chat", "messages"],
)
def test_every_field_is_served_ignored_or_refused(read, names, served):
    assert names - served.keys() - unserved.IGNORED - unserved.REFUSED.keys() == set()
    for name in names - served.keys():
        if name in unserved.IGNORED:
            assert read(**{name: "anything"}) == read()
            continue
        error = refusal(read, **{name: "anything"})
        assert error.field == name
        assert re.fullmatch(rf"unsupported field: {name}; \S.+", str(error))
        for harmless in unserved.REFUSED[name].harmless:
            assert read(**{name: harmless}) == read()


@pytest.mark.parametrize("read", [read_completion, read_chat, read_message])
@pytest.mark.parametrize("kind", ["json", "regex", "choice", "grammar"])
def test_vllms_old_constraints_are_never_ignored(read, kind):
    assert f"use structured_outputs.{kind}" in str(refusal(read, **{f"guided_{kind}": "a"}))


@pytest.mark.parametrize(
    ("read", "name", "remedy"),
    [
        (read_completion, "messages", "/v1/chat/completions"),
        (read_completion, "max_completion_tokens", "max_tokens"),
        (read_chat, "system", "system message"),
        (read_chat, "stop_sequences", "use stop"),
        (read_message, "n", "/v1/chat/completions"),
    ],
)
def test_a_field_of_another_api_is_never_ignored(read, name, remedy):
    assert remedy in str(refusal(read, **{name: 2}))


@pytest.mark.parametrize("read", [read_completion, read_chat, read_message])
def test_an_unknown_field_is_logged_once_and_as_text(read, caplog, monkeypatch):
    monkeypatch.setattr(unserved, "_logged", set())
    for _ in range(2):
        assert read(**{"new\nfield": 1}) == read()
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert "'new\\nfield'" in record.getMessage()


def test_the_log_of_unknown_fields_is_bounded(caplog, monkeypatch):
    monkeypatch.setattr(unserved, "_logged", set())
    read_chat(**{f"{number}{'x' * 1000}": 1 for number in range(1000)})
    assert len(caplog.records) == unserved.MAX_LOGGED
    assert max(map(len, caplog.messages)) < 200


def test_a_misspelt_keyword_of_llm_chat_raises():
    with pytest.raises(InvalidRequestError, match="tolls; check its spelling"):
        validate(Chat, {"messages": HI, "tolls": []})


def test_the_sdks_have_no_new_field_inside_a_message_or_an_option():
    chat = words("""
        allowed_tools arguments audio content custom data definition description detail file file_data file_id
        filename format function function_call grammar id image_url include_obfuscation include_usage input
        input_audio json_schema mode name parameters prompt_cache_breakpoint refusal role schema strict syntax
        text tool_call_id tool_calls tools ttl type url""")
    for name in ("messages", "response_format", "stream_options", "tool_choice", "tools"):
        assert nested_names(SDK_CHAT[name], set()) - chat == set()
    messages = words("""
        active allowed_callers block_binding budget_tokens cache_control caller citations cited_text
        clear_at content context data defer_loading definition description disable_parallel_tool_use
        display document_index document_title download_id eager_input_streaming effort enabled
        encrypted_content encrypted_index encrypted_stdout end_block_index end_char_index end_page_number
        error error_code error_message file_id file_type format from id input input_examples input_schema
        is_error is_file_update lines mcp_server_name media_type model name new_lines new_start num_lines
        old_lines old_start output_config oversized_image page_age path prefix_mismatch_behavior
        properties remaining required retrieved_at return_code role schema search_result_index server_name
        signature size_bytes source start_block_index start_char_index start_line start_page_number
        state_changes status stderr stdout stop_reason strict tab_id tabs task_budget text thinking title
        to tool tool_changes tool_id tool_name tool_references tool_use_id tools toolset_name total
        total_lines transformations trigger ttl type url""")
    for sdk in SDK_MESSAGES:
        for name in ("messages", "system", "thinking", "output_config", "tool_choice"):
            hosted = set()  # the options of Anthropic's own tools never reach the model
            nested_names(sdk["tools"], hosted)
            assert nested_names(sdk[name], hosted) - messages == set()
    assert nested_names(BetaToolParam, set()) - messages == set()


def outcome(read, name, value):
    """Return all that the chat holds for a model without a tower, as JSON text, or else the error."""
    try:
        if isinstance(body := read(**{name: value}), Chat):
            body.place_pictures(as_notes(body.attachments(), "no tower"))
        return json.dumps(body.model_dump())
    except InvalidRequestError as error:
        return error


def assert_texts_are_kept(sent, chat, *names):
    for name in names:
        assert (f"<{name}>" in chat) == (f"<{name}>" in sent), sent


def test_every_chat_message_is_shown_unless_it_is_media():
    for [message] in examples(SDK_CHAT["messages"], "messages"):
        sent, got = json.dumps(message), outcome(read_chat, "messages", [message])
        if re.search(r'"(image_url|input_audio|file|audio)": \{', sent):
            assert ("takes only text" if '"image_url"' in sent else "takes no audio") in str(got), sent
        else:
            assert isinstance(got, str), sent
            assert_texts_are_kept(sent, got, "text", "content", "refusal", "name", "arguments", "input")


CLAUDES_OWN_TOOL = r'"type": "(browser_toolset|computer|computer_toolset)_20\d+"'


def test_every_anthropic_block_is_shown_unless_it_is_not_text():
    distinct = {json.dumps(each) for sdk in SDK_MESSAGES[::2] for [each] in examples(sdk["messages"], "")}
    assert len(distinct) > 1000
    for sent in distinct:
        got = outcome(read_message, "messages", [*HI, json.loads(sent.replace("<name>", "mine"))])
        hosted = re.search(r'"(?!mcp_)\w+_tool_result"', sent)
        if not hosted and re.search(
            r'"type": "(image|container_upload)"|"source": {[^{}]*"type": "(base64|url|file)"', sent
        ):
            in_result = 'tool_result"' in sent and '"container_upload"' not in sent
            expected = (
                "left out" if in_result else "takes only text|an image must be|send (its|the file's) text"
            )
            assert re.search(expected, str(got)), sent
        elif re.search(CLAUDES_OWN_TOOL, sent):
            assert "input_schema" in str(got), sent
        else:
            assert isinstance(got, str), f"{got}: {sent}"
            assert "<encrypted_" not in got
            assert_texts_are_kept(sent, got, "text", "thinking", "context", "stdout", "tool_name")


def test_every_anthropic_tool_is_shown_left_out_or_refused():
    for [tool] in (each for sdk in SDK_MESSAGES[::2] for each in examples(sdk["tools"], "tools")):
        tool = tool | {"name": "mine"} if "input_schema" in tool else tool
        if re.search(CLAUDES_OWN_TOOL, json.dumps(tool)):
            assert "input_schema" in str(refusal(read_message, tools=[tool]))
        else:
            assert len(read_message(tools=[tool]).tools) == (
                "input_schema" in tool or tool["type"] in TYPED_TOOLS
            )


@pytest.mark.parametrize("name", ["system", "thinking", "output_config", "tool_choice"])
def test_every_form_of_an_anthropic_option_is_taken(name):
    for value in (each for sdk in SDK_MESSAGES for each in examples(sdk[name], name)):
        value = json.loads(json.dumps(value).replace("<name>", "mine"))
        assert isinstance(outcome(read_message, name, value), str), value


def user(*blocks):
    return {"messages": [{"role": "user", "content": [*blocks]}]}


@pytest.mark.parametrize(
    ("read", "fields", "message"),
    [
        (read_chat, {"temperature": "hot"}, "temperature must be a number"),
        (read_chat, {"top_logprobs": 129}, "top_logprobs must be at most 128"),
        (read_chat, {"messages": [{}]}, "messages.0.role is required"),
        (read_chat, {"messages": [5]}, "messages.0 must be an object"),
        (read_chat, {"truncation_side": "up"}, "truncation_side must be 'left' or 'right'"),
        (read_chat, {"logit_bias": {"a\n": 1}}, "logit_bias.'a\\n' must be keyed by a whole number"),
        (read_message, user({"type": "text", "text": 5}), "messages.0.content.0.text must be a string"),
        (read_message, user({"type": "text"}), "messages.0.content.0.text is required"),
        (read_message, user({}), "messages.0.content.0 must be an object with a type"),
        (read_message, user({"type": "tool_use", "id": "a"}), "messages.0.content.0.name is required"),
        (read_message, user({"type": "video"}), "messages.0.content.0 has the type 'video', which is not"),
    ],
)
def test_an_error_says_where_and_what(read, fields, message):
    assert str(refusal(read, **fields)).startswith(message)


@pytest.mark.parametrize(
    ("read", "kind"),
    [(read_completion, Completion), (read_chat, ChatCompletion), (read_message, messages_api._Body)],
)
def test_no_error_has_pydantics_words(read, kind):
    wrong = ["a", -1, 1e30, True, {}, {"type": 1}, {"type": "a"}, {"role": "user", "content": [{"type": []}]}]
    for name in kind.model_fields:
        for value in (*wrong, *([each] for each in wrong)):
            if not isinstance(got := outcome(read, name, value), str):
                assert not re.search(
                    r"Input|should|Field|Value error|lambda|\w\[|\b_[A-Z]|not valid", str(got)
                )
