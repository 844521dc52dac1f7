"""`Pictures`: loads a request's pictures within a front end's limits, and puts them into its prompt."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from disagg.api.chat_parts import Attachment, left_out
from disagg.api.intake import Stay
from disagg.checkpoint.hub import Checkpoint
from disagg.checkpoint.vision import NoTower, read_vision
from disagg.errors import InvalidRequestError
from disagg.images.expansion import Expansion
from disagg.images.families import Processors
from disagg.images.library import Library, Picture
from disagg.images.processor import Json, Processor
from disagg.images.sources import Sources, is_fetched
from disagg.settings.options import FrontEndOptions
from disagg.text import Tokenizer
from disagg.text.pictured_template import Markup

MAX_FETCHED_BYTES = 128 << 20  # the limit on the files that one request names by URL, until they are decoded

Loaded = Picture | str  # a picture, or the note that the model is shown in its place


class Context(Protocol):
    """What `Pictures` needs of a front end: the max length of a prompt, and the error for a longer one.

    Agents shorten their history when they get that error.
    """

    @property
    def max_model_len(self) -> int: ...

    def too_long(self, cause: str, field: str) -> InvalidRequestError: ...


def why_no_pictures(checkpoint: Checkpoint, options: FrontEndOptions) -> str:
    """Returns why the server reads no pictures, or "" if it reads them."""
    try:
        Processors(checkpoint, read_vision(checkpoint.config()))
    except NoTower as error:
        return str(error)
    return "" if options.max_images else "--limit-mm-per-prompt allows no image"


def count_tokens(loaded: Sequence[Loaded]) -> int:
    """Returns the number of tokens in all the pictures' tiles."""
    return sum(each.plan.num_tokens for each in loaded if isinstance(each, Picture))


def as_notes(attachments: Sequence[Attachment], reason: str) -> list[Loaded]:
    """Returns a text note for each picture, for a server that reads no pictures because of `reason`.

    Only a tool's picture can become a note. Any other makes the request invalid.
    """
    for attachment in attachments:
        if not attachment.from_tool:
            raise InvalidRequestError(
                f"{attachment.field}: an image cannot be read: {reason}. The server takes only text, so "
                "describe the image in words or leave it out",
                attachment.field,
            )
    return [left_out(each.kind, "this model reads only text") for each in attachments]


