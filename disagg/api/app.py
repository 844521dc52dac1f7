"""The routes, and the guards in front of them."""

import asyncio
import re
import time
import uuid
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette import routing
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg.api import anthropic, limits
from disagg.api.access import authorize
from disagg.api.chat import Chat
from disagg.api.errors import report
from disagg.api.frontend import FrontEnd
from disagg.api.generation import Checked
from disagg.api.grammars import refuse_if
from disagg.api.intake import Intake
from disagg.api.metrics import Metrics
from disagg.api.openai import bodies, responses
from disagg.api.openai.formats import ChatFormat, CompletionFormat, Format, Json
from disagg.api.openai.reply import ChoicesReply
from disagg.api.reply import Reply, Submitted
from disagg.api.reply_budget import ReplyBudget
from disagg.api.trail import Trail
from disagg.errors import DisaggError, InvalidRequestError
from disagg.options import ApiKeys, FrontEndOptions
from disagg.protocol.frontend import Drain, GetStatus, SetRole
from disagg.protocol.sampling_params import SamplingParams

if TYPE_CHECKING:
    from disagg.api.tracing import Tracing

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)

_T = TypeVar("_T")
_B = TypeVar("_B", bound=bodies.Body)
_Prepared = tuple[list[Checked], Callable[[Submitted], Reply]]


def open_tracing(options: FrontEndOptions) -> "Tracing | None":
    if not options.otlp_traces_endpoint:
        return None
    try:
        from disagg.api.tracing import Tracing

        return Tracing(options.otlp_traces_endpoint, options.served_names[0])
    except ImportError as error:
        raise DisaggError(f"traces need {error.name}: in the clone, pip install '.[otel]'") from None


