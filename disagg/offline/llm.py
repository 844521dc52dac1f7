"""The `LLM` class, which generates from Python. A script for vLLM's `LLM` needs only another import."""

import asyncio
import itertools
import logging
import queue
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from os import PathLike, fspath
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args

from disagg.api.chat import Chat, Turn
from disagg.api.chat_parts import Attachment
from disagg.api.generation import Checked
from disagg.api.openai.bodies import validate
from disagg.api.pictures import Loaded, as_notes
from disagg.errors import DisaggError, InvalidRequestError, UnavailableError
from disagg.launcher.embedded import Embedded
from disagg.offline.adapters import LoRARequest
from disagg.offline.arguments import for_each_prompt, plain, prompt_list, read_prompt, read_tokenization
from disagg.offline.outputs import Completion, Output, TokenLogprobs, UnfinishedError
from disagg.progress import progress_bar
from disagg.protocol.desired import PauseMode
from disagg.protocol.images import PicturedPrompt
from disagg.protocol.sampling_params import SamplingParams
from disagg.settings import vllm_options
from disagg.settings.options import Policy
from disagg.text.answer import AnswerForm
from disagg.text.parsers.parts import Answer
from disagg.text.template import Message, read_template

Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
T = TypeVar("T")

_REQUESTS_AT_ONCE = 512

log = logging.getLogger(__name__)


class _Request(NamedTuple):
    checked: Checked
    text: str | None


