"""The code that HTTP and `LLM` share: checks prompts against the server's limits, and submits them."""

import dataclasses
import functools
import random
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from disagg.api.chat import Chat, Turn
from disagg.api.generation import Checked, Generation
from disagg.api.grammars import Grammars
from disagg.api.limits import MAX_TOKENIZED, check_logprobs
from disagg.api.operations import Operations
from disagg.api.pictures import Loaded, Pictures, why_no_pictures
from disagg.checkpoint.facts import read_facts
from disagg.checkpoint.hub import Checkpoint
from disagg.errors import (
    ContextLengthError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    overloaded,
)
from disagg.images.expansion import Expansion
from disagg.protocol.frontend import GetStatus
from disagg.protocol.images import PicturedPrompt
from disagg.protocol.sampling_params import SamplingParams, StructuredOutputsParams
from disagg.router.client import RouterClient
from disagg.sandbox.lanes import Sandbox
from disagg.settings.options import FrontEndOptions
from disagg.text import Tokenizer, guard
from disagg.text.answer import AnswerForm
from disagg.text.formats import end_ids
from disagg.text.marks import token_marks
from disagg.text.reasoning_limit import reasoning_limit
from disagg.text.rendering import Rendered, Renderer


@functools.lru_cache(16)  # every prompt of a request has the same `bad_words`
def _encode_all(tokenizer: Tokenizer, texts: tuple[str, ...]) -> list[list[int]]:
    return [tokenizer.encode(text, False) for text in texts]


