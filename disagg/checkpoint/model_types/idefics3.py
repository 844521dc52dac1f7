"""Idefics3 and SmolVLM, whose text model is a Llama."""

from disagg.checkpoint.model_types.family import USUAL_DEFAULTS, Family
from disagg.checkpoint.model_types.towers import IDEFICS3, SAVED_EVERYWHERE

ROWS = {
    "idefics3": Family(
        "llama",
        USUAL_DEFAULTS,
        "attention_bias mlp_bias",
        {
            "model_type": ("idefics3", "llama"),  # the text model's, if it names one
            "attention_bias": None,
            "mlp_bias": None,
            "qk_layer_norms": (False,),
            "use_resampler": (False,),
        },
        ignores=f"""
        scale_factor pixel_shuffle_factor image_seq_len perceiver_config neftune_noise_alpha
        _flash_attn_2_enabled _pad_token_id {SAVED_EVERYWHERE}
        """,
        tower=IDEFICS3,
    ),
}