class Pictures:
    """Loads and expands requests' pictures, for a front end whose model has a vision tower.

    `load` must run on the front end's event loop. Any thread may call the other methods.
    """

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, options: FrontEndOptions, context: Context
    ) -> None:
        self._processors = Processors(checkpoint, read_vision(checkpoint.config()))
        self._tokenizer, self._options, self._context = tokenizer, options, context
        self._sources, self.library = Sources(options), Library(options)

    @property
    def markup(self) -> Markup:
        """How a chat's text spells a picture."""
        spelling, processor = self._tokenizer.spelling, self._processors.default
        token = processor.placeholder
        if not spelling(token):
            raise InvalidRequestError(f"the model's tokenizer lacks its image token, {token}", "messages")
        return Markup(spelling(token), "".join(map(spelling, processor.markup)))

    async def load(
        self,
        attachments: Sequence[Attachment],
        kwargs: Json,
        scope: str = "",
        stay: Stay | None = None,
        *,
        decode: bool = True,
    ) -> list[Loaded]:
        """Returns each attachment's picture, or a text note for a tool's picture that cannot be read.

        Nothing is decoded until every header has been read, and the pictures are known to fit the context.
        `kwargs` are the request's `mm_processor_kwargs`. Requests share decoded pictures if they have the
        same `scope`. A `stay` is charged for the files that are fetched, and for the pixels.
        """
        context, field = self._context, attachments[0].field
        if (count := len(attachments)) > (limit := self._options.max_images):
            cause = f"it has {count} images, and the limit is {limit} (--limit-mm-per-prompt)"
            raise context.too_long(f"the prompt is too long: {cause}", field)
        processor = await asyncio.to_thread(self._processors.for_request, kwargs)
        loaded = await self._measure(attachments, processor, scope, stay)
        pictures = {index: each for index, each in enumerate(loaded) if isinstance(each, Picture)}
        if not decode:
            return loaded
        if (count := count_tokens(loaded)) >= context.max_model_len:
            raise context.too_long(f"the prompt is too long: its images alone have {count} tokens", field)
        if stay:
            nbytes = sum({each.key: each.plan.nbytes for each in pictures.values()}.values())
            await stay.pixels.wait_for(nbytes, self._options.body_timeout, "these images' pixels")
        for index, picture in pictures.items():
            with _or_note(attachments, index, loaded):
                await self.library.decode(picture)
        if stay:
            stay.downloads.keep(0)
        return loaded

    async def _measure(
        self, attachments: Sequence[Attachment], processor: Processor, scope: str, stay: Stay | None
    ) -> list[Loaded]:
        """Gets each attachment's file, and reads its header."""
        options, fetched = self._options, 0
        if stay and (urls := sum(is_fetched(each.source) for each in attachments)):
            most = min(urls * options.max_image_bytes, MAX_FETCHED_BYTES + options.max_image_bytes)
            await stay.downloads.wait_for(most, options.body_timeout, "these images' files")
        loaded: list[Loaded] = [""] * len(attachments)
        distinct: dict[bytes, Picture] = {}
        for index, attachment in enumerate(attachments):
            with _or_note(attachments, index, loaded):
                charged = stay and is_fetched(attachment.source)
                if charged and fetched > MAX_FETCHED_BYTES:
                    raise InvalidRequestError(f"the URLs before it have over {MAX_FETCHED_BYTES:,} new bytes")
                encoded = await self._sources.read(attachment.source)
                picture = await self.library.measure(encoded, processor, scope)
                # A tool's picture that exceeds the context becomes a note, because an agent could not get
                # past it by shortening its history.
                if attachment.from_tool and (count := picture.plan.num_tokens) >= self._context.max_model_len:
                    raise InvalidRequestError(f"its {count} tokens do not fit the model's context")
                if charged and picture.encoded and picture.key not in distinct:
                    fetched += picture.encoded.nbytes
                loaded[index] = distinct.setdefault(picture.key, picture)
        return loaded

    def expand(
        self, tokens: list[int], loaded: Sequence[Loaded], numbers: Mapping[int, int] | None = None
    ) -> Expansion:
        """Returns the prompt with its pictures' tokens in place of their placeholders.

        `numbers` maps the index of a placeholder among the prompt's to the index of its picture in `loaded`,
        as `Rendered.pictures` does. Without it, the nth placeholder stands for the nth picture.
        """
        processor = self._processors.default
        places = [place for place, token in enumerate(tokens) if token == processor.placeholder]
        if numbers is None:
            numbers = {number: number for number in range(len(loaded))}
            matches = len(places) == len(loaded)
        else:
            matches = len(places) > max(numbers)
        if not matches:
            name = self._tokenizer.spelling(processor.placeholder)
            problem = f"the prompt has {len(places)} of the token {name} ({processor.placeholder})"
            raise InvalidRequestError(f"{problem}, and needs one for each of {len(numbers)} images", "prompt")
        pictures = [each for number in numbers.values() if isinstance(each := loaded[number], Picture)]
        chosen = [places[index] for index in numbers]
        return Expansion(
            tokens, chosen, pictures, processor, lambda text: self._tokenizer.encode(text, False)
        )


@contextlib.contextmanager
def _or_note(attachments: Sequence[Attachment], index: int, loaded: list[Loaded]) -> Iterator[None]:
    """Handles an `InvalidRequestError` about the picture `attachments[index]`.

    A tool's picture becomes a note in `loaded`. For any other, the error is raised with the picture's number.
    """
    try:
        yield
    except InvalidRequestError as error:
        if not (attachment := attachments[index]).from_tool:
            raise InvalidRequestError(
                f"image {index + 1} cannot be read: {error}", attachment.field
            ) from None
        loaded[index] = left_out(attachment.kind, str(error))
