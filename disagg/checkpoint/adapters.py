"""Reads LoRA adapters in PEFT's format: their config, and which tensors are the factors of which module."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from safetensors import safe_open

from disagg.checkpoint.config import read_json
from disagg.checkpoint.tensors import FLOATS, Stored, read_header
from disagg.errors import DisaggError

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
CONFIG_KEY = "adapter_config"  # where a bundle's metadata has the config

# Options that matter only while training, or that only chose the modules which the tensors now name.
_IGNORED = """
    astra_config auto_mapping base_model_name_or_path corda_config ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode layers_pattern layers_to_transform loftq_config lora_dropout
    lora_ga_config megatron_core merge_weights peft_version qalora_group_size revision runtime_config
    target_modules task_type
"""
_NOTES = "unsloth_"  # begins the keys in which Unsloth records how it trained
# Options that are not implemented, each with its description for the error. An option that is listed nowhere
# is refused too, if it is set.
_LACKING = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were trained whole",
    "bias": "trained biases",
    "lora_bias": "a bias in lora_B",
    "trainable_token_indices": "trained embeddings of single tokens",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeated layers",
    "use_qalora": "QA-LoRA",
}
# The values of `init_lora_weights` that leave the base weights unchanged.
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")
_FIXED_STACKS = (0, 19, 1)  # earlier releases of PEFT may swap the inputs and outputs of stacked experts
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TABLE = re.compile(r"(.*\b(?:lm_head|embed_tokens|embeddings))(?:\.base_layer)?\.weight")
_Rank = Annotated[int, msgspec.Meta(ge=1)]


class AdapterConfig(msgspec.Struct, frozen=True):
    """The options of adapter_config.json that decide an adapter's results. The defaults are PEFT's."""

    r: _Rank = 8
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []
    may_swap_stacks: bool = False  # not an option: it follows from `peft_version`

    def rank(self, name: str) -> int:
        return int(_by_pattern(self.rank_pattern, name, self.r))

    def scale(self, name: str) -> float:
        """Returns the number that multiplies the factors' product in the module or parameter `name`."""
        rank, alpha = self.rank(name), _by_pattern(self.alpha_pattern, name, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{each}") for each in self.target_parameters)


class Pair(NamedTuple):
    """The two factors of one module, or of one tensor that stacks a layer's experts."""

    a: Stored
    b: Stored
    rank: int
    scale: float
    embedding: bool  # whether the factors are in PEFT's layout for an embedding table


class AdapterTensors(NamedTuple):
    """An adapter's tensors, under the names that transformers gives to the modules."""

    pairs: dict[str, Pair]
    tables: dict[str, Stored]  # whole embeddings and heads, which PEFT saves beside their factors
    may_swap_stacks: bool  # whether the factors of stacked experts may be those of the transposed matrices


def read_adapter(folder: Path) -> tuple[str, dict[str, Stored]]:
    """Returns an adapter's config, as JSON with only the options that matter, and where its tensors lie.

    Raises DisaggError for an adapter that no model could load.
    """
    if not (folder / CONFIG).is_file():
        # A trainer's checkpoints and PEFT's named adapters lie one folder further down.
        inner = max(folder.glob(f"*/{CONFIG}"), key=lambda path: (len(str(path)), path), default=None)
        hint = f"; its subfolder {inner.parent.name!r} has one" if inner else ""
        raise DisaggError(f"{folder} has no {CONFIG}, so it is no adapter in PEFT's format{hint}")
    config = _read_config(folder / CONFIG)
    if not (folder / TENSORS).is_file():
        pickled = (folder / "adapter_model.bin").exists()
        cause = ": adapter_model.bin is pickled, and only safetensors are read; save it again with PEFT"
        raise DisaggError(f"{folder / TENSORS} is missing{cause * pickled}")
    tensors = read_header(folder / TENSORS)
    _sort_tensors(config, tensors)
    return msgspec.json.encode(config).decode(), tensors


def read_bundle(path: Path) -> AdapterTensors:
    """Returns the tensors of a bundle that was made from `read_adapter`'s results."""
    tensors = read_header(path)
    with safe_open(path, framework="numpy") as file:
        config = (file.metadata() or {}).get(CONFIG_KEY)
    if config is None:
        raise DisaggError("the bundle holds no adapter")
    return _sort_tensors(msgspec.json.decode(config, type=AdapterConfig), tensors)


def _read_config(path: Path) -> AdapterConfig:
    options: dict[str, Any] = dict(read_json(path))
    if (kind := options.pop("peft_type", "LORA")) != "LORA":
        raise DisaggError(f"{path}: peft_type is {json.dumps(kind)}, and only LORA is implemented")
    if (init := options.pop("init_lora_weights", True)) not in _KEEP_THE_BASE:
        raise DisaggError(
            f"{path}: init_lora_weights is {json.dumps(init)}, which changes the base weights; convert the "
            "adapter to plain LoRA with save_pretrained's path_initial_model_for_weight_conversion"
        )
    known = {name: options.pop(name, None) for name in AdapterConfig.__struct_fields__}
    for name, value in options.items():
        if (
            not value
            or name in _IGNORED.split()
            or name.startswith(_NOTES)
            or (name, value) == ("bias", "none")
        ):
            continue
        if name in _LACKING:
            raise DisaggError(
                f"{path}: {json.dumps(name)} ({_LACKING[name]}) is not implemented; merge the adapter into "
                "the model, and serve the result"
            )
        raise DisaggError(
            f"{path}: {json.dumps(name)} is not implemented; if it changes no result, remove it"
        )
    try:
        config = msgspec.convert({k: v for k, v in known.items() if v is not None}, AdapterConfig)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            _by_pattern({pattern: 0}, "", 0)
    except msgspec.ValidationError as error:
        raise DisaggError(f"{path}: {error}") from None
    except re.error as error:
        raise DisaggError(f"{path}: a key of rank_pattern or alpha_pattern is no pattern: {error}") from None
    if not all(map(math.isfinite, (config.lora_alpha, *config.alpha_pattern.values()))):
        raise DisaggError(f"{path}: lora_alpha and alpha_pattern must be finite")
    for parameter in config.target_parameters:
        if parameter.endswith("bias"):
            raise DisaggError(f"{path}: target_parameters has {parameter!r}; only matrices can be adapted")
    parameters = sorted(set(config.target_parameters))
    may_swap = bool(parameters) and _release(options.get("peft_version")) < _FIXED_STACKS
    return msgspec.structs.replace(config, target_parameters=parameters, may_swap_stacks=may_swap)


def _release(version: object) -> tuple[int, ...]:
    """Returns the numbers of the last release that a version of PEFT includes, or () for no version."""
    if not (found := re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?", str(version))):
        return ()
    return int(found[1]), int(found[2]), int(found[3]) - bool(found[4])


def _by_pattern(values: dict[str, int] | dict[str, float], name: str, default: float) -> float:
    """Returns the value of the first pattern that matches the last parts of `name`, as PEFT chooses it."""
    matching = (value for pattern, value in values.items() if re.match(rf"(.*\.)?({pattern})$", name))
    return next(matching, default)


def _sort_tensors(config: AdapterConfig, tensors: dict[str, Stored]) -> AdapterTensors:
    halves: defaultdict[tuple[str, bool], dict[str, Stored]] = defaultdict(dict)
    tables = {}
    for key, stored in tensors.items():
        name = key.removeprefix("base_model.model.")
        if factor := _FACTOR.fullmatch(name):
            halves[factor[1], bool(factor[3])][factor[2] or factor[3]] = stored
        elif table := _TABLE.fullmatch(name):
            tables[table[1]] = stored
        else:
            raise DisaggError(f"the adapter's tensor {key!r} is no factor of plain LoRA")
        if stored.dtype not in FLOATS or len(stored.shape) < 2 or 0 in stored.shape:
            raise DisaggError(
                f"the adapter's tensor {key!r} is {stored.dtype} {list(stored.shape)}; only matrices of "
                f"{', '.join(FLOATS)} can be read"
            )
    if not halves:
        raise DisaggError("the adapter has no LoRA factors")
    pairs = {}
    for (module, embedding), own in halves.items():
        if missing := {"A", "B"} - own.keys():
            raise DisaggError(f"the adapter lacks lora_{missing.pop()} of {module!r}")
        name = _target(config, module)
        # Only a convolution's factors have more than two axes, and no expert is an embedding table.
        of_experts, has_window = ".experts." in name, any(len(each.shape) > 2 for each in own.values())
        if (of_experts and embedding) or (has_window and (of_experts or embedding)):
            raise DisaggError(f"the factors of {module!r} do not have PEFT's layout for such a module")
        pairs[name.removesuffix(".weight")] = Pair(
            own["A"], own["B"], config.rank(name), config.scale(name), embedding
        )
    if len(pairs) < len(halves):
        raise DisaggError("the adapter has two pairs of factors for one matrix; check its target_parameters")
    return AdapterTensors(pairs, tables, config.may_swap_stacks)


def _target(config: AdapterConfig, module: str) -> str:
    """Returns the name of the module or parameter whose factors PEFT saves under `module`.

    A parameter's own name is not saved. PEFT wraps the experts' module once for each parameter that it
    targets, the up projection first, and calls what it wraps `base_layer`.
    """
    owner = module.removesuffix(".base_layer")
    if not owner.endswith(".experts"):
        return f"{module}.weight" if config.targets(f"{module}.weight") else module
    names = ["down_proj"] * (owner == module) + ["gate_up_proj", "up_proj"]
    for name in names:
        if config.targets(f"{owner}.{name}"):
            return f"{owner}.{name}"
    raise DisaggError(f"the adapter has factors of {module!r}, but no such entry in target_parameters")
