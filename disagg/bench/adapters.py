"""`disagg bench adapters`: how much of the base model's speed a server keeps with LoRA adapters."""

import asyncio
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Annotated, NamedTuple

import uvloop
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from disagg.bench.presets import SMOLLM
from disagg.bench.random_adapters import PROJECTIONS, projections, write_adapter
from disagg.bench.serve.client import Client, open_session
from disagg.bench.spawn import spawn
from disagg.checkpoint.hub import fetch
from disagg.errors import DisaggError

_BASE = "base"  # the name under which the model is served
_SHORT_PROMPT = 16
_VOCABULARY = 256  # prompts take their tokens from below this, which every model has


class _Load(NamedTuple):
    """Requests that are sent at once."""

    title: str
    requests: int
    prompt_tokens: int
    max_tokens: int
    counted: int  # the tokens of each request that count towards the rate


def command(
    model: Annotated[str, Argument(help="An unquantized model: a folder, or a name on the hub.")] = SMOLLM,
    adapters: Annotated[int, Option(min=1, help="The number of adapters that share the streams.")] = 8,
    rank: Annotated[int, Option(min=1, help="The rank of each adapter.")] = 16,
    streams: Annotated[int, Option(min=1, help="The number of answers that stream at once.")] = 16,
    max_tokens: Annotated[int, Option(min=1, help="The number of tokens in each answer.")] = 256,
    prompt_tokens: Annotated[int, Option(min=1, help="The length of the prompt that is timed.")] = 1024,
    repeats: Annotated[int, Option(min=1, help="The number of turns that each side gets.")] = 5,
) -> None:
    """Compare a server's tokens per second with LoRA adapters and without them."""
    loads = [
        _Load(f"{streams} streams over {adapters} adapters", streams, _SHORT_PROMPT, max_tokens, max_tokens),
        _Load("One stream", 1, _SHORT_PROMPT, max_tokens, max_tokens),
        _Load(f"A prompt of {prompt_tokens} tokens", 1, prompt_tokens, 1, prompt_tokens),
    ]
    shapes, names = projections(fetch(model)), [f"adapter-{number}" for number in range(adapters)]
    if not shapes:
        raise DisaggError(f"{model} has no unquantized matrix named any of {', '.join(PROJECTIONS)}")
    table = Table("Tokens/s", "Base", f"With rank {rank}", "Ratio", "Range")
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(names):
            write_adapter(Path(folder, name), shapes, rank, seed)
        flags = ["--served-model-name", _BASE, "--speculative-config", "off", "--max-lora-rank", rank]
        modules = [f"{name}={Path(folder, name)}" for name in names]
        with spawn("serve", model, *flags, "--max-loras", adapters, "--lora-modules", *modules) as server:
            for load in loads:
                base, adapted = uvloop.run(_take_turns(server.url, load, names, repeats))
                ratios = [ours / plain for plain, ours in zip(base, adapted, strict=True)]
                rates = (f"{statistics.median(each):.0f}" for each in (base, adapted))
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                table.add_row(load.title, *rates, f"{statistics.median(ratios):.2f}", spread)
            if failures := server.status()["handoff_failures"]:
                raise DisaggError(f"{failures} hand-offs failed")
    Console().print(table)


async def _take_turns(
    url: str, load: _Load, adapters: list[str], repeats: int
) -> tuple[list[float], list[float]]:
    """Returns each repeat's tokens per second, for the base and for the adapters.

    Both get the same prompts, and the side that goes first alternates. One extra repeat warms up.
    """
    base: list[float] = []
    adapted: list[float] = []
    sides = [([_BASE], base), (adapters, adapted)]
    async with open_session(None) as session:
        for _ in range(repeats + 1):
            prompts: list[list[int]] = []
            for models, rates in sides:
                client = Client(session, url, _BASE, _VOCABULARY)  # each `Client` has a cache salt of its own
                prompts = prompts or [client.random_prompt(load.prompt_tokens) for _ in range(load.requests)]
                rates.append(await _rate(client, load, prompts, models))
            sides.reverse()
    return base[1:], adapted[1:]


async def _rate(client: Client, load: _Load, prompts: list[list[int]], models: list[str]) -> float:
    """Sends the prompts at once, to the models in turn, and returns the tokens per second until all end."""
    began = client.now()
    requests = enumerate(zip(prompts, itertools.cycle(models)))
    await asyncio.gather(
        *(client.ask(lane, load.max_tokens, prompt=prompt, model=model) for lane, (prompt, model) in requests)
    )
    seconds = client.now() - began
    for stream in client.streams:
        if stream.error or len(stream.times) != load.max_tokens:
            raise DisaggError(
                stream.error or f"an answer had {len(stream.times)} of {load.max_tokens} tokens"
            )
    return load.requests * load.counted / seconds
