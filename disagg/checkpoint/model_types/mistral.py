"""Mistral, Mixtral, and the text model of Mistral 3."""

from dataclasses import replace

from disagg.checkpoint.model_types.family import USUAL_DEFAULTS, Family

_DEFAULTS = USUAL_DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8}

_MISTRAL = Family(
    "mistral",
    _DEFAULTS | {"sliding_window": 4096},
    # transformers takes a Mistral with `layer_types` for a Ministral, in which only some layers slide.
    only={"sliding_window": None, "layer_types": ()},
    nullable="sliding_window",
    forces_tokenizer="mistral mistral3 mixtral",
)

ROWS = {
    "mistral": _MISTRAL,
    "mistral3": replace(
        _MISTRAL,
        defaults=_MISTRAL.defaults | {"tie_word_embeddings": True},
        only=_MISTRAL.only | {"model_type": ("mistral", "mistral3")},  # `text_config`'s, if it has one
        ignores="""
        image_token_index multimodal_projector_bias projector_hidden_act spatial_merge_size
        vision_feature_layer
        """,
    ),
    "mixtral": replace(
        _MISTRAL,
        defaults=_DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1000000.0},
        reads="sliding_window num_local_experts num_experts_per_tok",
        aliases={"num_experts": "num_local_experts"},
        ignores="router_jitter_noise",
    ),
}
