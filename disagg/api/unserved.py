"""The request fields that a route does not serve: which are ignored, and which are refused with a remedy."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

log = logging.getLogger(__name__)

MAX_LOGGED = 256  # max names of ignored fields that one front end ever logs
_MAX_NAME = 64  # max characters of a field's name in the log

# Fields of the SDKs and of vLLM that cannot change the answer here.
IGNORED = {
    # Accounts, billing and where a hosted service runs
    *("user", "metadata", "client_metadata", "store", "safety_identifier", "request_id", "session_id"),
    *("service_tier", "speed", "inference_geo", "billing_policy", "access_programs", "storage_routing"),
    *("diagnostics", "server_timeout_minutes", "background_options"),
    # Prefix caching is automatic, and a `prediction` is only a draft, which changes no token.
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "prediction"),
    # Options of things that never happen here: refusals by policy, hosted tools, drawing, beam search
    *("fallbacks", "fallback_credit_token", "max_tool_calls", "image", "length_penalty", "early_stopping"),
    # vLLM's options for media. Every route that takes images serves `mm_processor_kwargs`.
    *("media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs"),
    "context_management",  # allows a server to shorten the history, which this server never does
    "verbosity",  # a hint that only OpenAI's models were trained on
    *("parallel_tool_calls", "include_reasoning", "stream_interval", "guided_decoding_backend"),
    # How vLLM's engine passes results to its front end. Clients of /inference/v1/generate send these.
    *("output_kind", "flat_logprobs", "skip_clone", "output_text_buffer_length", "skip_reading_prefix_cache"),
    *("token_offsets", "parse_context", "reasoning_parser_kwargs"),
}


class Refusal(NamedTuple):
    """How a field is refused: the remedy that the client is told, and the values that are still accepted."""

    remedy: str
    harmless: tuple[object, ...] = ()  # values that do not change the answer


_TEXT_ONLY = "the server writes only text"
_HOSTED = "the server runs no tools: give the model your own, in tools"
_BEST = "ask for n answers with logprobs, and choose among them"
_IMAGES = "send images in the messages of /v1/chat/completions, where return_token_ids gives the ids"
_TRANSFER = "the server moves caches between its workers by itself, so leave it out"

# Fields that would change the answer. Each is refused by every route that does not serve it.
REFUSED = {
    # OpenAI's
    "audio": Refusal(_TEXT_ONLY + ", so leave it out"),
    "modalities": Refusal(_TEXT_ONLY + ', so set it to ["text"]', (["text"],)),
    "best_of": Refusal(_BEST, (1,)),
    "functions": Refusal("use tools", ([],)),
    "function_call": Refusal("use tool_choice", ("none", "auto")),
    "moderation": Refusal("the server has no moderation model, so check the text before and after"),
    "suffix": Refusal("write the model's fill-in-the-middle tokens into the prompt", ("",)),
    "web_search_options": Refusal(_HOSTED),
    # Anthropic's
    "compaction": Refusal("ask for a summary in a message of your own"),
    "container": Refusal(_HOSTED),
    "mcp_servers": Refusal(_HOSTED, ([],)),
    "resumption": Refusal("to continue an answer, send it as the last message", ({"type": "disabled"},)),
    "thread": Refusal("the server stores no conversations, so send the whole history"),
    # vLLM's, present and past
    **{
        f"guided_{name}": Refusal(f"use structured_outputs.{name}")
        for name in ("json", "regex", "choice", "grammar", "whitespace_pattern")
    },
    "structural_tag": Refusal("use structured_outputs.grammar"),
    "chat_template": Refusal("start the server with --chat-template"),
    "ec_transfer_params": Refusal(_TRANSFER, ({},)),
    "kv_transfer_params": Refusal(_TRANSFER, ({},)),
    "logits_processors": Refusal("use logit_bias, bad_words or structured_outputs", ([],)),
    "logprob_token_ids": Refusal("use logprobs, or score a prompt with prompt_logprobs", ([],)),
    "previous_input_messages": Refusal("send the whole history as input", ([],)),
    "enable_response_messages": Refusal("read the answer from output", (False,)),
    "prompt_embeds": Refusal("send the prompt as text or token ids"),
    "repetition_detection": Refusal("use repetition_penalty and max_tokens"),
    "return_token_offsets": Refusal("use return_token_ids", (False,)),
    "routed_experts_prompt_start": Refusal("the server does not report experts, so leave it out", (0,)),
    "use_beam_search": Refusal(_BEST, (False,)),
    "vllm_xargs": Refusal("the server has no plugins, so leave it out", ({},)),
    "watermarking": Refusal("the server cannot watermark, so leave it out", (False,)),
    # vLLM's, for /inference/v1/generate and its sampling_params
    **dict.fromkeys(("features", "content_parts", "encode_media_fragment"), Refusal(_IMAGES, ([],))),
    "return_prompt_features": Refusal(_IMAGES, (False,)),
    "reasoning_ended": Refusal("a grammar applies from the first token, so leave it out", (True,)),
    "extra_args": Refusal("the server has no plugins, so leave it out", ({},)),
    **dict.fromkeys(("prompt_logprob_token_ids", "prompt_logprob_start"), Refusal("use prompt_logprobs")),
    "trace_decode_token_ids": Refusal("add the tokens to the prompt, and score them with prompt_logprobs"),
    # SGLang's, llama.cpp's and Ollama's
    "regex": Refusal("use structured_outputs.regex"),
    "json_schema": Refusal("use response_format"),
    **dict.fromkeys(("ebnf", "grammar"), Refusal("use structured_outputs.grammar", ("",))),
    "repeat_penalty": Refusal("use repetition_penalty", (1,)),
    "n_predict": Refusal("use max_tokens", (-1,)),
    "think": Refusal("use enable_thinking"),
    # Fields of one API that a client has sent to another
    "tools": Refusal("send a chat to /v1/chat/completions", ([],)),
    "tool_choice": Refusal("send a chat to /v1/chat/completions", ("none", "auto")),
    "top_logprobs": Refusal("use logprobs", (0,)),
    "prompt": Refusal("write the prompt into the messages, or send it to /v1/completions"),
    "input": Refusal("send it to /v1/responses"),
    "text": Refusal("use response_format"),
    "stop_sequences": Refusal("use stop", ([],)),
    **dict.fromkeys(("system", "instructions"), Refusal("send it as a system message", ("",))),
    **dict.fromkeys(("output_config", "output_format"), Refusal("use response_format and reasoning_effort")),
    **dict.fromkeys(
        ("max_completion_tokens", "max_output_tokens", "max_new_tokens"), Refusal("use max_tokens")
    ),
    **dict.fromkeys(("previous_response_id", "conversation"), Refusal("send the whole history")),
}

_logged: set[str] = set()


def log_ignored(names: Iterable[str]) -> None:
    """Logs each ignored field's name, the first time that a request has it."""
    for name in names:
        if len(_logged) >= MAX_LOGGED:
            return
        if (short := name[:_MAX_NAME]) not in _logged:
            _logged.add(short)
            if name in IGNORED:
                log.info("ignoring the request field %r, which cannot change an answer", short)
            else:
                log.warning("ignoring the request field %r, which this route does not know", short)
