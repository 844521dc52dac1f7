"""Qwen4, dense or with experts: Qwen3.5's layers over hyper-connections, with an indexer in each attention.

A mixture may add n-gram embeddings before some layers. No prediction layer is read.
"""

from collections.abc import Iterator
from functools import partial

from disagg.errors import DisaggError
from disagg.models.blocks import Block
from disagg.models.families.qwen3 import feed_forward
from disagg.models.hyper import HyperBlock, HyperStack, Mixer
from disagg.models.layers.indexed import IndexedAttention
from disagg.models.layers.ngram import NgramBlock, NgramEmbedding
from disagg.models.layers.recurrent import GatedDeltaNet
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load), stack=partial(HyperStack, mixer="model.hyper_connection_mixer"))


def _blocks(load: Loader) -> Iterator[Block]:
    kinds = load.config.layer_types("linear_attention", "full_attention")
    bias, sigmoid = load.config.flag("attention_bias"), load.config.get("output_gate_type") == "sigmoid"
    with_ngrams = _ngram_layers(load, len(kinds))
    for index, kind in enumerate(kinds):
        layer = load / f"model.layers.{index}"
        if index in with_ngrams:
            yield NgramBlock(NgramEmbedding(layer / "ple", with_ngrams.index(index)))
        mixer = Mixer(layer / "attn_hyper_connection")
        if kind == "linear_attention":
            yield HyperBlock(mixer, GatedDeltaNet(layer / "linear_attn", sigmoid_gate=sigmoid))
        else:
            yield HyperBlock(mixer, IndexedAttention(layer / "self_attn", bias=bias))
        mixer = Mixer(layer / "mlp_hyper_connection")
        yield HyperBlock(mixer, *feed_forward(layer / "mlp", index, shared=True))


def _ngram_layers(load: Loader, layers: int) -> list[int]:
    """Returns the indices of the layers with n-gram embeddings, in order. The config counts them from 1."""
    ids = load.config.get("ple_layer_ids", []) if load.config.reads("ple_layer_ids") else []
    if not isinstance(ids, list) or not all(type(each) is int and 1 <= each <= layers for each in ids):
        raise DisaggError(f"config.json: ple_layer_ids must list layers from 1 to {layers}, not {ids}")
    return sorted({each - 1 for each in ids})
