"""The HTTP routes, with the authorization and error handling that all of them share."""

import asyncio
import re
import time
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib import metadata
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic_core import to_json
from starlette import routing
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg.api import limits, tokens_in_out
from disagg.api.access import authorize
from disagg.api.admin import admin_endpoints
from disagg.api.anthropic import request as anthropic
from disagg.api.anthropic.reply import MessagesReply
from disagg.api.charges import parsed_bytes
from disagg.api.chat import Chat, Turn
from disagg.api.errors import report
from disagg.api.frontend import FrontEnd
from disagg.api.generation import Checked
from disagg.api.intake import Intake, Stay
from disagg.api.models import Models
from disagg.api.monitor import Monitor
from disagg.api.openai import bodies, responses
from disagg.api.openai.formats import ChatFormat, CompletionFormat, Format, Json
from disagg.api.openai.reply import ChoicesReply
from disagg.api.pictures import Loaded, as_notes, count_tokens
from disagg.api.reply import ID_HEADERS, Reply, Submitted
from disagg.api.reply_budget import ReplyBudget
from disagg.api.trail import Trail
from disagg.errors import InvalidRequestError
from disagg.protocol.sampling_params import SamplingParams
from disagg.settings.options import FrontEndOptions
from disagg.settings.specs import ApiKeys
from disagg.text.answer import AnswerForm
from disagg.text.rendering import Rendered

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)

_T = TypeVar("_T")
_B = TypeVar("_B", bound=bodies.Body)
_Encoded = TypeVar("_Encoded", bound=bodies.TokenizeText | bodies.TokenizeChat | bodies.ChatCompletion)
# Chooses a request's reply, given its format and the body's fields that `_kept` returns.
_ReplyFor = Callable[[ChatFormat, Json], Callable[[Submitted], Reply]]
# A chat's rendering, or None if the chat has pictures that must be loaded first.
_Rendering = Future[Rendered] | None

# The body fields, in any of the APIs, that are dropped once the prompt is made. A request stays charged for
# the memory of its other fields.
_PROMPT_FIELDS = {"prompt", "token_ids", "messages", "input", "system", "documents", "chat_template_kwargs"}


def _stay(request: Request) -> Stay:
    stay: Stay = request.scope["stay"]
    return stay


def _id_headers(scope: Scope) -> dict[str, str]:
    return dict.fromkeys(ID_HEADERS, scope["trail"].name)


def _is_anthropics(scope: Scope) -> bool:
    """Returns whether to answer in Anthropic's format rather than OpenAI's.

    Both APIs have `/v1/models`, so for that route the `anthropic-version` header decides.
    """
    path: str = scope["path"]
    shared = path.startswith("/v1/models") and "anthropic-version" in Headers(scope=scope)
    return shared or path.startswith("/v1/messages")


def _kept(fields: Json) -> Json:
    """Returns the body's fields that stay in memory after the prompt is made."""
    return {name: value for name, value in fields.items() if name not in _PROMPT_FIELDS}


