"""The workloads of `disagg bench serve`.

All requests are greedy and streamed. Only the real-text workloads stop at the end-of-sequence token.
"""

import asyncio
import contextlib
import random
import uuid
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, pairwise
from typing import Any

from disagg.bench.serve.client import Answer, Client
from disagg.bench.serve.results import Load, Run, Settings, Stream, percentile, summarize
from disagg.bench.serve.texts import EDIT, OPEN
from disagg.bench.serve.trace import Arrival

GOOD_PERCENT = 90  # a rate counts as goodput if this percentage of its requests meets the targets

Ask = Callable[..., Awaitable[Answer]]

_WORDS = "time river stone light paper music green house north water glass field winter market bridge"


@dataclass
class Trial:
    """What a workload needs for one repeat on one server, and the `run` that it fills in.

    `seed` fixes the arrival times and the lengths, but never the prompts' tokens.
    """

    run: Run
    settings: Settings
    seed: int
    connect: Callable[[], Client]
    trace: list[Arrival] = field(default_factory=list)

    def record(self, streams: list[Stream], seconds: float | None = None) -> None:
        self.run.streams += streams
        self.run.metrics |= summarize(streams, seconds)


async def closed_loop(
    client: Client, lanes: int, lengths: Iterable[int], max_tokens: int, **fields: Any
) -> list[Stream]:
    """Sends a random prompt of each length from `lanes` clients, and returns the streams.

    Each client sends its next request as soon as its last has ended.
    """
    remaining = iter(lengths)

    async def lane(number: int) -> None:
        for length in remaining:
            await client.ask(number, max_tokens, prompt=client.random_prompt(length), **fields)

    await asyncio.gather(*map(lane, range(lanes)))
    return client.streams


async def _open_loop(client: Client, arrivals: list[Arrival], intruder: bool = False) -> list[Stream]:
    """Sends each request at its arrival time, however far behind the server is, and returns the streams."""
    async with asyncio.TaskGroup() as requests:
        for number, arrival in enumerate(arrivals):
            prompt = arrival.prompt or client.random_prompt(arrival.prompt_tokens or 0)
            await client.wait_until(arrival.at)
            requests.create_task(client.ask(number, arrival.max_tokens, intruder=intruder, prompt=prompt))
    return client.streams


async def _single(trial: Trial) -> None:
    trial.record(await closed_loop(trial.connect(), 1, [128], 128))


async def _batch(trial: Trial, **fields: Any) -> None:
    lanes = trial.settings.streams
    trial.record(await closed_loop(trial.connect(), lanes, [256] * 2 * lanes, 64, **fields))


async def _real_text(prompts: list[str], trial: Trial, *, batch: bool = False) -> None:
    """Sends the prompts one by one from one client, or with `batch` one prompt from each of many clients."""
    client = trial.connect()

    async def lane(number: int) -> None:
        for prompt in [prompts[number % len(prompts)]] if batch else prompts:
            messages = [{"role": "user", "content": prompt}]
            await client.ask(number, 160, messages=messages, ignore_eos=False, cache_salt=uuid.uuid4().hex)

    await asyncio.gather(*map(lane, range(trial.settings.streams if batch else 1)))
    trial.record(client.streams)


async def _schema(trial: Trial) -> None:
    """Runs the batch workload with a JSON schema, whose list is too long for any answer to finish."""
    fields = {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer"},
        "kind": {"enum": _WORDS.split()},
    }
    record = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    await _batch(trial, structured_outputs={"json": {"type": "array", "items": record, "minItems": 20}})


