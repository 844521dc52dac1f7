"""`disagg bench images`: how long a picture delays its own answer, and the streams of other clients."""

import asyncio
import contextlib
import io
import itertools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any

import aiohttp
import uvloop
from PIL import Image
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from disagg.bench.pictures import bomb, chat_about, photograph
from disagg.bench.serve.client import Client, open_session
from disagg.bench.spawn import spawn
from disagg.errors import DisaggError

_QUESTIONS = "What does this picture show?", "Which colours does it have?"
_SCREEN, _CAMERA = (1280, 720), (4032, 3024)  # widths and heights
_CHAT = "/v1/chat/completions"
_STREAM_TOKENS = 512
_FIRST, _SECOND, _PEER = "First token", "First token of a second question", "transformers in"

# Takes a picture's file and a question, and returns when it has the answer's first token.
Peer = Callable[[bytes, str], object]


def command(
    model: Annotated[
        str, Argument(help="A model that reads images: a folder, or a name on the hub.")
    ] = "HuggingFaceTB/SmolVLM-256M-Instruct",
    transformers: Annotated[
        list[str] | None,
        Option(help="Also time transformers' first token on the CPU, in this dtype. Repeatable."),
    ] = None,
    repeats: Annotated[int, Option(min=1, help="The number of pictures whose first token is timed.")] = 3,
    photographs: Annotated[
        int, Option(min=1, help="The number of 12-megapixel photographs that arrive beside a stream.")
    ] = 20,
    seconds: Annotated[
        float, Option(min=0, help="The time after which those photographs' clients hang up.")
    ] = 60,
    mm_processor_kwargs: Annotated[
        str, Option(help="A JSON object of the image processor's settings, as `disagg serve` takes it.")
    ] = "{}",
) -> None:
    """Time a picture's first token, a second question about it, and a stream while photographs arrive."""

    async def measure(url: str) -> dict[str, float]:
        peers = {
            f"{_PEER} {dtype}": _transformers(model, dtype, json.loads(mm_processor_kwargs))
            for dtype in transformers or ()
        }
        async with open_session(None) as session:
            figures = await _first_tokens(Client(session, url, model, 1000), peers, repeats)
            figures["Refusing a decompression bomb"] = await _refusal(session, url)
            gap = await _worst_gap(session, url, model, photographs, seconds)
            return figures | {f"A stream's worst gap beside {photographs} photographs": gap}

    with spawn("serve", model, "--mm-processor-kwargs", mm_processor_kwargs) as server:
        figures = uvloop.run(measure(server.url))
        if failures := server.status()["handoff_failures"]:
            raise DisaggError(f"{failures} hand-offs failed")
    table = Table("", "Seconds", "Over the first token")
    for name, value in figures.items():
        ratio = f"{value / figures[_FIRST]:.3f}" if name == _SECOND or name.startswith(_PEER) else ""
        table.add_row(name, f"{value:.3f}", ratio)
    Console().print(table)


def _transformers(model: str, dtype: str, settings: dict[str, Any]) -> Peer:
    """Returns a `Peer` that runs the model in transformers. Like a server, it also decodes and resizes."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = transformers.AutoProcessor.from_pretrained(model, **settings)
    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)

    def first_token(file: bytes, question: str) -> object:
        parts = [{"type": "image", "image": Image.open(io.BytesIO(file))}, {"type": "text", "text": question}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        return network.generate(**inputs.to(network.dtype), max_new_tokens=1, do_sample=False)

    return first_token


async def _first_tokens(client: Client, peers: dict[str, Peer], repeats: int) -> dict[str, float]:
    """Returns the median seconds to a first token. The server and the peers take turns on each picture."""
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(repeats):
        file = photograph(*_SCREEN)
        for name, question in zip((_FIRST, _SECOND), _QUESTIONS, strict=True):
            stream = (await client.ask(0, 4, messages=chat_about(file, question))).stream
            if stream.error:
                raise DisaggError(stream.error)
            times[name].append(stream.times[0] - stream.sent)
        for name, peer in peers.items():
            began = time.perf_counter()
            peer(file, _QUESTIONS[0])
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each) for name, each in times.items()}


def _body(file: bytes) -> bytes:
    return json.dumps({"messages": chat_about(file, _QUESTIONS[0]), "max_tokens": 4}).encode()


async def _post(session: aiohttp.ClientSession, url: str, body: bytes, expected: int) -> None:
    async with session.post(url + _CHAT, data=io.BytesIO(body)) as response:
        text = await response.text()
    if response.status != expected:
        raise DisaggError(f"a picture got the status {response.status}, not {expected}: {text}")


async def _refusal(session: aiohttp.ClientSession, url: str) -> float:
    """Returns the seconds that the server takes to refuse a decompression bomb."""
    body = _body(bomb())
    began = time.perf_counter()
    await _post(session, url, body, 400)
    return time.perf_counter() - began


async def _worst_gap(
    session: aiohttp.ClientSession, url: str, model: str, photographs: int, seconds: float
) -> float:
    """Returns the longest wait between two tokens of a stream, while large photographs arrive at once."""
    bodies = [_body(photograph(*_CAMERA)) for _ in range(photographs)]
    client = Client(session, url, model, 1000)

    async def keep_streaming() -> None:
        while not (await client.ask(0, _STREAM_TOKENS, prompt=client.random_prompt(16))).stream.error:
            pass

    streaming = asyncio.create_task(keep_streaming())
    while not (client.streams and client.streams[0].times) and not streaming.done():
        await asyncio.sleep(0.02)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.gather(*(_post(session, url, body, 200) for body in bodies))
    streaming.cancel()
    last = client.streams[-1]
    if last.error:
        raise DisaggError(f"the stream failed: {last.error}")
    last.times.append(client.now())  # so that a stall which has not ended yet counts as a gap
    return max((b - a for each in client.streams for a, b in itertools.pairwise(each.times)), default=0)
