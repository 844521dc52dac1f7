"""Lays the tensors of an update over a checkpoint's, whichever of a model's names each of them uses.

A publisher's files, transformers' files and a trainer's parameters name some tensors differently, and stack
the experts or not. The result always has the checkpoint's names and layout, so a model is built from it just
as it was built at the start. Nothing here copies a tensor: a piece of one is a range of its file.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from disagg.checkpoint.tables import HEAD, Tables, same_tensor
from disagg.checkpoint.tensors import FLOATS, Stored
from disagg.errors import DisaggError

# The prefix of an earlier update's head, once a later update has brought an embedding and no head. A model
# with tied embeddings ignores that head.
_EARLIER_HEAD = f"earlier_{HEAD}."
_EMBEDDING = re.compile(r"model\.(embed_tokens|embeddings)\.")
# Publishers' spellings, and transformers' for the same tensor. They apply in this order.
_RESPELLINGS = [
    (re.compile(published), usual)
    for published, usual in {
        rf"^{_EARLIER_HEAD}": f"{HEAD}.",
        r"\.block_sparse_moe\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
        r"\.block_sparse_moe\.output_linear\.weight$": ".mlp.experts.down_proj",
        r"\.block_sparse_moe\.router\.layer\.": ".mlp.router.",
        r"\.block_sparse_moe\.": ".mlp.",
        r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
        r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
        r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
        r"\.forget_gate\.": ".",
        r"^model\.(vision_embedder|embed_vision\.multimodal_embedder)\.": "model.embed_vision.",
    }.items()
]
_STACK = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")
_CONVOLUTION, _ONE_CONVOLUTION = "conv1d.weight", re.compile(r"(.*\.)[qkv]_conv1d\.weight")
_HOST_TABLE = re.compile(r"(.*\.ngram_embedding)(\.shard_\d+)?\.weight")


class Overlay(NamedTuple):
    """A checkpoint's tensors after an update, under the checkpoint's names."""

    tensors: dict[str, Stored]
    joined: dict[str, list[Stored]]  # the tensors that lie in several places, with their pieces in order
    replaced: set[str]  # the names of the tensors that the update changes
    plain: bool  # whether every changed tensor is floats, and replaces floats of the same shape


def merged(earlier: Mapping[str, Stored], later: Mapping[str, Stored]) -> dict[str, Stored]:
    """Returns the tensors of two updates as one update: `later`, and what it leaves of `earlier`.

    If `later` replaces only some experts of a stacked tensor, both are kept. `lay_over` then prefers the
    single experts to the stack.
    """
    new = {*map(_common_name, later)}
    tables = {*map(_host_table, later)} - {""}

    def is_replaced(name: str) -> bool:
        common = _common_name(name)
        if common in new or new.intersection(_wholes(common)) or _host_table(name) in tables:
            return True
        pieces = _pieces(common, earlier[name])
        return bool(pieces) and pieces.keys() <= new

    kept = {name: stored for name, stored in earlier.items() if not is_replaced(name)}
    if any(map(_EMBEDDING.match, later)):
        kept = {re.sub(rf"^{HEAD}\.", _EARLIER_HEAD, name): stored for name, stored in kept.items()}
    return {**kept, **later}


def lay_over(
    checkpoint: Mapping[str, Stored],
    update: Mapping[str, Stored],
    tables: Tables,
    is_unread: Callable[[str], bool],
) -> Overlay:
    """Returns `checkpoint` with the tensors of `update` in place of its own.

    Raises unless each tensor of `update` fits one of the checkpoint's, or `is_unread` says that no layer
    needs it.
    """
    names = {_common_name(name): name for name in checkpoint}
    given = _by_common_name(_tied(update, tables) if tables.tied else update)

    # A host table comes whole, in any number of shards, and is checked when it is mapped.
    new_tables = {*map(_host_table, given)} & {*map(_host_table, checkpoint)} - {""}
    replaced = {name for name in given if _host_table(name) in new_tables}
    tensors = {name: stored for name, stored in checkpoint.items() if _host_table(name) not in new_tables}
    tensors |= {name: given.pop(name).stored for name in replaced}

    for common in [each for each in given if each not in names]:
        pieces = _pieces(common, given[common].stored)
        if not names.keys().isdisjoint(pieces):
            whole = given.pop(common).name
            given = {name: _Given(f"{whole} (as {name})", piece) for name, piece in pieces.items()} | given

    plain, parts = True, defaultdict[str, dict[str, _Given]](dict)
    for common, each in given.items():
        if name := names.get(common):
            plain &= _check(each, checkpoint[name], stacked=bool(_STACK.fullmatch(common)))
            tensors[name] = each.stored
            replaced.add(name)
        elif wholes := names.keys() & _wholes(common):
            parts[wholes.pop()][common] = each
        elif not is_unread(each.name):
            raise DisaggError(_unknown(each.name, common, names))
    joined: dict[str, list[Stored]] = {}
    for common, own in parts.items():
        name = names[common]
        tensors[name], joined[name] = _join(common, tensors[name], own)
        plain &= _check(_Given(name, tensors[name]), checkpoint[name], stacked=bool(_STACK.fullmatch(common)))
        replaced.add(name)
    return Overlay(tensors, joined, replaced, plain)


class _Given(NamedTuple):
    name: str  # as the update has it, for messages
    stored: Stored


def _common_name(name: str) -> str:
    for published, usual in _RESPELLINGS:
        name = published.sub(usual, name)
    return name


def _host_table(name: str) -> str:
    """Returns the module of the host table of which `name` is all or a shard, or "" for another tensor."""
    found = _HOST_TABLE.fullmatch(name)
    return found[1] if found else ""


def _by_common_name(update: Mapping[str, Stored]) -> dict[str, _Given]:
    given: dict[str, _Given] = {}
    for name, stored in update.items():
        first = given.setdefault(_common_name(name), _Given(name, stored)).name
        if first != name:
            raise DisaggError(f"the update has one tensor under two names: {first!r} and {name!r}")
    return given


def _tied(update: Mapping[str, Stored], tables: Tables) -> dict[str, Stored]:
    """Returns `update` with its embedding or its head as the one table of a tied model."""
    tied: dict[str, Stored] = {}
    for name, stored in update.items():
        if name.startswith(_EARLIER_HEAD):
            continue
        if found := _EMBEDDING.match(name) or re.match(rf"{HEAD}\.", name):
            name = f"{tables.embedding}.{name[found.end() :]}"
        if name in tied and not same_tensor(tied[name], stored):
            raise DisaggError(
                f"the update's {HEAD} differs from its embedding, and this model ties the two: "
                "send only the embedding, or start the server on weights in which they differ"
            )
        tied[name] = stored
    return tied


def _wholes(common: str) -> list[str]:
    """Returns the possible names of the stacked tensor of which the tensor `common` is a piece."""
    if found := _EXPERT.fullmatch(common):
        stacks = {"gate": ["gate_up"], "up": ["gate_up", "up"], "down": ["down"]}[found[2]]
        return [f"{found[1]}.{stack}_proj" for stack in stacks]
    found = _ONE_CONVOLUTION.fullmatch(common)
    return [found[1] + _CONVOLUTION] if found else []


def _pieces(common: str, stored: Stored) -> dict[str, Stored]:
    """Splits a tensor that stacks experts or convolutions into the separate tensors that others may store.

    Returns those pieces in order, by name, or nothing for any other tensor.
    """
    if len(stored.shape) != 3 or not math.prod(stored.shape):
        return {}
    if found := _STACK.fullmatch(common):
        experts, rows, *rest = stored.shape
        parts = found[2].split("_")
        names = [f"{found[1]}.{index}.{part}_proj.weight" for index in range(experts) for part in parts]
    elif common.endswith(f".{_CONVOLUTION}"):
        (rows, *rest), parts = stored.shape, [*"qkv"]
        names = [f"{common.removesuffix(_CONVOLUTION)}{part}_{_CONVOLUTION}" for part in parts]
    else:
        return {}
    if rows % len(parts):
        return {}
    size, shape = (stored.end - stored.start) // len(names), (rows // len(parts), *rest)
    starts = range(stored.start, stored.end, size)
    return {
        name: stored._replace(shape=shape, start=start, end=start + size)
        for name, start in zip(names, starts, strict=True)
    }


def _join(common: str, whole: Stored, given: dict[str, _Given]) -> tuple[Stored, list[Stored]]:
    """Returns a description of `whole` with the `given` pieces in place of its own, and all its pieces."""
    pieces, shape = _pieces(common, whole), whole.shape
    if given.keys() == pieces.keys() and _STACK.fullmatch(common):
        # The update replaces every expert, so its layout wins, even if the checkpoint's stack is transposed.
        first, flipped = next(iter(given.values())), whole._replace(shape=(shape[0], *shape[:0:-1]))
        others = _pieces(common, flipped)
        if others and first.stored.shape == next(iter(others.values())).shape:
            pieces, shape = others, flipped.shape
    for name, each in given.items():
        if name not in pieces:
            raise DisaggError(f"the model has no tensor {each.name!r}")
        _check(each, pieces[name], stacked=False)
        pieces[name] = each.stored
    return whole._replace(shape=shape), [*pieces.values()]


def _check(given: _Given, own: Stored, *, stacked: bool) -> bool:
    """Raises unless a tensor can replace `own`. Returns whether both are floats, and have one shape."""
    name, (_, dtype, shape, *_) = given
    if own.dtype not in FLOATS and dtype in FLOATS:
        raise DisaggError(_quantized(name, own.dtype))
    if dtype != own.dtype and not (dtype in FLOATS and own.dtype in FLOATS):
        raise DisaggError(f"{name!r} is {dtype}, and the model's is {own.dtype}")
    transposed = stacked and shape == (own.shape[0], *own.shape[:0:-1])
    if shape != own.shape and not transposed:
        raise DisaggError(f"{name!r} has the shape {list(shape)}, and the model's is {list(own.shape)}")
    return dtype in FLOATS and shape == own.shape


def _unknown(name: str, common: str, names: Mapping[str, str]) -> str:
    """Returns the error for a tensor that the checkpoint lacks."""
    module = common.removesuffix(".weight")
    if found := _STACK.fullmatch(common):
        module = f"{found[1]}.0.{found[2].split('_')[0]}_proj"
    if names.keys() & {f"{module}.qweight", f"{module}.weight_packed", f"{common}_blocks"}:
        return _quantized(name, "packed codes")
    return f"the model has no tensor {name!r}"


def _quantized(name: str, held_as: str) -> str:
    return (
        f"{name!r} is not quantized, and the checkpoint has it as {held_as}: send it in that format, or "
        "serve unquantized weights with --quantization, which rounds each update too"
    )
