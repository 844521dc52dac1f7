"""A seeded random search for heavy requests, over combinations of a request's fields.

A case gives each field one of its levels. The server refuses most combinations of high levels, and a refusal
is cheap. So a refused case is sent again with one field lowered, until the server accepts it. The measurement
then covers a request close to the largest that the server accepts, and all the refusals before it.
"""

import random
import time
from typing import Any

from disagg.bench.isolation.loads import AMBIGUOUS_GRAMMAR, VOCABULARY, filler, random_prompt
from disagg.bench.isolation.sender import CHAT, COMPLETIONS, Json, Load, Sent, send

_SECONDS = 4.0  # a case's client hangs up after this long
_MAX_PROMPT_TOKENS = 1 << 20  # more prompt tokens would fit in no request body, and are slow to generate
_REFUSALS = {"400", "413"}

# Each field's levels, from the cheapest to its limit.
LEVELS: dict[str, list[Any]] = {
    "n": [1, 8, 32, 128],
    "prompts": [1, 5, 32, 256, 1024],
    "prompt_tokens": [8, 500, 4000, 30_000],
    "max_tokens": [16, 200, 2000],
    "bias": [0, 1024, VOCABULARY],
    "allowed": [0, 1024, VOCABULARY],
    "bad_words": [0, 16, 256],
    "echo": [False, True],
    "logprobs": [None, 0, 20, 128],
    "stops": [0, 4, 64],
    "stop_tokens": [0, 1024],
    "penalty": [0, 1],
    "grammar": [None, "schema", "enum", "ambiguous"],
    "tools": [0, 8, 1024],
    "stream": [False, True],
}
_GRAMMARS: dict[str | None, Json | None] = {
    None: None,
    "schema": {"json": {"type": "array", "items": {"type": "string"}, "minItems": 1000}},
    "enum": {"json": {"type": "array", "items": {"enum": [f"value {k}" for k in range(20_000)]}}},
    "ambiguous": {"grammar": AMBIGUOUS_GRAMMAR},
}

Case = dict[str, Any]  # each field's level


def draw_case(rng: random.Random) -> Case:
    """Returns a case in which about half of the fields are at their limits, and the rest at their lowest."""
    case = {name: levels[-1] if rng.random() < 0.5 else levels[0] for name, levels in LEVELS.items()}
    case["n"] = rng.choice([1, 128, 128, 128])
    case["grammar"] = case["grammar"] and rng.choice(LEVELS["grammar"][1:])
    if case["prompts"] > 1:  # only a chat has tools, and it has one prompt
        case["tools"] = 0
    while case["prompts"] * case["prompt_tokens"] > _MAX_PROMPT_TOKENS:
        case |= lowered({name: case[name] for name in ("prompts", "prompt_tokens")}, rng)
    return case


def raised(case: Case) -> list[str]:
    """Returns the fields that are above their lowest levels."""
    return [name for name, level in case.items() if level != LEVELS[name][0]]


def lowered(case: Case, rng: random.Random) -> Case:
    """Returns the case with one random field a level lower. Fields at higher levels are chosen more often."""
    heights = [LEVELS[name].index(level) for name, level in case.items()]
    [(name, height)] = rng.choices(list(zip(case, heights, strict=True)), [each**2 for each in heights])
    return case | {name: LEVELS[name][height - 1]}


def load_of(case: Case) -> Load:
    body = {name: case[name] for name in ("n", "max_tokens", "echo", "stream")} | {
        "logit_bias": dict.fromkeys(range(case["bias"]), 1),
        "allowed_token_ids": list(range(case["allowed"])) or None,
        "bad_words": [f"{number} " + "q7" * (number % 126) for number in range(case["bad_words"])],
        "stop": ["a" * 1022 + f"{number:02}" for number in range(case["stops"])],
        "stop_token_ids": list(range(VOCABULARY - case["stop_tokens"], VOCABULARY)),
        "frequency_penalty": case["penalty"],
        "structured_outputs": _GRAMMARS[case["grammar"]],
        "ignore_eos": True,
    }
    if not case["tools"]:
        body["prompt"] = [random_prompt(case["prompt_tokens"]) for _ in range(case["prompts"])]
        return Load(body | {"logprobs": case["logprobs"]}, path=COMPLETIONS, hangs_up_after=_SECONDS)
    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    body |= {
        "messages": [{"role": "assistant", "content": filler(2 * case["prompt_tokens"])}],
        "tools": [{"function": {"name": f"f{k}", "parameters": schema}} for k in range(case["tools"])],
        "tool_choice": "auto" if case["grammar"] else "required",
        "logprobs": case["logprobs"] is not None,
        "top_logprobs": case["logprobs"],
    }
    return Load(body, path=CHAT, hangs_up_after=_SECONDS)


def send_case(url: str, seed: int) -> Sent:
    """Sends the case that this seed draws, and lowers it until the server accepts it."""
    rng, began = random.Random(seed), time.perf_counter()
    case = draw_case(rng)
    outcomes = (sent := send(url, load_of(case))).outcomes
    while sent.outcomes.keys() <= _REFUSALS and raised(case):
        case = lowered(case, rng)
        sent = send(url, load_of(case))
        outcomes += sent.outcomes
    label = " ".join(f"{name}={case[name]}" for name in raised(case))
    return Sent(outcomes, time.perf_counter() - began, label)