class LLM:
    """A server inside this program, with `prefill` prefill workers and `decode` decode workers.

    The other options are the flags of `disagg serve`, or vLLM's.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        prefill: int | None = None,
        decode: int | None = None,
        *,
        policy: Policy = "strict",
        prefill_tp: int | None = None,
        decode_tp: int | None = None,
        tensor_parallel_size: int | None = None,
        revision: str | None = None,
        scheduling_policy: Literal["fcfs", "priority"] = "priority",
        **options: Any,
    ) -> None:
        """Starts the router and the workers.

        By default there is one prefill worker. If `tensor_parallel_size` is given, that default worker is
        left out when it would have to share a GPU.

        Priorities count under either `scheduling_policy`, since there are no other clients to protect.
        """
        if scheduling_policy not in ("fcfs", "priority"):
            raise DisaggError(f"scheduling_policy must be fcfs or priority, not {scheduling_policy!r}")
        options = vllm_options.translate(options) | ({} if decode is None else {"decode": decode})
        if tensor_parallel_size is not None:
            options["tp"] = tensor_parallel_size
        elif prefill is None:
            prefill = 1
        options |= {"prefill_tp": prefill_tp, "decode_tp": decode_tp}
        self._server = Embedded(fspath(model), revision, prefill=prefill, policy=policy, **options)
        self._frontend, self._names = self._server.frontend, itertools.count()
        self.tokenizer, self._operations = self._frontend.tokenizer, self._frontend.operations
        self._loaded: dict[str, LoRARequest] = {}  # the request that each name was last loaded for

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: object = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: Adapters = None,
        priority: Priority = None,
        on_text: Callable[[int, str], None] | None = None,
        on_output: Callable[[int, Output], None] | None = None,
    ) -> list[Output]:
        """Returns an output for each prompt, in order. If any prompt is invalid, none is run.

        A prompt that fails while it runs has the reason in its output's `error`. If all fail, the first one's
        error is raised. If no worker is left, `UnfinishedError` is raised, with the outputs that had
        finished.

        `priority` is one value for all prompts or one for each, and overrides that of the sampling
        parameters. The lowest is served first. `lora_request` is one adapter for all, or a list with an
        adapter or None for each.

        `on_text` gets a prompt's index and the new text of its first sample. `on_output` gets the index and
        the finished output. Both run on the calling thread.
        """
        special, cut = read_tokenization(tokenization_kwargs, default=True)

        def check(prompt: Any, own: SamplingParams) -> _Request:
            given, attachments, kwargs, changes = read_prompt(prompt)
            own = own.clone(**cut | changes)
            if loaded := self._load(attachments, kwargs):
                expansion = self._frontend.encode_pictured(given, own, special, loaded)
                checked = self._check(expansion.pictured(), own)
            else:
                checked = self._check(self._frontend.encode(given, own, special), own)
            return _Request(checked, given if isinstance(given, str) else None)

        params = sampling_params or params or SamplingParams()
        requests = self._checked(prompt_list(prompts), params, priority, lora_request, check)
        return self._answer(requests, bool(use_tqdm), on_text, on_output)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        use_tqdm: object = True,
        *,
        sampling_params: Params = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: Adapters = None,
        priority: Priority = None,
        on_text: Callable[[int, str], None] | None = None,
        on_output: Callable[[int, Output], None] | None = None,
        **fields: Any,
    ) -> list[Output]:
        """Answers one conversation or several, as `generate` answers prompts.

        With no `params`, each answer runs to its end. `fields` are those of a chat request over HTTP, such as
        `tools`, `tool_choice` and `chat_template_kwargs`.
        """
        frontend, given = self._frontend, {name: value for name, value in fields.items() if value is not None}
        special, cut = read_tokenization(tokenization_kwargs, default=False)
        tokenizer = (
            self.tokenizer.with_template(read_template(chat_template)) if chat_template else self.tokenizer
        )

        def check(conversation: Sequence[Message], own: SamplingParams) -> _Request:
            body, own = validate(Chat, given | {"messages": conversation}), own.clone(**cut)
            loaded = self._load(body.attachments(), body.mm_processor_kwargs)
            rendered = _result(frontend.render(body, loaded, tokenizer))
            turn = body.turn(
                rendered, tokenizer, frontend.options, split_reasoning=bool(own.structured_outputs)
            )
            turn, prompt = frontend.encode_turn(
                turn, rendered, loaded, own, body.add_special_tokens or special
            )
            return _Request(self._check(prompt, own, turn), turn.text)

        listed: Sequence[Any] = [messages] if messages and isinstance(messages[0], Mapping) else messages
        params = sampling_params or params or SamplingParams(max_tokens=None)
        requests = self._checked(listed, params, priority, lora_request, check)
        return self._answer(requests, bool(use_tqdm), on_text, on_output)

    def _load(self, attachments: list[Attachment], kwargs: dict[str, Any]) -> list[Loaded]:
        pictures, why_not = self._frontend.pictures, self._frontend.why_no_pictures
        if why_not or not (attachments and pictures):
            return as_notes(attachments, why_not)
        return self._server.run(pictures.load(attachments, kwargs))

    def _check(
        self, prompt: list[int] | PicturedPrompt, params: SamplingParams, turn: Turn | None = None
    ) -> Checked:
        """Checks a request. As in vLLM, a `max_tokens` that exceeds the context is lowered, not refused."""
        tokens = prompt.tokens if isinstance(prompt, PicturedPrompt) else prompt
        room = self._frontend.max_model_len - len(tokens)
        if room > 0:
            max_tokens = params.max_tokens and min(params.max_tokens, room)
            params = params.clone(max_tokens=max_tokens, min_tokens=min(params.min_tokens, room))
        return self._frontend.check(prompt, params, self._grammar(params, turn), turn, adapter=params.adapter)

    def _grammar(self, params: SamplingParams, turn: Turn | None = None) -> str:
        form = turn.form if turn else AnswerForm()
        return _result(self._frontend.grammars.write(params.structured_outputs, form))

    def _checked(
        self,
        prompts: Sequence[T],
        params: SamplingParams | Sequence[SamplingParams],
        priority: Priority,
        lora_request: Adapters,
        check: Callable[[T, SamplingParams], _Request],
    ) -> list[_Request]:
        """Returns a request for each prompt, made by `check`. Among several, an error names its prompt."""
        each_params = for_each_prompt(params, len(prompts), "SamplingParams")
        priorities = for_each_prompt(plain(priority), len(prompts), "priorities")
        adapters = self._digests(for_each_prompt(lora_request, len(prompts), "LoRARequests"))
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, each_params, strict=True)):
            try:
                if not isinstance(own, SamplingParams):
                    raise InvalidRequestError(f"it needs disagg's SamplingParams, not a {type(own)}")
                if priorities[index] is not None:
                    own = own.clone(priority=plain(priorities[index]))
                if own.adapter != adapters[index]:
                    own = own.clone(adapter=adapters[index])
                requests.append(check(prompt, own))
            except InvalidRequestError as error:
                where = f"prompt {index + 1}: " if len(prompts) > 1 else ""
                raise type(error)(f"{where}{error}", error.field) from None
        return requests

    def _digests(self, requests: Sequence[LoRARequest | None]) -> list[str]:
        """Loads the adapters that are not loaded yet, and returns the digest of each, or "" for a None."""
        named: dict[str, LoRARequest] = {}
        for request in (each for each in requests if each is not None):
            if not isinstance(request, LoRARequest):
                raise InvalidRequestError(f"lora_request needs disagg's LoRARequest, not a {type(request)}")
            if named.setdefault(request.name, request).path != request.path:
                raise InvalidRequestError(f"two adapters are named {request.name}", "lora_request")
        for name, request in named.items():
            if request.load_inplace or self._loaded.get(name) != request:
                self._server.run(self._operations.load_adapter(name, request.path, replace=True))
                self._loaded[name] = request
        digests = {each.name: each.bundle.digest for each in self._operations.desired.adapters}
        return [digests[request.name] if request else "" for request in requests]

    def _answer(
        self,
        requests: list[_Request],
        with_bar: bool,
        on_text: Callable[[int, str], None] | None,
        on_output: Callable[[int, Output], None] | None,
    ) -> list[Output]:
        """Runs the requests on the front end's thread, and their callbacks on the calling thread."""
        if self._operations.sleeping:
            raise DisaggError("this LLM is asleep: call wake_up first")
        calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

        def later(callback: Callable[[int, T], None] | None) -> Callable[[int, T], None]:
            return lambda index, value: calls.put(partial(callback, index, value)) if callback else None

        def finished(index: int, output: Output) -> None:
            advance()
            if on_output:
                on_output(index, output)

        future = self._server.submit(self._generate(requests, later(on_text), later(finished)))
        future.add_done_callback(lambda _: calls.put(None))
        try:
            with progress_bar("Generating", len(requests), shown=with_bar and not on_text) as advance:
                while call := calls.get():
                    call()
            outputs = future.result()
        finally:
            future.cancel()  # on Ctrl-C, or a callback's exception
        errors = {number: output.error for number, output in enumerate(outputs, 1) if output.error}
        if errors and len(errors) == len(outputs):
            raise errors[1]
        for number, error in errors.items():
            log.warning("prompt %d failed: %s", number, error)
        return outputs

    async def _generate(
        self,
        requests: list[_Request],
        on_text: Callable[[int, str], None],
        on_output: Callable[[int, Output], None],
    ) -> list[Output]:
        outputs: dict[int, Output] = {}
        pending = iter(sorted(enumerate(requests), key=lambda each: each[1].checked.params.priority))

        async def work() -> None:
            for index, request in pending:
                outputs[index] = await self._one(request, partial(on_text, index))
                on_output(index, outputs[index])

        tasks = [asyncio.create_task(work()) for _ in requests[:_REQUESTS_AT_ONCE]]
        try:
            await asyncio.gather(*tasks)
        except UnavailableError as error:
            raise UnfinishedError(str(error), [*map(outputs.get, range(len(requests)))]) from None
        finally:
            for task in tasks:
                task.cancel()
        return [outputs[index] for index in range(len(requests))]

    async def _one(self, request: _Request, on_text: Callable[[str], None]) -> Output:
        params, name = request.checked.params, str(next(self._names))
        [generation] = self._frontend.submit(f"llm-{name}", [request.checked])
        samples, answers = [Completion(index=n) for n in range(params.n)], [Answer() for _ in range(params.n)]
        failure = None
        try:
            async for updates in generation:
                for update in updates:
                    sample = samples[update.sample]
                    sample.text += update.text if params.detokenize else ""
                    answers[update.sample].add(update.parts or ())
                    sample.finish_reason = answers[update.sample].finish_reason(update.finish_reason)
                    sample.stop_reason, sample.weight_versions = update.stop_reason, update.weight_versions
                    if update.choice:
                        sample.token_ids.append(update.choice.token)
                    if update.choice and params.logprobs is not None:
                        sample.logprobs.append(TokenLogprobs(update.choice, self.tokenizer))
                    if update.text and not update.sample:
                        on_text(update.text)
        except UnavailableError:  # end the whole call: the other prompts would find no worker either
            raise
        except DisaggError as error:
            failure = error
        finally:
            generation.cancel()
        for sample, answer in zip(samples, answers, strict=True):
            sample.reasoning, sample.tool_calls = answer.reasoning, answer.calls
            sample.finish_reason = sample.finish_reason or "error"
        scores = [TokenLogprobs(choice, self.tokenizer) for choice in generation.prompt_logprobs()]
        return Output(
            **vars(samples[0]),
            outputs=samples,
            prompt_token_ids=generation.prompt,
            prompt_logprobs=None if params.prompt_logprobs is None else [None, *scores],
            cached_tokens=generation.cached_tokens,
            handoff=generation.handoff,
            prompt=request.text,
            request_id=name,
            error=failure,
        )

    def check(self, prompt: Sequence[int], params: SamplingParams) -> int:
        """Returns the max tokens that the request may generate. Raises if its `max_tokens` does not fit."""
        params = params.clone()
        tokens = self._frontend.encode(list(prompt), params, False)
        return self._frontend.check(tokens, params, self._grammar(params)).max_tokens

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the sampling defaults of the model's generation_config.json."""
        defaults: dict[str, Any] = self._frontend.facts.sampling_defaults
        return SamplingParams(**defaults)

    def get_tokenizer(self) -> Any:
        """Returns a transformers tokenizer, which scripts for vLLM expect. `self.tokenizer` is disagg's."""
        try:
            from transformers import AutoTokenizer
        except ImportError:
            raise DisaggError("get_tokenizer needs transformers: pip install transformers") from None
        return AutoTokenizer.from_pretrained(self._server.checkpoint.tokenizer)

    def status(self) -> dict[str, Any]:
        """Returns the workers and counters, as a server does at /status."""
        return self._server.run(self._frontend.status())

    def unload_lora(self, name: str) -> None:
        """Frees the memory of the adapter with this name. A later `LoRARequest` loads it again."""
        self._loaded.pop(name, None)
        self._server.run(self._operations.unload_adapter(name))

    def update_weights_from_disk(self, folder: str | PathLike[str], weight_version: str | None = None) -> str:
        """Replaces some or all of the weights with the tensors in `folder`, and returns the new version.

        Either every worker gets the new weights, or none does.
        """
        return self._server.run(self._frontend.update_from_folder(fspath(folder), weight_version))

    def get_weight_version(self) -> str:
        return self._operations.desired.version

    def update_weight_version(self, new_version: str) -> None:
        """Renames the current weights."""
        self._server.run(self._operations.rename_weights(new_version))

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Forgets every cached prefix, a store's too, and returns whether that was done."""
        return self._server.run(self._operations.reset_caches(running=bool(reset_running_requests)))

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Frees the workers' caches, and at level 2 their weights too, until `wake_up`."""
        if type(level) is not int or not 0 <= level <= 2:
            raise InvalidRequestError(f"level must be 0, 1 or 2, not {level!r}", "level")
        if mode not in get_args(PauseMode):
            raise InvalidRequestError(f"mode must be abort, wait or keep, not {mode!r}", "mode")
        self._server.run(self._operations.sleep(level, mode))

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Ends a sleep, unless `tags` are given and lack "kv_cache". Returns whether the LLM is awake."""
        return self._server.run(self._operations.wake_up([tags] if isinstance(tags, str) else tags))

    def is_sleeping(self) -> bool:
        return self._operations.sleeping

    def close(self) -> None:
        """Stops the router and the workers. A second call does nothing."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _result(future: Future[T]) -> T:
    """Returns the result of a sandbox's job, and cancels the job on Ctrl-C."""
    try:
        return future.result()
    finally:
        future.cancel()
