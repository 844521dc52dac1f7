"""MiniMax-M2."""

from typing import Any

from disagg.checkpoint.model_types.family import Family, positive
from disagg.errors import DisaggError

_HEAD_DIM = 128
_FULL_ATTENTION = 1  # in `attn_type_list`


def _respell(given: dict[str, Any]) -> dict[str, Any]:
    """Turns `rotary_dim` into `partial_rotary_factor`, and refuses the linear attention of MiniMax-M1."""
    kinds = given.get("attn_type_list", [])
    if not isinstance(kinds, list) or any(kind != _FULL_ATTENTION for kind in kinds):
        raise DisaggError("config.json: an attn_type_list with anything but 1 is not implemented")
    if "rotary_dim" not in given:
        return given
    head_dim = positive("head_dim", given.get("head_dim", _HEAD_DIM))
    return {"partial_rotary_factor": positive("rotary_dim", given["rotary_dim"]) / head_dim} | given


ROWS = {
    "minimax_m2": Family(
        "minimax_m2",
        {
            "max_position_embeddings": 196608,
            "rms_norm_eps": 1e-6,
            "rope_theta": 5000000.0,
            "num_key_value_heads": 8,
            "head_dim": _HEAD_DIM,
        },
        "num_local_experts num_experts_per_tok",
        {
            "partial_rotary_factor": (0.125, 0.25, 0.5, 0.75, 1),
            "use_qk_norm": (True,),
            "qk_norm_type": ("per_layer",),
            "scoring_func": ("sigmoid",),
            "use_routing_bias": (True,),
            "shared_intermediate_size": (0,),
            "layernorm_full_attention_beta": (1,),
            "layernorm_mlp_beta": (1,),
        },
        {"num_experts": "num_local_experts"},
        # Beside those that `_respell` reads: options of training, and of layers that the model lacks.
        ignores="""
        attn_type_list rotary_dim router_jitter_noise use_mtp num_mtp_modules mtp_transformer_layers
        mlp_intermediate_size shared_moe_mode layernorm_linear_attention_beta
        """,
        forces_tokenizer="minimax_m2",
        respell=_respell,
    ),
}
