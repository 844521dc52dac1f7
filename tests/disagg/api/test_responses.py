"""What requests mean, and the shape of what comes back."""

import dataclasses

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from disagg.protocol.sampling_params import SamplingParams
from tests.disagg.api.served import until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def test_a_list_of_prompts_gives_n_choices_each(server, tokenizer):
    server.ask(COMPLETE, {"prompt": "One"})
    answer = server.worker.answer
    body = {"prompt": ["One two", "Three"], "n": 2, "max_tokens": len(answer), "return_token_ids": True}
    response = Completion.model_validate(server.ask(COMPLETE, body)[1])
    prompts = [tokenizer.encode(text) for text in ["One two", "One two", "Three", "Three"]]
    assert [(one.index, one.prompt_token_ids) for one in response.choices] == list(enumerate(prompts))
    assert all((one.text, one.token_ids) == ("Hello 🦩 world", answer) for one in response.choices)
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (3, 4 * len(answer))
    assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (3 + 4 * len(answer), 1)


@pytest.mark.parametrize(
    ("prompt", "expected"), [([5, 6], [[5, 6]]), ([[5], [6, 7]], [[5], [6, 7]]), (["1", "2"], [[33], [34]])]
)
def test_the_forms_of_a_prompt(server, prompt, expected):
    assert server.ask(COMPLETE, {"prompt": prompt})[0] == 200
    assert [generation.prompt for generation in server.submitted] == expected


def test_a_stream_adds_up_to_the_whole_response(server):
    body = {"prompt": ["a b", "c"], "n": 2, "echo": True, "logprobs": 2, "return_token_ids": True}
    _, whole = server.ask(COMPLETE, body)
    options = {"include_usage": True, "continuous_usage_stats": True}
    _, [*events, last] = server.ask(COMPLETE, body | {"stream": True, "stream_options": options})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    for choice in whole["choices"]:
        own = [event for event in events if event["choices"][0]["index"] == choice["index"]]
        parts = [event["choices"][0] for event in own]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
        assert [part["finish_reason"] for part in parts] == [None] * 15 + ["length"]
        assert [event["usage"]["completion_tokens"] for event in own] == list(range(1, 17))
        for name, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][name]] == values


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(server, max_tokens):
    _, response = server.ask(
        COMPLETE, {"prompt": "a cat", "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    )
    [choice], count = response["choices"], 2 + max_tokens
    assert choice["text"] == "a cat" + "Hello" * max_tokens
    assert response["usage"]["completion_tokens"] == max_tokens
    assert choice["logprobs"] == {
        "tokens": ["a", " cat", "Hello"][:count],
        "text_offset": [0, 1, 5][:count],
        "token_logprobs": [None, -1.0, -0.5][:count],
        "top_logprobs": [None, {" cat": -1.0}, {"8": -0.25, "Hello": -0.5}][:count],
    }


def test_a_chat_and_its_logprobs(server, tokenizer):
    body = {"messages": HI, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    body["max_tokens"] = len(server.worker.answer)
    response = ChatCompletion.model_validate(server.ask(CHAT, body)[1])
    [choice] = response.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello 🦩 world")
    assert response.prompt_token_ids == tokenizer.encode_chat(HI)
    assert (
        bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "Hello 🦩 world"
    )
    top = choice.logprobs.content[0].top_logprobs
    assert [(entry.token, entry.logprob) for entry in top] == [("8", -0.25), ("9", -9999.0)]

    chunks = [
        ChatCompletionChunk.model_validate(event) for event in server.ask(CHAT, body | {"stream": True})[1]
    ]
    assert chunks[0].prompt_token_ids == response.prompt_token_ids
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Hello 🦩 world"
    assert [chunk.choices[0].logprobs.content[0] for chunk in chunks] == choice.logprobs.content


def test_content_parts_and_template_variables(server, tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}]
    server.ask(CHAT, {"messages": messages, "chat_template_kwargs": {"add_generation_prompt": False}})
    server.ask(CHAT, {"messages": messages, "continue_final_message": True, "add_generation_prompt": False})
    closed, continued = (tokenizer.decode(one.prompt, False) for one in server.submitted)
    assert continued == "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n"
    assert closed == continued + "<|im_end|>\n"


def test_every_sampling_field_reaches_the_router(server):
    fields = {"n": 2, "max_tokens": 5, "min_tokens": 1, "temperature": 0.5, "top_p": 0.9, "top_k": 3}
    fields |= {"min_p": 0.1, "seed": 7, "presence_penalty": 0.1, "frequency_penalty": 0.2, "stop": ["x"]}
    fields |= {"repetition_penalty": 1.1, "logit_bias": {5: -3.0}, "stop_token_ids": [9], "ignore_eos": True}
    fields |= {
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "cache_salt": "s",
        "logprobs": 1,
    }
    fields |= {"allowed_token_ids": [5, 6], "bad_words": ["y"], "spaces_between_special_tokens": False}
    fields |= {"truncate_prompt_tokens": 9, "truncation_side": "right", "prompt_logprobs": 2, "priority": 3}
    server.ask(COMPLETE, {"prompt": "a", "echo": True, **fields})
    assert dataclasses.asdict(server.submitted[0].params) == fields | {
        "detokenize": True,
        "structured_outputs": None,
        "thinking_token_budget": None,
        "reasoning_limit": None,
        "adapter": "",
        "logprobs_mode": "raw_logprobs",
    }


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (COMPLETE, {"prompt": "a"}, {"max_tokens": 16}),
        (COMPLETE, {"prompt": [5] * 2045, "top_k": None}, {"max_tokens": 3}),
        (COMPLETE, {"prompt": "a", "temperature": 0, "top_k": -1}, {"temperature": 0, "top_k": -1}),
        (CHAT, {"messages": HI, "stop": "."}, {"max_tokens": 30, "stop": ["."]}),
        (CHAT, {"messages": HI, "max_tokens": 40, "max_completion_tokens": 50}, {"max_tokens": 50}),
    ],
)
def test_the_models_generation_config_fills_in_what_is_left_out(server, path, body, expected):
    server.frontend.facts.sampling_defaults.update(temperature=0.6, top_k=20, max_tokens=30)
    server.ask(path, body)
    assert server.submitted[0].params == SamplingParams(**{"temperature": 0.6, "top_k": 20} | expected)