class Api:
    """The ASGI application that serves all of a front end's routes."""

    def __init__(self, frontend: FrontEnd, options: FrontEndOptions, keys: ApiKeys) -> None:
        self._frontend, self._options, self._keys = frontend, options, keys
        self.models, self._monitor = Models(frontend, options.served_names), Monitor(frontend, options)
        self.intake = Intake(options.max_body_bytes, options.body_timeout, pictured=bool(frontend.pictures))
        self.replies = ReplyBudget(options.max_reply_bytes)
        endpoints: list[tuple[str, str, Callable[..., Any]]] = [
            ("POST", "/v1/completions", self._complete),
            ("POST", "/v1/chat/completions", self._chat),
            ("POST", "/v1/responses", self._respond),
            ("POST", "/v1/messages", self._message),
            ("POST", "/v1/messages/count_tokens", self._count_tokens),
            ("POST", "/inference/v1/generate", self._generate),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{model:path}", self._model),
            ("POST", "/tokenize", self._tokenize),
            ("POST", "/detokenize", self._detokenize),
            ("GET", "/tokenizer_info", self._describe_tokenizer),
            ("GET", "/version", self._version),
            ("GET", "/health", self._health),
            ("GET", "/status", self._status),
            ("GET", "/metrics", self._monitor.scrape),
            *admin_endpoints(frontend, self.intake, keys),
        ]
        self._routes = routing.Router(
            [routing.Route(path, to, methods=[verb]) for verb, path, to in endpoints]
        )

    def close(self) -> None:
        self._monitor.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        trail = scope["trail"] = Trail(given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, headers)
        scope["app"] = self  # makes Starlette's router raise for an unknown path or method
        routes = (each for each in self._routes.routes if each.matches(scope)[0] is not routing.Match.NONE)
        # The route is found before the key is checked, so that the metrics can label a refused request too.
        scope["route"] = next(routes, None)
        stay = scope["stay"] = self.intake.stay(receive)
        try:
            scope["tenant"] = authorize(scope["path"], headers, self._keys)
            await self._routes(scope, receive, send)
        except Exception as error:
            trail.failure = failure = report(error, trail.name)
            body = failure.for_anthropic(trail.name) if _is_anthropics(scope) else failure.for_openai()
            extra = _id_headers(scope) | dict(getattr(error, "headers", None) or {})
            await JSONResponse(body, failure.status, extra)(scope, receive, send)
            # Otherwise a reference cycle would keep the body in memory after its charge is released.
            traceback.clear_frames(error.__traceback__)
        finally:
            stay.close()
            # The stay refers back to the scope through `receive`. In that cycle, the whole request would wait
            # for a garbage collection, and one that frees thousands of requests stalls every stream.
            del scope["stay"]
        self._monitor.record(scope, trail)

    async def _read(self, request: Request, interpret: Callable[[Json], _T]) -> _T:
        return await self.intake.read(
            request, _stay(request), lambda data: interpret(bodies.read_fields(data))
        )

    def _validate(self, kind: type[_B], fields: Json) -> _B:
        body = bodies.validate(kind, {name: value for name, value in fields.items() if value is not None})
        self.models.find(body.model)
        return body

    def _asked(self, body: bodies.Completion | bodies.ChatCompletion, prompts: int) -> SamplingParams:
        """Returns a request's sampling parameters, and checks their counts before any prompt is tokenized.

        The model's default `max_tokens` is left out, so only the API's own default applies.
        """
        defaults = {**self._frontend.facts.sampling_defaults}
        defaults.pop("max_tokens", None)
        asked = body.params(defaults, self._frontend.max_model_len)
        limits.check_counts(prompts, asked, self._options.max_n)
        return asked

    async def _complete(self, request: Request) -> ASGIApp:
        return await self._continue(request, "cmpl-", None, bodies.Completion, CompletionFormat)

    async def _generate(self, request: Request) -> ASGIApp:
        parts = tokens_in_out.as_completion, tokens_in_out.Generate, tokens_in_out.GenerateFormat
        return await self._continue(request, "generate-tokens-", *parts)

    async def _continue(
        self,
        request: Request,
        prefix: str,
        as_completion: Callable[[Json], Json] | None,
        kind: type[bodies.Completion],
        format_for: Callable[..., Format[Any]],
    ) -> ASGIApp:
        """Serves a request for completions. `as_completion` turns another API's body into a `kind`'s."""
        frontend, stay, name = self._frontend, _stay(request), self._namer(request, prefix)

        def begin(fields: Json) -> tuple[bodies.Completion, SamplingParams, Future[str], int]:
            name(fields)
            body = self._validate(kind, as_completion(fields) if as_completion else fields)
            asked = self._asked(body, len(body.prompts))
            grammar = stay.own(frontend.grammars.write(asked.structured_outputs, AnswerForm()))
            return body, asked, grammar, parsed_bytes(to_json(_kept(fields))) * len(body.prompts)

        def finish() -> tuple[list[Checked], Format[Any]]:
            checked = []
            for each in body.prompts:
                prompt = frontend.encode(each, asked, body.add_special_tokens)
                params = body.params(frontend.facts.sampling_defaults, frontend.max_model_len - len(prompt))
                checked.append(
                    frontend.check(prompt, params, grammar, None, request.scope["tenant"], target.adapter)
                )
            form = format_for(body, [each.prompt for each in checked], frontend.tokenizer)
            body.prompt = ""
            return self._fitted(checked, form), form

        body, asked, writing, held = await self._read(request, begin)
        grammar = await stay.wait(writing)
        target = self.models.find(body.model)
        checked, form = await stay.run(finish)
        stay.keep(held + len(grammar) + stay.size * body.echo)
        return ChoicesReply(self._submit(request, checked, target.name), form=form)

    async def _chat(self, request: Request) -> ASGIApp:
        return await self._converse(
            request, "chatcmpl-", None, lambda form, _: partial(ChoicesReply, form=form)
        )

    async def _respond(self, request: Request) -> ASGIApp:
        def reply(form: ChatFormat, fields: Json) -> Callable[[Submitted], Reply]:
            return partial(responses.ResponsesReply, fields=fields, stream=form.body.stream)

        return await self._converse(request, "resp_", responses.as_chat, reply)

    async def _message(self, request: Request) -> ASGIApp:
        def reply(form: ChatFormat, fields: Json) -> Callable[[Submitted], Reply]:
            return partial(MessagesReply, stream=form.body.stream, max_tokens=form.body.limit)

        return await self._converse(request, "msg_", anthropic.as_chat, reply, anthropic.MessagesChat)

    async def _converse(
        self,
        request: Request,
        prefix: str,
        as_chat: Callable[[Json], Json] | None,
        reply: _ReplyFor,
        kind: type[bodies.ChatCompletion] = bodies.ChatCompletion,
    ) -> ASGIApp:
        """Serves a chat, for any of the three chat APIs.

        `as_chat` translates the body of a Responses or Messages request. The answer to such a request always
        has its reasoning split from its content. `prefix` begins the request's id.
        """
        frontend, stay, name = self._frontend, _stay(request), self._namer(request, prefix)

        def begin(fields: Json) -> tuple[bodies.ChatCompletion, SamplingParams, _Rendering, Json, int]:
            name(fields)
            body = self._validate(kind, as_chat(fields) if as_chat else fields)
            asked, kept = self._asked(body, 1), _kept(fields)
            return body, asked, self._render(stay, body), kept, parsed_bytes(to_json(kept))

        def encode() -> tuple[Turn, list[int], Future[str]]:
            split = bool(as_chat or body.structure)
            turn = body.turn(rendered, frontend.tokenizer, self._options, split_reasoning=split)
            turn, prompt = frontend.encode_turn(turn, rendered, loaded, asked, body.add_special_tokens)
            return turn, prompt, stay.own(frontend.grammars.write(asked.structured_outputs, turn.form))

        def finish() -> tuple[list[Checked], ChatFormat]:
            params = body.params(frontend.facts.sampling_defaults, frontend.max_model_len - len(prompt))
            body.messages[-1].content = body.echoed
            form = ChatFormat(body, prompt, turn.text if body.return_prompt_text else "", frontend.tokenizer)
            checked = frontend.check(prompt, params, grammar, turn, request.scope["tenant"], target.adapter)
            return self._fitted([checked], form), form

        try:
            body, asked, rendering, kept, held = await self._read(request, begin)
        except HTTPException as error:
            if error.status_code != 413 or not frontend.pictures:
                raise
            # Screenshots may exceed the limit on a body before they fill the context. A 413 would end an
            # agent's session, whereas this error makes the agent shorten its history.
            raise frontend.too_long(f"the prompt is too long: {error.detail}", "messages") from None
        rendered, loaded = await self._rendered(request, body, rendering, asked.cache_salt, decode=True)
        size = len(rendered.text) + count_tokens(loaded)
        turn, prompt, writing = await stay.run(encode, size)
        grammar = await stay.wait(writing)
        target = self.models.find(body.model)
        checked, form = await stay.run(finish, size)
        stay.keep(held + len(grammar) + len(body.echoed) + len(turn.text) * body.return_prompt_text)
        return reply(form, kept)(self._submit(request, checked, target.name))

    def _render(self, stay: Stay, chat: Chat) -> _Rendering:
        """Starts rendering a chat, unless its pictures must be loaded first."""
        attachments, why_not = chat.attachments(), self._frontend.why_no_pictures
        if attachments and not why_not:
            return None
        return stay.own(self._frontend.render(chat, as_notes(attachments, why_not)))

    async def _rendered(
        self, request: Request, chat: Chat, rendering: _Rendering, salt: str, *, decode: bool
    ) -> tuple[Rendered, list[Loaded]]:
        """Returns a chat's prompt and pictures, given what `_render` returned and its cache salt."""
        frontend, stay = self._frontend, _stay(request)
        if rendering:
            return await stay.wait(rendering), []
        assert frontend.pictures
        scope = frontend.operations.desired.epoch + request.scope["tenant"] + salt
        kwargs = chat.mm_processor_kwargs
        loading = frontend.pictures.load(chat.attachments(), kwargs, scope, stay, decode=decode)
        loaded = await stay.wait(asyncio.create_task(loading))
        return await stay.wait(await stay.run(lambda: stay.own(frontend.render(chat, loaded)))), loaded

    def _fitted(self, checked: list[Checked], form: Format[Any]) -> list[Checked]:
        return limits.fit_reply(checked, form.sizes(), self._options.max_reply_bytes)

    def _namer(self, request: Request, prefix: str) -> Callable[[Json], None]:
        """Adds `prefix` to the request's id, and returns a function that takes the id from the body instead.

        That function uses the body's `request_id`, unless the request has an `x-request-id` header.
        """
        trail = request.scope["trail"]
        trail.name = prefix + trail.name

        def rename(fields: Json) -> None:
            own = fields.get("request_id")
            if isinstance(own, str) and own and "x-request-id" not in trail.headers:
                trail.name = prefix + quote(own[:128], safe=":/")

        return rename

    def _submit(self, request: Request, checked: list[Checked], model: str) -> Submitted:
        """Charges the request for the memory of its prompts, and submits them to the router."""
        frontend, trail = self._frontend, request.scope["trail"]
        state = frontend.client.state
        self.intake.fit_pools(len(state.workers) * state.largest[1] if state.largest else 0)
        _stay(request).keep_prompts(sum(len(each.prompt) for each in checked))
        trail.submitted, trail.generations = time.monotonic(), frontend.submit(trail.name, checked)
        return Submitted(trail, model, lambda: frontend.healthy, self.replies)

    async def _encode(
        self, request: Request, validate: Callable[[Json], _Encoded]
    ) -> tuple[_Encoded, list[int]]:
        """Reads the body, and returns it with the token ids of its text or chat."""
        tokenizer, stay = self._frontend.tokenizer, _stay(request)

        def begin(fields: Json) -> tuple[_Encoded, str | _Rendering]:
            body = validate(fields)
            return body, self._render(stay, body) if isinstance(body, Chat) else body.prompt

        def encode() -> list[int]:
            limit = max(limits.MAX_TOKENIZED, self._frontend.max_model_len)
            if pictured > limit or tokenizer.exceeds(text, limit):
                raise InvalidRequestError(
                    f"the text has more than {limit:,} tokens: send it in parts", "prompt"
                )
            tokens, pictures = tokenizer.encode(text, body.add_special_tokens), self._frontend.pictures
            return pictures.expand(tokens, loaded, numbers).ids if pictures and numbers else tokens

        body, given = await self._read(request, begin)
        loaded: list[Loaded] = []
        if isinstance(given, str):
            text, numbers = given, None
        else:
            assert isinstance(body, Chat)
            (text, _, numbers), loaded = await self._rendered(request, body, given, "", decode=False)
        pictured = count_tokens(loaded)
        return body, await stay.run(encode, len(text) + pictured)

    async def _count_tokens(self, request: Request) -> Response:
        def validate(fields: Json) -> bodies.ChatCompletion:
            return self._validate(anthropic.MessagesChat, anthropic.as_chat(fields))

        _, tokens = await self._encode(request, validate)
        return JSONResponse({"input_tokens": len(tokens)}, headers=_id_headers(request.scope))

    async def _tokenize(self, request: Request) -> Response:
        def validate(fields: Json) -> bodies.TokenizeChat | bodies.TokenizeText:
            if "messages" in fields:
                return self._validate(bodies.TokenizeChat, fields)
            return self._validate(bodies.TokenizeText, fields)

        def answer() -> Response:
            spellings = (
                list(map(self._frontend.tokenizer.spelling, tokens)) if body.return_token_strs else None
            )
            sizes = {"count": len(tokens), "max_model_len": self._frontend.max_model_len}
            content = to_json({**sizes, "tokens": tokens, "token_strs": spellings})
            return Response(content, media_type="application/json")

        body, tokens = await self._encode(request, validate)
        return await _stay(request).run(answer, len(tokens))

    async def _detokenize(self, request: Request) -> Response:
        def answer(fields: Json) -> Response:
            tokens, size = self._validate(bodies.Detokenize, fields).tokens, self._frontend.facts.vocab_size
            if len(tokens) > (limit := max(limits.MAX_TOKENIZED, self._frontend.max_model_len)):
                raise InvalidRequestError(
                    f"there are more than {limit:,} tokens: send them in parts", "tokens"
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

    async def _models(self, request: Request) -> Response:
        page = self.models.page(anthropic=_is_anthropics(request.scope))
        return JSONResponse(page, headers=_id_headers(request.scope))

    async def _model(self, request: Request) -> Response:
        card = self.models.card(request.path_params["model"], anthropic=_is_anthropics(request.scope))
        return JSONResponse(card, headers=_id_headers(request.scope))

    async def _health(self, request: Request) -> Response:
        """Reports the server's health, and needs no key.

        A paused or sleeping server counts as healthy, so that no probe restarts it.
        """
        desired = self._frontend.operations.desired
        state = {
            "paused": desired.paused,
            "sleep_level": desired.sleep_level,
            "weight_version": desired.version,
        }
        return JSONResponse(
            state | {"adapters": len(desired.adapters)}, 200 if self._frontend.healthy else 503
        )

    async def _status(self, request: Request) -> Response:
        return JSONResponse(await self._frontend.status())
