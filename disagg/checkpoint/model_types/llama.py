"""Llama, and the many models with its layout."""

from disagg.checkpoint.model_types.family import USUAL_DEFAULTS, Family

ROWS = {
    "llama": Family(
        "llama", USUAL_DEFAULTS, "attention_bias mlp_bias", {"attention_bias": None, "mlp_bias": None}
    ),
}