def test_fields_that_ask_for_nothing_are_accepted(server):
    body = {
        "user": "u",
        "best_of": 1,
        "response_format": {"type": "text"},
        "tools": [],
        "tool_choice": "auto",
    }
    body |= {
        "seed": None,
        "stream_options": None,
        "anything": None,
        "echo": False,
        "stop": "",
        "model": "tiny",
    }
    assert server.ask(CHAT, {"messages": HI, **body})[0] == 200
    assert server.submitted[0].params == SamplingParams(max_tokens=None)


def test_tokenize_and_detokenize(server, tokenizer):
    _, text = server.ask("/tokenize", {"prompt": "a cat", "return_token_strs": True})
    assert text == {"count": 2, "max_model_len": 2048, "tokens": [81, 2644], "token_strs": ["a", "Ġcat"]}
    _, chat = server.ask("/tokenize", {"messages": HI})
    assert server.ask("/detokenize", {"tokens": chat["tokens"]})[1] == {"prompt": tokenizer.render_chat(HI)}


def test_models_and_health(server):
    [card] = server.ask("/v1/models")[1]["data"]
    assert (card["id"], card["max_model_len"]) == ("tiny", 2048)
    assert server.ask("/v1/models/tiny") == (200, card)
    assert server.ask("/health")[0] == 200
    server.worker.stop()
    until(lambda: server.ask("/health")[0] == 503)


def test_metrics(server):
    server.ask("/health")
    server.dispatcher.counters.handoff_failures = 5
    server.dispatcher.workers[0].usage.leases = 2
    for seconds in (0.01, 0.011, 1000):
        server.dispatcher.timings.token_gap.observe(seconds)
    families = text_string_to_metric_families(server.ask("/metrics")[1])
    samples = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    buckets = [
        samples["disagg_token_gap_seconds_bucket", bound] for bound in ("0.0075", "0.01", "75.0", "+Inf")
    ]
    assert buckets == [0, 1, 2, 3]
    assert samples["disagg_token_gap_seconds_sum",] == pytest.approx(1000.021)
    assert samples["disagg_handoff_failures_total",] == 5
    assert samples["disagg_worker_leases", "decode", "decode-0"] == 2
