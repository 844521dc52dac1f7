"""The requests that a chaos run repeats, and the adapters that they use."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg.bench.pictures import chat_about, photograph
from disagg.bench.random_adapters import EMBEDDING, projections, write_adapter
from disagg.checkpoint.config import Config
from disagg.checkpoint.tokenizer_files import vocabulary_file
from disagg.checkpoint.vision import find_vision

_DISTINCT_REQUESTS = 12
_RANK = 8
_PICTURE = 320, 240
_LOOK_UP = {"name": "look_up", "parameters": {"type": "object", "properties": {"query": {"type": "string"}}}}
_CALL = {"tools": [{"type": "function", "function": _LOOK_UP}], "tool_choice": "required"}
_TEMPLATE = "{{ tools | tojson }}{% for message in messages %}{{ message.content }}\n{% endfor %}"

Request = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """What the clients of a chaos run send, and what the server needs for it."""

    requests: list[Request]  # the fields of each request's body
    swapped: list[Path]  # two adapters that an extra client keeps loading and unloading, or none
    swapper_request: Request  # what that client asks of each of them
    flags: list[str]  # for `disagg serve`


def make_workload(model: Path, scratch: Path, *, has_weights: bool, adapters: bool) -> Workload:
    """Returns a mix of all the kinds of request that the model can take. Adapters are written to `scratch`.

    Every other request is sampled. A quarter are tool calls, and a quarter show a picture. Two thirds go to
    one of two adapters.
    """
    config, rng = Config(model), random.Random(0)
    tokens = range(config.size("vocab_size"))
    has_tokenizer = bool(vocabulary_file(model))
    has_images = has_tokenizer and bool(find_vision(config))
    flags = ["--chat-template", _TEMPLATE, "--tool-call-parser", "hermes"]
    if has_images:
        # SmolVLM would cut each picture into 13 squares. A cache of pictures that kept filling up would
        # look like a leak.
        flags += [
            "--mm-processor-kwargs",
            '{"do_image_splitting": false}',
            "--mm-processor-cache-gb",
            "0.004",
        ]

    requests: list[Request] = []
    for number in range(_DISTINCT_REQUESTS):
        request: Request = {"max_tokens": rng.randint(32, 160)}
        if number % 2:
            request |= {"temperature": 1, "top_p": 0.9, "seed": number}
        if number % 4 == 0 and has_tokenizer:
            request |= {"messages": [{"role": "user", "content": f"Look up {rng.random()}."}], **_CALL}
        elif number % 4 == 1 and has_images:
            request["messages"] = chat_about(photograph(*_PICTURE, seed=number), "What is this?")
        else:
            request["prompt"] = rng.choices(tokens, k=rng.randint(16, 320))
        if number % 3 and adapters:
            request["model"] = f"adapter-{number % 3}"
        requests.append(request)

    swapped = []
    if adapters:
        # Every model has an embedding, also one that is quantized or has only a config.
        shapes = projections(model) if has_weights else {}
        shapes[EMBEDDING] = config.size("hidden_size"), len(tokens)
        first, second, *swapped = (
            write_adapter(scratch / f"adapter-{seed}", shapes, _RANK, seed) for seed in range(1, 5)
        )
        # Three adapters are in use at a time, so with two slots they evict each other.
        flags += ["--max-lora-rank", str(_RANK), "--max-loras", "2"]
        flags += ["--lora-modules", *(f"{folder.name}={folder}" for folder in (first, second))]
    return Workload(requests, swapped, {"prompt": rng.choices(tokens, k=80), "max_tokens": 32}, flags)


def has_image(request: Request) -> bool:
    return any(isinstance(message["content"], list) for message in request.get("messages", ()))
