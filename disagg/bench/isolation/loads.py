"""The named heavy loads. Each has hurt other clients, or resembles a load that has."""

import random
from collections.abc import Callable
from typing import Any

from disagg.bench.isolation.sender import CHAT, Json, Load, Sent, send

VOCABULARY = 49152
AMBIGUOUS_GRAMMAR = "start: a\na: a a | /[a-z ]/"
_LARGEST_TEXT = (4 << 20) - 100


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(100, VOCABULARY), k=tokens)


def filler(size: int) -> str:
    return ("the quick brown fox, 12 times. " * (size // 31 + 1))[:size]


def _echoed(tokens: int, **fields: Any) -> Load:
    return Load({"prompt": random_prompt(tokens), "echo": True, "logprobs": 20, "max_tokens": 1, **fields})


def _biased(prompts: int) -> Load:
    return Load({"prompt": ["Hello"] * prompts, "logit_bias": dict.fromkeys(range(VOCABULARY), 1)})


def _stopped(length: int) -> Load:
    """Returns a load with 64 long stop strings, whose answer keeps matching the start of them all.

    The answer is one letter over and over, and every stop string begins with a run of that letter.
    """
    stops = ["a" * (length - 2) + f"{number:02}" for number in range(64)]
    return Load({"prompt": "a", "max_tokens": 2 * length, "logit_bias": {81: 100}, "stop": stops})


_STREAM = {"prompt": "Hello", "stream": True, "ignore_eos": True}
# Each request of this load is as small as a bystander's, so the bystander's must queue behind them.
CROWD = "1,500 streams"
# The loads that scale: each function takes a factor for the size. A load that the server refuses is followed
# by the largest of its kind that the server accepts.
SCALED: dict[str, Callable[[int], Load]] = {
    "30,000 tokens echoed with 20 logprobs": lambda x: _echoed(30_000 * x),
    "4,000 of them, streamed 128 times": lambda x: _echoed(4000 * x, n=128, stream=True),
    "4,000 of them, streamed 36 times": lambda x: _echoed(4000 * x, n=36, stream=True),
    "4,000 of them, 36 times in one reply": lambda x: _echoed(4000 * x, n=36),
    "20,000 tokens echoed with 128 logprobs": lambda x: _echoed(20_000 * x, logprobs=128),
    "128 streams with 128 logprobs": lambda x: Load(
        _STREAM | {"n": 128, "logprobs": 128, "max_tokens": 100 * x}
    ),
    "64 prompts with every token biased": lambda x: _biased(64 * x),
    "5 prompts with every token biased": lambda x: _biased(5 * x),
    "8 prompts of 4 MiB": lambda x: Load({"prompt": filler(_LARGEST_TEXT * x)}, clients=8),
    "4 MiB to /tokenize": lambda x: Load({"prompt": filler(_LARGEST_TEXT * x)}, path="/tokenize"),
    "1.5 MiB to /tokenize": lambda x: Load({"prompt": filler(x * 3 << 19)}, path="/tokenize"),
    "64 stop strings of 1,024 characters": lambda x: _stopped(1024 * x),
    "200 half-sent bodies of 4 MiB": lambda x: Load(
        {"prompt": filler(_LARGEST_TEXT)}, 200 * x, sent_share=0.5
    ),
    "256 prompts in one request": lambda x: Load({"prompt": [random_prompt(256) for _ in range(256 * x)]}),
    "1,024 prompts with 4 samples each": lambda x: Load(
        {"prompt": [random_prompt(32) for _ in range(1024 * x)], "n": 4, "logprobs": 128, "max_tokens": 4}
    ),
    CROWD: lambda x: Load(_STREAM, clients=1500 * x),
    "128 samples that nobody reads": lambda x: Load(
        _STREAM | {"n": 128, "max_tokens": 2000 * x}, reads=False
    ),
}


def _grammar(text: str, **fields: Any) -> Json:
    return {"prompt": "a", "max_tokens": 200, "structured_outputs": {"grammar": text}, **fields}


def _slow_to_compile() -> Load:
    """Returns a load of 40 grammars that are slow to compile. Each is new, so that no cache has it."""
    grammars = (
        f'start: "{random.random()}" | T\nT: /(.*a.{{{length}}})+/ & ~/(.*b.{{{length}}})+/ & /.*c.{{40}}/\n'
        if length % 2
        else f'start: "{random.random()}" | {" ".join(f"T{k}" for k in range(3000))}\n'
        + "".join(f"T{k}: /\\w{{{k + 1}}}x{length}/\n" for k in range(3000))
        for length in range(30, 70)
    )
    return Load([*map(_grammar, grammars)], hangs_up_after=1)


def _chat(content: str = "Hi", role: str = "user", **fields: Any) -> Json:
    return {"messages": [{"role": role, "content": content}], **fields}


def _nested_references() -> Load:
    schema = {
        "type": "object",
        "properties": {f"p{number}": {"$ref": "#/$defs/any"} for number in range(300)},
        "$defs": {
            "any": {"anyOf": [{"$ref": "#/$defs/name"}] * 120},
            "name": {"enum": [f"v{number}" for number in range(2500)]},
        },
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    return Load(_chat(tools=[tool], tool_choice="required", max_tokens=16), 4, CHAT)


def _large_variables(item: Json, count: int) -> Load:
    variables = {"unused": [item] * count}
    body = _chat(chat_template_kwargs=variables, stream=True, ignore_eos=True, max_tokens=30_000)
    return Load(body, 12, CHAT, hangs_up_after=10)


def _ending_early() -> Load:
    """Returns a load of 2,048 samples, of which a few end at once: one draw in 250 is a stop token."""
    body = {"prompt": [random_prompt(4) for _ in range(16)], "n": 128, "max_tokens": 2000, "seed": 0}
    return Load(body | {"stop_token_ids": list(range(1000, 1200))}, hangs_up_after=6)


def _biased_samples(max_tokens: int) -> Load:
    body = {"prompt": "Hello", "n": 128, "max_tokens": max_tokens, "ignore_eos": True}
    return Load(body | {"logit_bias": dict.fromkeys(range(VOCABULARY), 1)}, hangs_up_after=8)


def _echoed_chat(n: int) -> Load:
    fields = {"echo": True, "truncate_prompt_tokens": 8, "n": n, "max_tokens": 1}
    return Load(_chat(" " * 3_900_000 + "a", "assistant", **fields), path=CHAT)


# While this load runs, the benchmark drains the decode worker.
DRAINED = "every token biased, under a drain"
# The loads that are sent at one size only.
FIXED: dict[str, Callable[[], Load]] = {
    "a grammar whose mask takes gigabytes": lambda: Load(
        _grammar('start: ("x"|"y") L{100000}\nL: /a{10000}/')
    ),
    "40 grammars that are slow to compile": _slow_to_compile,
    "an ambiguous grammar, 128 times": lambda: Load(
        _grammar(AMBIGUOUS_GRAMMAR, n=128, max_tokens=2000, min_tokens=2000), hangs_up_after=6
    ),
    "4 tools whose references multiply": _nested_references,
    "12 streams with 4 MiB of variables": lambda: _large_variables({}, _LARGEST_TEXT // 3 - 100),
    "12 streams with 260,000 variables": lambda: _large_variables({"key": "value"}, 260_000),
    "2,048 samples, of which some end early": _ending_early,
    "128 samples with every token biased": lambda: _biased_samples(16),
    DRAINED: lambda: _biased_samples(2000),
    "a chat of 3.9 MB echoed 128 times": lambda: _echoed_chat(128),
    "a chat of 3.9 MB echoed 32 times": lambda: _echoed_chat(32),
}


def send_named(url: str, name: str, factor: int) -> Sent:
    """Builds the load with this name, and sends it."""
    return send(url, SCALED[name](factor) if name in SCALED else FIXED[name]())
