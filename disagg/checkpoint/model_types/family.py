"""The description of a model type, and the options of config.json that all types treat alike."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from disagg.checkpoint.model_types.towers import TowerKind
from disagg.errors import DisaggError


@dataclass(frozen=True)
class Family:
    """What must be known about a model type before torch is imported."""

    module: str  # the family's module in disagg.models.families
    defaults: dict[str, Any]  # transformers' defaults, for options that a config may leave out
    reads: str = ""  # the options that the family reads beside `SHARED` and `defaults`
    only: dict[str, tuple[Any, ...] | None] = field(default_factory=dict)  # overrides `ONLY`
    aliases: dict[str, str] = field(default_factory=dict)  # maps another name of an option to ours
    embedding: str = "model.embed_tokens"  # the embedding's module name in the checkpoint
    ignores: str = ""  # the options that change no answer of this family, beside `INERT`
    nullable: str = ""  # the options for which null does not stand for the default
    # If a config lists no `layer_types`, each `interval`-th layer is full attention, and the others are of
    # the kind `between`. The option `full_attention_interval` overrides `interval`, if the family reads it.
    between: str = "linear_attention"
    interval: float = 1
    layer_aliases: dict[str, str] = field(default_factory=dict)  # maps another name of a layer's kind to ours
    # The class that `AutoTokenizer` picks if the files name none, and the values of `model_type` for which it
    # picks that class whatever the files name. The default class keeps the rules of tokenizer.json.
    tokenizer: str = "TokenizersBackend"
    forces_tokenizer: str = ""
    # If the family's module has a `prediction_layer`: a tensor that only checkpoints with that layer have.
    prediction: str = ""
    # The option that counts those layers. Without one, the publisher's weights always have the layer.
    prediction_count: str = ""
    float16: bool = True  # False if the trained models' activations overflow float16
    mxfp4: bool = False  # True if the experts may be stored as `quant_method` "mxfp4" describes
    tower: TowerKind | None = None  # the vision tower, where a config has a `vision_config`
    # Returns a config's options in our spelling, where that takes more than `aliases`, which apply first.
    respell: Callable[[dict[str, Any]], dict[str, Any]] = dict

    @property
    def has_rope_by_kind(self) -> bool:
        """Whether the sliding layers have a RoPE of their own."""
        return "rope_local_base_freq" in self.defaults


def positive(name: str, value: Any, *, fractional: bool = False) -> Any:
    """Returns an option's `value`, which must be a positive integer, or with `fractional` a number."""
    if value is None:
        raise DisaggError(f"config.json lacks {name}")
    types, kind = ((int, float), "number") if fractional else ((int,), "integer")
    if type(value) not in types or not value > 0:
        raise DisaggError(f"config.json: {name} must be a positive {kind}, not {json.dumps(value)}")
    return value


def layer_numbers(name: str, value: Any, layers: range) -> list[int]:
    """Returns the `value` of the option `name`, which must be a list of some of `layers`."""
    if not isinstance(value, list) or any(layer not in layers for layer in value):
        raise DisaggError(f"config.json: {name} must list layers from {layers[0]} to {layers[-1]}")
    return value


def kinds_of_layers(name: str, value: Any, layers: int, *kinds: str) -> list[str]:
    """Returns the `value` of the option `name`, which must list one of `kinds` for each layer."""
    if not isinstance(value, list) or len(value) != layers or any(kind not in kinds for kind in value):
        raise DisaggError(f"config.json: {name} must be {' or '.join(map(json.dumps, kinds))} for each layer")
    return value


def mlp_layer_types(given: dict[str, Any], layers: int, default_dense: int) -> list[str]:
    """Returns "dense" or "sparse" for each layer. By default, `first_k_dense_replace` layers are dense."""
    dense = given.get("first_k_dense_replace", default_dense)
    dense = positive("first_k_dense_replace", dense) if dense else 0
    kinds = given.get("mlp_layer_types", ["dense" if layer < dense else "sparse" for layer in range(layers)])
    return kinds_of_layers("mlp_layer_types", kinds, layers, "dense", "sparse")


ROPE = """
    rope_type rope_theta partial_rotary_factor factor original_max_position_embeddings low_freq_factor
    high_freq_factor attention_factor beta_fast beta_slow truncate mscale mscale_all_dim
"""
SHARED = f"""
    vocab_size hidden_size intermediate_size num_hidden_layers layer_types num_attention_heads
    num_key_value_heads head_dim max_position_embeddings rms_norm_eps tie_word_embeddings {ROPE}
"""
# Options that are ignored: those of training, other runtimes, generation, and layers that change no answer.
INERT = """
    _name_or_path _attn_implementation_autoset architectures auto_map model_type transformers_version
    transformers.js_config is_llama_config unsloth_fixed unsloth_version dtype torch_dtype use_cache
    return_dict output_attentions output_hidden_states output_router_logits chunk_size_feed_forward id2label
    label2id problem_type bos_token_id eos_token_id pad_token_id initializer_range pretraining_tp
    attention_dropout hidden_dropout router_aux_loss_coef rescale_prenorm_residual time_step_floor
    time_step_max time_step_min num_logits_to_keep use_mamba_kernels chunk_size mamba_chunk_size expand
    mamba_d_head norm_eps residual_in_fp32 mamba_ssm_dtype mamba_ssm_cache_dtype moe_shared_expert_overlap
    max_window_layers rope_scaling rope_parameters type mrope_interleaved mrope_section text_config
    vision_config language_model_only image_token_id video_token_id vision_start_token_id
    vision_end_token_id mtp_num_hidden_layers mtp_use_dedicated_embeddings mtp_hybrid_override_pattern
    mtp_layers_block_type num_nextn_predict_layers
"""
# Options that change the computation, each with the values that are implemented. A null in config.json is
# always accepted. None in place of the tuple accepts any value.
ONLY: dict[str, tuple[Any, ...] | None] = {
    "quantization": (),
    "per_layer_config": (),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "sliding_window": (),
    "use_sliding_window": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "alibi": (False,),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "mscale": (),
    "mscale_all_dim": (),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "linear", "llama3", "yarn"),
}

# The defaults that most of transformers' configs share.
USUAL_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
