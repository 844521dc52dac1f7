"""Which files hold a checkpoint's weights, and where each tensor lies in them."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from disagg.checkpoint.config import read_json
from disagg.errors import DisaggError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32")  # the dtypes of a tensor that no format has quantized

# Publishers' names for the module that a text-only model calls `model`.
_PUBLISHED_PREFIX = re.compile(r"^(model\.(language|text)_model|language_model\.model|backbone)\.")
# These match the names of tensors in the parts of a model that take images, and sound.
OF_TOWER = re.compile(
    r"(model\.)?(visual|vision_\w+|embed_vision|connector|multi_modal_projector|mm_projector)\."
)
OF_SOUND = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")


class Stored(NamedTuple):
    """One tensor's dtype, shape and place in a safetensors file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # in bytes, from the start of the file
    end: int


def shard_names(folder: Path) -> list[str]:
    """Returns the names of the files that the safetensors index lists, or none if there is no index."""
    return sorted({str(name) for name in _index(folder).values()})


def _index(folder: Path) -> dict[str, object]:
    """Returns each tensor's file, as the safetensors index lists them, or nothing if there is no index."""
    if not (folder / INDEX).exists():
        return {}
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise DisaggError(f"{folder / INDEX} has no weight_map")
    return shards


def weight_files(folder: Path) -> list[Path]:
    """Returns a checkpoint's safetensors files, and raises if one is missing."""
    names = [SINGLE] if (folder / SINGLE).exists() else shard_names(folder) or [SINGLE]
    for name in names:
        if not (folder / name).is_file():
            cause = other_format(path.name for path in folder.iterdir())
            raise DisaggError(f"weight file {folder / name} is missing" + (f": {cause}" if cause else ""))
    return [folder / name for name in names]


def has_weights(folder: Path) -> bool:
    """Returns whether all of a checkpoint's safetensors files are in its folder."""
    try:
        return bool(weight_files(folder))
    except DisaggError:
        return False


def other_format(files: Iterable[str]) -> str | None:
    """Returns an explanation for the user if these files hold weights only in an unsupported format."""
    suffixes = {Path(name).suffix for name in files}
    if ".safetensors" in suffixes:
        return None
    if ".gguf" in suffixes:
        return "the weights are GGUF, and only safetensors are read; name the model that they were made from"
    if suffixes & {".bin", ".pt", ".pth"}:
        return "the weights are pickled, and only safetensors are read; save them again with transformers"
    return None


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """Returns where each tensor of a checkpoint lies, under the name that transformers gives it."""
    return {name: stored for path in weight_files(folder) for name, stored in read_header(path).items()}


def tensor_names(folder: Path) -> set[str]:
    """Returns the names in `stored_tensors`. Until the weights are there, those of the index, if any."""
    return {*(stored_tensors(folder) if has_weights(folder) else map(usual_name, _index(folder)))}


def usual_name(name: str) -> str:
    """Returns the name that transformers gives a tensor that was saved as `name`."""
    # transformers saves Kimi K2.5's layers under the name that its publisher gives only to the tower's.
    name = name.replace("language_model.model.blocks.", "language_model.model.layers.")
    return _PUBLISHED_PREFIX.sub("model.", name).removeprefix("language_model.")


def read_header(path: Path) -> dict[str, Stored]:
    """Returns where each tensor of one safetensors file lies."""
    try:
        # `safe_open` checks the header against the file's length, but does not give the tensors' offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise DisaggError(f"weight file {path} is truncated or damaged: {error}") from None
    tensors.pop("__metadata__", None)
    return {
        usual_name(name): Stored(
            path, entry["dtype"], tuple(entry["shape"]), *(8 + length + at for at in entry["data_offsets"])
        )
        for name, entry in tensors.items()
    }