async def _interference(trial: Trial, *, edits: bool = False) -> None:
    """Runs four clients of short prompts, and disturbs them with a long prompt every four seconds.

    With `edits`, one client asks for the edits in turn instead. Those are soon cached, like an agent's.
    """
    client, seconds, length = trial.connect(), trial.settings.duration, trial.settings.long_prompt
    prompts = cycle(EDIT)

    async def ask(number: int) -> Answer:
        if edits:
            messages = [{"role": "user", "content": next(prompts)}]
            return await client.ask(number, 160, messages=messages, ignore_eos=False)
        return await client.ask(number, 256, prompt=client.random_prompt(64))

    async def lane(number: int) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (await ask(number)).stream.error:
                    pass

    times = [at for at in range(1, int(seconds) + 1, 4) if at < seconds]
    long = [Arrival(at=at, prompt_tokens=length, max_tokens=8) for at in times]
    await asyncio.gather(*map(lane, range(1 if edits else 4)), _open_loop(client, long, intruder=True))
    trial.record(client.streams, seconds)
    # A stream that is still stalled when the run ends has no gap recorded, yet its gap may be the worst.
    last = {stream.lane: stream for stream in client.streams if not stream.intruder}
    stalls = [1000 * (seconds - stream.times[-1]) for stream in last.values() if stream.times]
    if stalls:
        trial.run.metrics["worst_gap_ms"] = max(trial.run.metrics.get("worst_gap_ms", 0), *stalls)


async def _chat(trial: Trial) -> None:
    """Runs conversations of six turns, whose prompts are token ids.

    Text would not do: the answer of a model with random weights changes if decoded and tokenized again.
    """

    async def converse(client: Client, ask: Ask) -> None:
        history: list[int] = []
        for _ in range(6):
            history += client.random_prompt(64)
            answer = await ask(64, prompt=history, return_token_ids=True)
            if len(answer.token_ids) != len(answer.stream.times):
                answer.stream.error = answer.stream.error or "no token ids came back; use chat-text"
            history += answer.token_ids

    await _conversations(trial, converse)


async def _chat_text(trial: Trial) -> None:
    async def converse(client: Client, ask: Ask) -> None:
        messages = []
        for _ in range(6):
            messages.append({"role": "user", "content": _words(56)})
            answer = await ask(64, messages=messages)
            messages.append({"role": "assistant", "content": answer.text})

    await _conversations(trial, converse)


