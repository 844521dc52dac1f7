"""Writes the LoRA adapters that benchmarks serve: random factors, in PEFT's format."""

import json
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from disagg.checkpoint.adapters import CONFIG, TENSORS
from disagg.checkpoint.tensors import stored_tensors

PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
EMBEDDING = "model.embed_tokens"

_TEXT_LAYER = re.compile(r"model\.(?:text_model\.|language_model\.)?layers\.")
_EMBEDDING_SCALE = 0.1  # about the size of a trained embedding's values

Shapes = dict[str, tuple[int, ...]]  # the outputs and inputs of each module to adapt


def projections(folder: Path) -> Shapes:
    """Returns the shapes of the text model's unquantized projections, in attention and in the MLPs."""
    shapes = {}
    for name, stored in stored_tensors(folder).items():
        module = name.removesuffix(".weight")
        is_plain = stored.dtype in ("BF16", "F16", "F32") and len(stored.shape) == 2
        if is_plain and _TEXT_LAYER.match(module) and module.endswith(PROJECTIONS):
            shapes[module] = stored.shape
    return shapes


def write_adapter(folder: Path, shapes: Shapes, rank: int, seed: int) -> Path:
    """Writes an adapter into the new `folder`, and returns it. The inputs of `EMBEDDING` are the tokens."""
    random = np.random.default_rng(seed)
    tensors: dict[str, NDArray[np.floating]] = {}
    for module, (outputs, inputs) in shapes.items():
        a = random.standard_normal((rank, inputs), np.float32)
        b = random.standard_normal((outputs, rank), np.float32) / (2 * rank**0.5)
        name = f"base_model.model.{module}.lora_"
        if module == EMBEDDING:
            tensors |= {f"{name}embedding_A": a * _EMBEDDING_SCALE, f"{name}embedding_B": b}
        else:
            tensors |= {f"{name}A.weight": a / (2 * inputs**0.5), f"{name}B.weight": b}
    folder.mkdir()
    save_file(tensors, folder / TENSORS)
    targets = sorted({module.rpartition(".")[2] for module in shapes})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / CONFIG).write_text(json.dumps(config))
    return folder