class Api:
    """An ASGI application."""

    def __init__(self, frontend: FrontEnd, options: FrontEndOptions, keys: ApiKeys) -> None:
        self._frontend, self._options, self._keys = frontend, options, keys
        self._names, self._tracing = options.served_names, open_tracing(options)
        self._created = int(time.time())
        self.intake = Intake(options.max_body_bytes, options.body_timeout)
        self.replies = ReplyBudget(options.max_reply_bytes)
        endpoints: list[tuple[str, str, Callable[..., Any]]] = [
            ("POST", "/v1/completions", self._complete),
            ("POST", "/v1/chat/completions", self._chat),
            ("POST", "/v1/responses", self._respond),
            ("POST", "/v1/messages", self._message),
            ("POST", "/v1/messages/count_tokens", self._count_tokens),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{model:path}", self._model),
            ("POST", "/tokenize", self._tokenize),
            ("POST", "/detokenize", self._detokenize),
            ("GET", "/tokenizer_info", self._describe_tokenizer),
            ("GET", "/version", self._version),
            ("GET", "/health", self._health),
            ("GET", "/status", self._status),
            ("GET", "/metrics", self._scrape),
            ("POST", "/workers/{worker}/drain", self._drain),
            ("POST", "/workers/{worker}/role", self._role),
        ]
        self._routes = routing.Router(
            [routing.Route(path, to, methods=[verb]) for verb, path, to in endpoints]
        )

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        trail = scope["trail"] = Trail(given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, headers)
        scope["app"] = self  # which makes the router raise for an unknown path or method
        try:
            authorize(scope["path"], headers, self._keys)
            await self._routes(scope, receive, send)
        except Exception as error:
            trail.status = (failure := report(error, trail.name)).status
            body = (
                failure.for_anthropic() if scope["path"].startswith("/v1/messages") else failure.for_openai()
            )
            extra = {"x-request-id": trail.name, **(getattr(error, "headers", None) or {})}
            await JSONResponse(body, failure.status, extra)(scope, receive, send)
        end = time.monotonic()
        if trail.generations or trail.status != 200:
            trail.log(end)
        if trail.generations and self._tracing:
            self._tracing.record(trail, end)

    async def _read(self, request: Request, interpret: Callable[[Json], _T]) -> _T:
        return await self.intake.read(request, lambda data: interpret(bodies.read_fields(data)))

    def _validate(self, kind: type[_B], fields: Json) -> _B:
        body = bodies.validate(kind, {name: value for name, value in fields.items() if value is not None})
        self._check_model(body.model)
        return body

    def _check_model(self, name: str | None) -> None:
        if name and name not in self._names:
            known = ", ".join(self._names)
            raise HTTPException(404, f"the model {name} does not exist; this server has {known}")

    def _asked(self, body: bodies.Completion | bodies.ChatCompletion, prompts: int) -> SamplingParams:
        """Its parameters before any prompt is tokenized, with no default limit but that of the API."""
        defaults = {**self._frontend.facts.sampling_defaults}
        defaults.pop("max_tokens", None)
        asked = body.params(defaults, self._frontend.max_model_len)
        limits.check_counts(prompts, asked, self._options.max_n)
        return asked

    async def _complete(self, request: Request) -> ASGIApp:
        frontend = self._frontend

        def prepare(fields: Json) -> _Prepared:
            body, checked = self._validate(bodies.Completion, fields), []
            asked = self._asked(body, len(body.prompts))
            for each in body.prompts:
                prompt = frontend.encode(each, asked, body.add_special_tokens)
                params = body.params(frontend.facts.sampling_defaults, frontend.max_model_len - len(prompt))
                checked.append(frontend.check(prompt, params))
            form = CompletionFormat(body, [each.prompt for each in checked], frontend.tokenizer)
            return self._fitted(checked, form), partial(ChoicesReply, form=form)

        return await self._generate(request, "cmpl-", prepare)

    async def _chat(self, request: Request) -> ASGIApp:
        def prepare(fields: Json) -> _Prepared:
            checked, form = self._check_chat(fields, split_reasoning=False)
            return checked, partial(ChoicesReply, form=form)

        return await self._generate(request, "chatcmpl-", prepare)

    async def _respond(self, request: Request) -> ASGIApp:
        def prepare(fields: Json) -> _Prepared:
            checked, form = self._check_chat(responses.as_chat(fields), split_reasoning=True)
            return checked, partial(responses.ResponsesReply, fields=fields, stream=form.body.stream)

        return await self._generate(request, "resp_", prepare)

    async def _message(self, request: Request) -> ASGIApp:
        def prepare(fields: Json) -> _Prepared:
            checked, form = self._check_chat(anthropic.as_chat(fields), split_reasoning=True)
            return checked, partial(anthropic.MessagesReply, stream=form.body.stream)

        return await self._generate(request, "msg_", prepare)

    def _check_chat(self, fields: Json, *, split_reasoning: bool) -> tuple[list[Checked], ChatFormat]:
        frontend, body = self._frontend, self._validate(bodies.ChatCompletion, fields)
        asked = self._asked(body, 1)
        turn = body.turn(
            frontend.tokenizer, self._options, split_reasoning=split_reasoning or bool(body.structure)
        )
        prompt = frontend.encode(turn.text, asked, body.add_special_tokens)
        params = body.params(frontend.facts.sampling_defaults, frontend.max_model_len - len(prompt))
        form = ChatFormat(body, prompt, turn.text, frontend.tokenizer)
        return self._fitted([frontend.check(prompt, params, turn)], form), form

    def _fitted(self, checked: list[Checked], form: Format[Any]) -> list[Checked]:
        return limits.fit_reply(checked, form.sizes(), self._options.max_reply_bytes)

    async def _generate(self, request: Request, prefix: str, prepare: Callable[[Json], _Prepared]) -> ASGIApp:
        frontend, trail = self._frontend, request.scope["trail"]
        trail.name = prefix + trail.name

        def interpret(fields: Json) -> _Prepared:
            if (
                isinstance(own := fields.get("request_id"), str)
                and own
                and "x-request-id" not in trail.headers
            ):
                trail.name = prefix + quote(own[:128], safe=":/")
            return prepare(fields)

        checked, reply = await self._read(request, interpret)
        if checked[0].grammar:
            refuse_if(
                await asyncio.shield(asyncio.wrap_future(frontend.grammars.refusal(checked[0].grammar)))
            )
        trail.submitted, trail.generations = time.monotonic(), frontend.submit(trail.name, checked)
        return reply(Submitted(trail, self._names[0], lambda: frontend.healthy, self.replies))

    def _encode(self, body: bodies.TokenizeText | Chat) -> list[int]:
        tokenizer = self._frontend.tokenizer
        text = body.turn(tokenizer, self._options).text if isinstance(body, Chat) else body.prompt
        if tokenizer.exceeds(text, most := max(limits.MAX_TOKENIZED, self._frontend.max_model_len)):
            raise InvalidRequestError(f"the text has more than {most:,} tokens: send it in parts", "prompt")
        return tokenizer.encode(text, body.add_special_tokens)

    async def _count_tokens(self, request: Request) -> Response:
        def count(fields: Json) -> int:
            return len(self._encode(self._validate(bodies.ChatCompletion, anthropic.as_chat(fields))))

        return JSONResponse({"input_tokens": await self._read(request, count)})

    async def _tokenize(self, request: Request) -> Response:
        def answer(fields: Json) -> Response:
            kind: type[bodies.TokenizeChat | bodies.TokenizeText]
            kind = bodies.TokenizeChat if "messages" in fields else bodies.TokenizeText
            tokens = self._encode(body := self._validate(kind, fields))
            spellings = (
                list(map(self._frontend.tokenizer.spelling, tokens)) if body.return_token_strs else None
            )
            sizes = {"count": len(tokens), "max_model_len": self._frontend.max_model_len}
            content = to_json({**sizes, "tokens": tokens, "token_strs": spellings})
            return Response(content, media_type="application/json")

        return await self._read(request, answer)

    async def _detokenize(self, request: Request) -> Response:
        def answer(fields: Json) -> Response:
            tokens, size = self._validate(bodies.Detokenize, fields).tokens, self._frontend.facts.vocab_size
            if len(tokens) > (most := max(limits.MAX_TOKENIZED, self._frontend.max_model_len)):
                raise InvalidRequestError(
                    f"there are more than {most:,} tokens: send them in parts", "tokens"
                )
            if not all(0 <= token < size for token in tokens):
                raise InvalidRequestError(f"tokens must be between 0 and {size - 1}", "tokens")
            return JSONResponse(
                {"prompt": self._frontend.tokenizer.decode(tokens, skip_special_tokens=False)}
            )

        return await self._read(request, answer)

    async def _describe_tokenizer(self, request: Request) -> Response:
        return Response(
            to_json(self._frontend.tokenizer.describe(), inf_nan_mode="null"), media_type="application/json"
        )

    async def _version(self, request: Request) -> Response:
        return JSONResponse({"version": metadata.version("disagg")})

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created}
        return card | {"owned_by": "disagg", "max_model_len": self._frontend.max_model_len}

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [*map(self._card, self._names)]})

    async def _model(self, request: Request) -> Response:
        self._check_model(name := request.path_params["model"])
        return JSONResponse(self._card(name or self._names[0]))

    async def _health(self, request: Request) -> Response:
        return Response(status_code=200 if self._frontend.healthy else 503)

    async def _status(self, request: Request) -> Response:
        return JSONResponse(await self._frontend.status())

    async def _scrape(self, request: Request) -> Response:
        metrics = Metrics(self._names[0], *await self._frontend.client.ask(GetStatus))
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    async def _drain(self, request: Request) -> Response:
        worker = request.path_params["worker"]
        await self._frontend.client.ask(lambda number: Drain(number, worker))
        return JSONResponse({"id": worker, "draining": True})

    async def _role(self, request: Request) -> Response:
        role = await self._read(request, lambda fields: bodies.validate(bodies.Role, fields).role)
        worker = request.path_params["worker"]
        await self._frontend.client.ask(lambda number: SetRole(number, worker, role))
        return JSONResponse({"id": worker, "role": role})
