"""gpt-oss."""

from typing import Any

from disagg.checkpoint.model_types.family import Family

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _respell(given: dict[str, Any]) -> dict[str, Any]:
    """Gives a config with no table of RoPE options the published models' YaRN, as transformers does."""
    return given if "rope_parameters" in given or "rope_scaling" in given else given | _YARN


ROWS = {
    "gpt_oss": Family(
        "gpt_oss",
        {
            "vocab_size": 201088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "sliding_window": 128,
            "attention_bias": True,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        },
        only={"attention_bias": None, "sliding_window": None, "swiglu_alpha": (1.702,), "swiglu_limit": (7,)},
        aliases={"num_experts": "num_local_experts"},
        ignores="experts_per_token initial_context_length",  # the publisher's copies of other options
        nullable="sliding_window",
        between="sliding_attention",
        interval=2,
        float16=False,
        mxfp4=True,
        respell=_respell,
    ),
}
