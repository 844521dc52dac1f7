"""Answers the records of an OpenAI batch file by calling the ASGI application directly, with no socket."""

import asyncio
import json
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from starlette.types import ASGIApp, Message

from disagg.errors import DisaggError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_AT_ONCE = 512

Json = dict[str, Any]


async def answer_all(app: ASGIApp, records: dict[int, Any], done: Callable[[int, Json], None]) -> None:
    """Answers each record, and passes its line number and result to `done`. Results have no `id` yet.

    `records` is keyed by line number, and holds an error in place of a record that could not be read. A
    record that gets a 429 goes back in the queue and its task ends, so the batch goes on with one task fewer.
    """
    pending = deque(records.items())
    working = min(_AT_ONCE, len(records))

    async def work() -> None:
        nonlocal working
        while pending:
            line, record = pending.popleft()
            result = await _answer(app, line, record)
            if working > 1 and (result["response"] or {}).get("status_code") == HTTPStatus.TOO_MANY_REQUESTS:
                pending.appendleft((line, record))
                break
            done(line, result)
        working -= 1

    tasks = [asyncio.create_task(work()) for _ in range(working)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _answer(app: ASGIApp, line: int, record: Any) -> Json:
    custom_id = record.get("custom_id") if isinstance(record, dict) else None
    result: Json = {
        "custom_id": custom_id if isinstance(custom_id, str | int) else None,
        "response": None,
        "error": None,
    }
    if problem := _problem(record):
        return result | {"error": {"code": "invalid_request", "message": f"line {line}: {problem}"}}
    try:
        body = json.dumps(record["body"]).encode()
    except RecursionError:
        return result | {"error": {"code": "invalid_request", "message": f"line {line}: nested too deeply"}}
    response = await _post(app, _route(record), body)
    if response["status_code"] != 200:
        error = response["body"]["error"]
        result["error"] = {"code": error["type"], "message": f"line {line}: {error['message']}"}
    return result | {"response": response}


def _route(record: Json) -> str:
    """Returns the route for a record's `url`. Azure's batch files leave out the `/v1`."""
    url = record.get("url")
    return "/v1" + url.removeprefix("/v1") if isinstance(url, str) else ""


def _problem(record: Any) -> str | None:
    """Returns why a record is invalid, or None if it is valid."""
    if isinstance(record, DisaggError):
        return str(record)
    if not (isinstance(record, dict) and isinstance(record.get("body"), dict)):
        return "expected an object with custom_id, method, url and body"
    if not isinstance(record.get("custom_id"), str | int):
        return "custom_id must be a string"
    if record.get("method", "POST") != "POST":
        return "method must be POST"
    if _route(record) not in ROUTES:
        return f"url must be one of {', '.join(ROUTES)}"
    return "a batch cannot be streamed" if record["body"].get("stream") else None


async def _post(app: ASGIApp, path: str, body: bytes) -> Json:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await app({"type": "http", "method": "POST", "path": path, "headers": []}, incoming.get, send)
    start, *pieces = sent
    return {
        "status_code": start["status"],
        "request_id": dict(start["headers"])[b"x-request-id"].decode(),
        "body": json.loads(b"".join(piece["body"] for piece in pieces)),
    }