class FrontEnd:
    """Tokenizes and checks prompts, and submits them to the router as `Generation`s.

    Any thread may call `encode` and `check`. The other methods must run on the `RouterClient`'s event loop.
    """

    def __init__(self, checkpoint: Checkpoint, client: RouterClient, options: FrontEndOptions) -> None:
        self.tokenizer = Tokenizer.load(checkpoint.tokenizer, options.chat_template)
        self.grammars = Grammars(checkpoint)
        self.renderer = Renderer(self.tokenizer.templates, self._needs_marks)
        self.checks = Sandbox(guard.load_service)
        self.facts = read_facts(checkpoint, end_ids(self.tokenizer))
        self.client, self.config, self._files = client, checkpoint.config(), checkpoint.files
        self.operations = Operations(client, options.served_names)
        self._first_adapters = [module.name for module in options.adapters]
        self.options, self._max_requests = options, options.max_requests
        self._seeds = random.Random(options.seed)
        self._never_pictures = cause = why_no_pictures(checkpoint, options)
        self.pictures = None if cause else Pictures(checkpoint, self.tokenizer, options, self)

    @property
    def why_no_pictures(self) -> str:
        """Why the server reads no pictures now, or "" if it reads them."""
        if self.pictures and self.client.state.text_only:
            return "no worker has loaded the vision tower, for a reason in its log"
        return self._never_pictures

    def close(self) -> None:
        """Ends the sandboxes' processes."""
        self.grammars.sandbox.close()
        self.renderer.sandbox.close()
        self.checks.close()
        if self.pictures:
            self.pictures.library.sandbox.close()

    def _needs_marks(self) -> bool:
        """Returns whether the model has recurrent state or windows. Assumes so until a worker has joined."""
        return (cache := self.client.state.cache) is None or not cache.groups.resumes_anywhere

    @property
    def awaited_adapters(self) -> list[str]:
        """The names of `--lora-modules` that the server has yet to load."""
        return [name for name in self._first_adapters if name not in self.client.state.desired.started]

    @property
    def healthy(self) -> bool:
        state = self.client.state
        serving = any(not (worker.draining or worker.stuck) for worker in state.workers.values())
        starting = state.starting or self.awaited_adapters
        return serving and not starting and self.client.session.connected(time.monotonic())

    @property
    def max_model_len(self) -> int:
        """The max tokens of a prompt and its answer together that the router and the workers allow."""
        return self._limit()[0]

    def _limit(self) -> tuple[int, str]:
        """Returns `max_model_len`, and a hint for error messages if the size of the page pool sets it."""
        state = self.client.state
        context = state.max_model_len or self.facts.max_positions
        if state.largest:
            context, pool = min(context, state.largest[0]), state.largest[1]
            if pool + 1 < context:  # the last token of an answer is never computed, so it needs no room
                return pool + 1, f", because the pool holds {pool} (raise --num-pages)"
        return context, ""

    def too_long(self, cause: str, field: str) -> ContextLengthError:
        """Returns the error for a request that exceeds the context length.

        Clients recognize this error by its wording: "prompt is too long" is Anthropic's, and the last
        sentence is OpenAI's.
        """
        limit, hint = self._limit()
        rule = f"This model's maximum context length is {limit} tokens, the answer included{hint}"
        return ContextLengthError(f"{cause}. {rule}", field)

    def render(
        self, chat: Chat, loaded: Sequence[Loaded], tokenizer: Tokenizer | None = None
    ) -> Future[Rendered]:
        """Starts rendering a chat, given what was loaded for each of its attachments.

        If `tokenizer` is given, its chat template is used instead of the server's.
        """
        notes = [each if isinstance(each, str) else None for each in loaded]
        if notes:
            chat.place_pictures(notes)
        markup = self.pictures.markup if self.pictures and None in notes else None
        return chat.render(self.renderer, tokenizer or self.tokenizer, self.options, markup)

    def encode_pictured(
        self,
        prompt: str | list[int],
        params: SamplingParams,
        add_special_tokens: bool,
        loaded: Sequence[Loaded],
        numbers: Mapping[int, int] | None = None,
    ) -> Expansion:
        """Tokenizes a prompt, and expands its pictures as `Pictures.expand` does. It is never truncated."""
        assert self.pictures
        tokens = self.encode(prompt, SamplingParams(), add_special_tokens)
        expansion = self.pictures.expand(tokens, loaded, numbers)
        if (keep := self._kept_tokens(params)) is not None and len(expansion.ids) > keep:
            problem = (
                f"a prompt with images cannot be truncated, and this one has {len(expansion.ids)} tokens"
            )
            raise InvalidRequestError(problem, "truncate_prompt_tokens")
        return expansion

    def encode_turn(
        self,
        turn: Turn,
        rendered: Rendered,
        loaded: Sequence[Loaded],
        params: SamplingParams,
        add_special_tokens: bool,
    ) -> tuple[Turn, list[int]]:
        """Returns a chat's turn with any `expansion`, and its token ids as a client sees them."""
        if not rendered.pictures:
            return turn, self.encode(turn.text, params, add_special_tokens)
        expansion = self.encode_pictured(turn.text, params, add_special_tokens, loaded, rendered.pictures)
        return turn._replace(expansion=expansion), expansion.ids

    def _kept_tokens(self, params: SamplingParams) -> int | None:
        """Returns the length to which `params` truncate a prompt, if they do."""
        keep = params.truncate_prompt_tokens
        return max(1, self.max_model_len - (params.max_tokens or 1)) if keep == -1 else keep

    def encode(self, prompt: str | list[int], params: SamplingParams, add_special_tokens: bool) -> list[int]:
        """Returns the prompt's token ids, truncated as `params` asks.

        A text that is far too long is refused before all of it is tokenized.
        """
        keep, tokens = self._kept_tokens(params), prompt
        if isinstance(tokens, str):
            if self.tokenizer.exceeds(tokens, limit := max(self.max_model_len, MAX_TOKENIZED if keep else 0)):
                raise self.too_long(f"the prompt is too long: it has more than {limit} tokens", "prompt")
            tokens = self.tokenizer.encode(tokens, add_special_tokens)
        if keep is None or len(tokens) <= keep:
            return tokens
        if params.truncation_side == "right":
            return tokens[:keep]
        # As in vLLM, the start token that encoding added is cut off only if `truncation_side` is set.
        added = add_special_tokens and isinstance(prompt, str) and not params.truncation_side
        start = int(added and keep > 1 and tokens[:1] == self.tokenizer.encode("")[:1])
        return tokens[:start] + tokens[start - keep :]

    def _bad_words(self, words: list[str | list[int]]) -> list[list[int]]:
        """Returns `bad_words` as lists of token ids. A text is banned with and without a leading space."""
        texts = [space + word.lstrip() for word in words if isinstance(word, str) for space in ("", " ")]
        listed = [word for word in words if isinstance(word, list)]
        return [*listed, *filter(None, _encode_all(self.tokenizer, tuple(texts)))]

    def check(
        self,
        prompt: list[int] | PicturedPrompt,
        params: SamplingParams,
        grammar: str,
        turn: Turn | None = None,
        tenant: str = "",
        adapter: str = "",
    ) -> Checked:
        """Validates a prompt, and returns it with its parameters resolved for the workers.

        `grammar` comes from `Grammars.write`. `turn` is the rendered chat, if the prompt is one. `tenant` is
        put before the cache salt, which gives the client a prefix cache of its own. `adapter` is the digest
        of the request's adapter, if it has one.
        """
        pictured = None
        if turn and turn.expansion:
            prompt = turn.expansion.pictured()
        if isinstance(prompt, PicturedPrompt):
            # `shown` replaces only the tokens within the images, so an image token anywhere else is refused
            # below.
            pictured, prompt = prompt, prompt.shown()
        if not prompt:
            raise InvalidRequestError("the prompt is empty", "prompt")
        room = self.max_model_len - len(prompt)
        if room < 1:
            raise self.too_long(f"the prompt is too long: it has {len(prompt)} tokens", "prompt")
        vocabulary, bad_words = self.facts.vocab_size, self._bad_words(params.bad_words)
        for name, ids in (
            ("prompt", prompt),
            ("logit_bias", list(params.logit_bias)),
            ("stop_token_ids", params.stop_token_ids),
            ("allowed_token_ids", params.allowed_token_ids),
            ("bad_words", [token for word in bad_words for token in word]),
        ):
            if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= vocabulary):
                raise InvalidRequestError(f"{name} must hold token ids from 0 to {vocabulary - 1}", name)
        for name in ("max_tokens", "min_tokens"):
            if (more := getattr(params, name) or 0) > room:
                fit = f"only {room} tokens fit after the prompt's {len(prompt)}"
                raise self.too_long(f"{name} is too large: it is {more}, and {fit}", name)
        check_logprobs(params, self.options.max_logprobs, "top_logprobs" if turn else "logprobs")
        form = turn.form if turn else AnswerForm()
        # With a grammar, EOS ends the answer despite `ignore_eos`, since no token can follow a grammar's end.
        ends = () if params.ignore_eos and not grammar else self.facts.eos_token_ids
        max_tokens = min(params.max_tokens or room, self.facts.longest_answer or room)
        resolved = dataclasses.replace(
            params,
            max_tokens=max_tokens,
            min_tokens=min(params.min_tokens, max_tokens),
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            stop=[],
            # Unless the operator allows it, no client may put itself ahead of the others.
            priority=params.priority
            if self.options.scheduling_policy == "priority"
            else max(0, params.priority),
            cache_salt=tenant + params.cache_salt,
            logprobs_mode=self.options.logprobs_mode,
            adapter=adapter,
            bad_words=[*bad_words],
            stop_token_ids=[*params.stop_token_ids, *ends],
            structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
            reasoning_limit=reasoning_limit(params, max_tokens, prompt, turn and turn.form, self.tokenizer),
        )
        marks = []
        if turn and turn.expansion and pictured and self._needs_marks():
            length, moved = turn.expansion.unexpanded_length, turn.expansion.moved
            marks = token_marks(
                turn.marks, turn.text, length, self.tokenizer, moved, [pictured.images[-1].end]
            )
        elif turn and self._needs_marks():
            marks = token_marks(turn.marks, turn.text, len(prompt), self.tokenizer)
        return Checked(prompt, params, resolved, resolved.max_tokens == room, form, marks, pictured)

    def submit(self, name: str, prompts: list[Checked]) -> list[Generation]:
        """Submits the prompts of one request to the router: either all of them, or none.

        If the front end is full, it makes room by failing streams that are paused because nobody reads them.
        """
        session = self.client.session
        if self.client.ended.done():
            raise UnavailableError(str(self.client.ended.result()))
        if (excess := len(session.requests) + len(prompts) - self._max_requests) > 0:
            unread = [each for each in session.requests if isinstance(each, Generation) and each.paused]
            if len(unread) < excess:
                raise overloaded(self._max_requests)
            for stalled in unread[:excess]:
                stalled.cancel()
                stalled.fail(OverloadedError("the server is full, and this stream was not being read"))
        generations, place = [], 0
        for index, each in enumerate(prompts):
            own_name = f"{name}-{index}" if index else name
            generations.append(Generation(own_name, each, place, self.tokenizer, self.client, self.checks))
            session.submit(generations[-1])
            place += each.params.n
        self.client.wake()
        return generations

    async def update_from_folder(self, folder: str, version: str | None) -> str:
        return await self.operations.update_from_folder(folder, version, self.config, self._files)

    async def status(self) -> dict[str, Any]:
        status: dict[str, Any] = (await self.client.ask(GetStatus))[0]
        return status
