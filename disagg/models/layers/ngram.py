"""N-gram embeddings (Qwen4's PLE): rows of a huge table, chosen by hashing each token with those before it.

Every rank computes the whole layer, and reads the same table in host memory.
"""

import math
from collections.abc import Iterator
from itertools import count, islice

from torch import Tensor

from disagg.errors import DisaggError
from disagg.kernels.interface import Batch
from disagg.kernels.ngram import GateSpec, Hashing
from disagg.models.blocks import Block
from disagg.models.loader import Loader
from disagg.models.parallel.heads import Heads
from disagg.models.parts import LATEST, Part
from disagg.models.residual import Stream
from disagg.models.saved_rows import SavedRows

_LINE = 16  # a slot keeps whole cache lines of tokens, so that the states after them stay aligned
_MAX_VOCABULARY = 1 << 24  # a slot keeps tokens as fp32, which is exact up to here
_MAX_HEAD_ROWS = 1 << 40  # beyond any memory, and small enough to find primes quickly


class NgramEmbedding:
    """A layer that adds a gated embedding to each stream, and then a dilated convolution of those addends.

    The slot keeps the latest tokens, and the convolution's latest inputs. A sequence with drafts leaves both
    unwritten, and the layer saves the batch's rows for `apply_accepted`.
    """

    def __init__(self, load: Loader, index: int) -> None:
        """Loads the model's `index`-th layer of this kind, counted from 0."""
        config, self.kernels = load.config, load.kernels
        hashing = _hashing(load / "ple_embedding", index)
        heads, embedded = len(hashing.sizes), config.size("ple_embed_dim", load.hidden)
        if embedded % heads:
            raise DisaggError(f"config.json: {heads} n-gram heads do not divide ple_embed_dim ({embedded})")
        multiple = config.size("make_ngram_vocab_size_divisible_by")
        rows = -(-sum(hashing.sizes) // multiple) * multiple
        table = load.host_table("ple_embedding.ngram_embedding", rows, embedded // heads)
        self.table = self.kernels.ngram.table(table, hashing)

        streams, width = config.size("hc_count"), config.size("ple_conv_kernel_size")
        if width < 2:
            raise DisaggError(f"config.json: ple_conv_kernel_size={width} is not implemented")
        channels = streams * load.hidden
        keys = load.linear("key_proj", channels, inputs=embedded, exact=True, replicated=True)
        self.project = load.matrix(
            [keys, load.linear("value_proj", load.hidden, inputs=embedded, exact=True, replicated=True)]
        )
        query, key, output = (
            load.norm(f"norm_{name}", channels, offset=1) for name in ("query", "key", "conv")
        )
        self.gate = GateSpec(streams, query, key, output, load.eps)
        self.taps = load.fp32_param(load.read("conv1d.weight", channels, 1, width)[:, 0].T)

        longest = len(hashing.multipliers)  # which is also the convolution's dilation
        self.parts = self.tokens, self.inputs = (
            _declare_history(load, "tokens", -(-(longest - 1) // _LINE) * _LINE, 1, "float32"),
            _declare_history(load, "inputs", (width - 1) * longest, channels, load.dtype),
        )
        self._saved = {part: SavedRows() for part in self.parts}

    def add(self, streams: Tensor, batch: Batch) -> None:
        ngram = self.kernels.ngram
        embedded = ngram.embed(self.table, self.tokens.tensor, batch)
        x = ngram.gate_add(streams, self.kernels.linear(embedded, self.project), self.gate)
        ngram.convolve_add(streams, x, self.taps, self.inputs.tensor, batch)
        for part, rows in ((self.tokens, batch.tokens.view(-1, 1)), (self.inputs, x)):
            ngram.advance(rows, part.tensor, batch)
            self._saved[part].save(rows, batch)

    def apply_accepted(self, batch: Batch, rows: Tensor) -> None:
        """Advances the state slots by the given `rows` of the last batch that had drafts."""
        for part in self.parts:
            self.kernels.ngram.advance(self._saved[part].select(rows), part.tensor, batch)


class NgramBlock(Block):
    """A block whose n-gram embedding adds to the streams of hyper-connections directly, with no mixer."""

    def __init__(self, embedding: NgramEmbedding) -> None:
        super().__init__(embedding.gate.query_norm)
        self.embedding, self.cached = embedding, [embedding]

    def update(self, stream: Stream, batch: Batch) -> None:
        self.embedding.add(stream.finish(), batch)


def _declare_history(load: Loader, name: str, length: int, width: int, dtype: str) -> Part:
    whole = Heads(1, length * width, range(1))  # as a single head, of which every rank holds a copy
    return load.declare(name, LATEST, (length, width), [whole], dtype)


def _hashing(load: Loader, index: int) -> Hashing:
    """Returns a layer's rule of hashing. The model's heads have consecutive primes as their sizes."""
    config = load.config
    longest, vocabulary = config.size("ngram_size"), config.size("vocab_size")
    base = config.size("ngram_vocab_size_base")
    if longest < 2:
        raise DisaggError(f"config.json: ngram_size must be at least 2, not {longest}")
    if vocabulary > _MAX_VOCABULARY or base > _MAX_HEAD_ROWS:
        raise DisaggError(
            "config.json: vocab_size or ngram_vocab_size_base is too large for n-gram embeddings"
        )
    match config.get("eos_token_id"):
        case int(end_of_text) | [int(end_of_text), *_] if 0 <= end_of_text < vocabulary:
            pass
        case other:
            raise DisaggError(f"config.json: n-gram embeddings need a token as eos_token_id, not {other}")

    largest = ((1 << 63) - 1) // vocabulary
    multipliers = load.integers("layer_multipliers", [largest // (2 + each) for each in range(longest)])
    if not all(0 < each <= largest for each in multipliers):
        raise DisaggError(f"the checkpoint's layer_multipliers must be from 1 to {largest}")
    heads = (longest - 1) * config.size("heads_per_ngram")
    hashing = Hashing(multipliers, [*islice(_primes(base), index * heads, (index + 1) * heads)], end_of_text)
    for name, implied in (
        ("ngram_heads_vocab_sizes", hashing.sizes),
        ("ngram_heads_offsets", hashing.offsets),
    ):
        if load.integers(name, implied) != implied:
            raise DisaggError(f"the checkpoint's {name} are not the {implied} that config.json implies")
    return hashing


def _primes(least: int) -> Iterator[int]:
    """Yields the primes from `least` on."""
    for number in count(max(least, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number