async def _agent(trial: Trial) -> None:
    """Sends tool loops as Claude Code does: a billing line that changes, and a reminder after each result.

    The tool calls in the history are made up, so any model will do, and all servers get the same work.
    """
    schema = {"type": "object", "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}}
    names = _WORDS.split()[:8]
    tools = [{"name": name, "description": _words(40), "input_schema": schema} for name in names]
    instructions = {"type": "text", "text": _words(1000), "cache_control": {"type": "ephemeral"}}

    async def converse(client: Client, ask: Ask) -> None:
        messages: list[object] = [{"role": "user", "content": _words(40)}]
        for turn in range(6):
            billing = f"x-anthropic-billing-header: cc_entrypoint=cli; cch={uuid.uuid4().hex[:5]};"
            await ask(
                32, system=[{"type": "text", "text": billing}, instructions], messages=messages, tools=tools
            )
            call = {"id": f"call_{turn}", "name": names[turn], "input": {"query": _words(8), "limit": 5}}
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": _words(100)}
            messages.append({"role": "assistant", "content": [{"type": "tool_use", **call}]})
            messages.append({"role": "user", "content": [result]})
            messages.append({"role": "system", "content": _words(12)})

    await _conversations(trial, converse)


def _words(count: int) -> str:
    return " ".join(random.choices(_WORDS.split(), k=count))


async def _conversations(trial: Trial, converse: Callable[[Client, Ask], Awaitable[None]]) -> None:
    """Runs `converse` for each conversation, and records the share of earlier turns that was cached.

    Four turns run at a time, and the conversations wait for a place in round-robin order.
    """
    client, running = trial.connect(), asyncio.Semaphore(4)

    async def ask(lane: int, max_tokens: int, **fields: Any) -> Answer:
        async with running:
            return await client.ask(lane, max_tokens, **fields)

    await asyncio.gather(
        *(converse(client, partial(ask, lane)) for lane in range(trial.settings.conversations))
    )
    trial.record(client.streams)
    earlier = cached = 0
    for before, turn in pairwise(sorted(client.streams, key=lambda stream: stream.lane)):
        if before.lane == turn.lane and before.times:
            computed = before.prompt_tokens + len(before.times) - 1  # the last token is never cached
            earlier += computed
            cached += min(computed, turn.cached_tokens or 0)
    if earlier and any(stream.cached_tokens is not None for stream in client.streams):
        trial.run.metrics["reused_percent"] = 100 * cached / earlier


def _lengths(count: int, rng: random.Random) -> list[int]:
    """Returns shuffled prompt lengths from 64 to 1,024, evenly spread so that a short run is typical too."""
    return rng.sample([64 + round(960 * (index + 0.5) / count) for index in range(count)], count)


async def _offer(trial: Trial, rate: float) -> list[Stream]:
    """Sends Poisson arrivals at `rate`, adds their `Load` to the run, and returns their streams.

    To make the rate exact, it sends a fixed number of requests at uniformly random times.
    """
    rng, settings = random.Random(trial.seed), trial.settings
    count = max(1, round(rate * settings.duration))
    times = sorted(rng.uniform(0, min(count / rate, settings.duration)) for _ in range(count))
    pairs = zip(times, _lengths(count, rng), strict=True)
    arrivals = [Arrival(at=at - times[0], prompt_tokens=length, max_tokens=64) for at, length in pairs]
    streams = await _open_loop(trial.connect(), arrivals)
    trial.run.loads.append(judge(streams, rate, settings))
    return streams


def judge(streams: list[Stream], rate: float, settings: Settings) -> Load:
    """Returns the `Load` of these streams: the share that met the targets, and their latencies.

    A request meets the targets if it succeeds, and both its first token and its own p99 gap are in time.
    """
    served = [stream for stream in streams if stream.times and not stream.error]
    firsts = [stream.first_token_ms for stream in served]
    gaps = [percentile(stream.gaps_ms, 99) or 0.0 for stream in served]
    pairs = zip(firsts, gaps, strict=True)
    met = sum(first <= settings.ttft_target_ms and gap <= settings.gap_target_ms for first, gap in pairs)
    latencies = percentile(firsts, GOOD_PERCENT), percentile(gaps, GOOD_PERCENT)
    return Load(rate, len(streams), 100 * met / len(streams), *latencies)


async def _poisson(trial: Trial) -> None:
    trial.record(await _offer(trial, max(trial.settings.rates, default=1.0)))
    trial.run.metrics["met_percent"] = trial.run.loads[0].met_percent


async def _goodput(trial: Trial) -> None:
    """Finds the highest rate at which `GOOD_PERCENT` of the requests meet the targets.

    It tries the given rates, or else bisects between zero and the rate that saturates the server.
    """
    run, lanes = trial.run, trial.settings.streams
    run.streams += await closed_loop(trial.connect(), lanes, _lengths(2 * lanes, random.Random(0)), 64)
    ends = [stream.times[-1] for stream in run.streams if stream.times and not stream.error]
    if not ends:
        return
    saturated = len(ends) / max(ends)
    good, bad = 0.0, float("inf") if trial.settings.rates else saturated
    for given in sorted(trial.settings.rates) or [0.0] * trial.settings.probes:
        rate = given or (good + bad) / 2
        run.streams += await _offer(trial, rate)
        if run.loads[-1].met_percent < GOOD_PERCENT:
            bad = min(bad, rate)
        elif rate < bad:
            good = rate
    run.metrics |= {"goodput_per_s": good, "saturated_per_s": saturated}


async def _trace(trial: Trial) -> None:
    trial.record(streams := await _open_loop(trial.connect(), trial.trace))
    trial.run.metrics["met_percent"] = judge(streams, 0.0, trial.settings).met_percent


REAL_TEXT = {
    "open": partial(_real_text, OPEN),
    "edit": partial(_real_text, EDIT),
    "open-batch": partial(_real_text, OPEN, batch=True),
    "edit-batch": partial(_real_text, EDIT, batch=True),
    "edit-interference": partial(_interference, edits=True),
}
WORKLOADS: dict[str, Callable[[Trial], Awaitable[None]]] = {
    **REAL_TEXT,
    "single": _single,
    "batch": _batch,
    "interference": _interference,
    "chat": _chat,
    "chat-text": _chat_text,
    "agent": _agent,
    "schema": _schema,
    "poisson": _poisson,
    "goodput": _goodput,
    "trace": _trace,
}
