"""The kinds of vision tower, and which options of a `vision_config` each reads, refuses or ignores."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class TowerKind:
    """What must be known about a vision tower before torch is imported."""

    module: str  # the tower's module in disagg.models.towers
    markers: tuple[str, ...]  # a checkpoint has the tower if it has one of these tensors
    # The options that the tower reads, with transformers' defaults. A value must have its default's type.
    defaults: dict[str, Any]
    only: dict[str, tuple[Any, ...]]  # other options, each with the values that are implemented
    ignores: str = ""
    aliases: dict[str, str] = field(default_factory=dict)  # maps another name of an option to ours
    outer: tuple[str, ...] = ()  # the options that lie beside `vision_config`, not in it
    # The default of the image processor: each channel's mean and standard deviation, and whether they apply.
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    normalizes: bool = True


# Options of generation and training that transformers 4 saved in every config, nested ones included.
SAVED_EVERYWHERE = """
    bad_words_ids begin_suppress_tokens cross_attention_hidden_size decoder_start_token_id diversity_penalty
    do_sample early_stopping encoder_no_repeat_ngram_size exponential_decay_length_penalty finetuning_task
    forced_bos_token_id forced_eos_token_id is_decoder length_penalty max_length min_length
    no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores prefix pruned_heads
    remove_invalid_values repetition_penalty return_dict_in_generate sep_token_id suppress_tokens
    task_specific_params temperature tf_legacy_loss tie_encoder_decoder tokenizer_class top_k top_p
    torchscript typical_p use_bfloat16
"""
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")
_AXIAL = ("axial", "default")

IDEFICS3 = TowerKind(
    "idefics3",
    ("model.vision_model.post_layernorm.weight",),
    {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
        "layer_norm_eps": 1e-6,
        "scale_factor": 2,
    },
    {"hidden_act": _TANH_GELU, "num_channels": (3,)},
    ignores="max_image_size size use_base_siglip",
    outer=("scale_factor",),
)

QWEN3_5 = TowerKind(
    "qwen",
    ("model.visual.merger.norm.weight",),
    {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "out_hidden_size": 3584,
        "num_position_embeddings": 2304,
        "rope_theta": 10000.0,
    },
    {"hidden_act": _TANH_GELU, "in_channels": (3,), "rope_type": _AXIAL, "deepstack_visual_indexes": ([],)},
    aliases={"depth": "num_hidden_layers", "num_heads": "num_attention_heads"},
    mean=(0.48145466, 0.4578275, 0.40821073),
    std=(0.26862954, 0.26130258, 0.27577711),
)
QWEN3_VL = replace(
    QWEN3_5,
    defaults=QWEN3_5.defaults | {"deepstack_visual_indexes": [8, 16, 24]},
    only={name: values for name, values in QWEN3_5.only.items() if name != "deepstack_visual_indexes"},
)
QWEN4 = replace(QWEN3_5, defaults=QWEN3_5.defaults | {"out_hidden_size": 2048})

GEMMA4 = TowerKind(
    "gemma4",
    ("model.vision_tower.patch_embedder.position_embedding_table",),
    {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 100.0,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10240,
        "use_clipped_linears": False,
        "standardize": False,
    },
    {"hidden_activation": _TANH_GELU, "attention_bias": (False,), "rope_type": _AXIAL},
    ignores="""
    default_output_length global_head_dim max_position_embeddings image_seq_length video_seq_length
    """,
    mean=(0.0, 0.0, 0.0),
    std=(1.0, 1.0, 1.0),
    normalizes=False,
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    module="gemma4_unified",
    markers=("model.vision_embedder.pos_embedding", "model.embed_vision.pos_embedding"),
    defaults={
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "mm_embed_dim": 3840,
        "mm_posemb_size": 1120,
        "rms_norm_eps": 1e-6,
    },
    only={},
    ignores="model_patch_size num_soft_tokens output_proj_dims",
)
