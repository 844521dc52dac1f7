"""Kimi K2, and the text model of Kimi K2.5 and its successors. Both have DeepSeek-V3's architecture."""

from dataclasses import replace

from disagg.checkpoint.model_types import deepseek

_V3 = deepseek.ROWS["deepseek_v3"]
_VISION = """
    ignore_index media_placeholder_token_id projection_hidden_size projection_layer_norm_eps
    use_unified_vision_chunk video_placeholder
"""
# transformers 4 wrote its defaults for generation and export into every `text_config`.
_WRITTEN_DEFAULTS = """
    diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size is_decoder length_penalty
    max_length min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores
    pruned_heads remove_invalid_values repetition_penalty return_dict_in_generate temperature tf_legacy_loss
    tie_encoder_decoder top_k top_p torchscript typical_p use_bfloat16
"""

ROWS = {
    "kimi_k2": _V3,
    "kimi_k25": replace(
        _V3,
        defaults=_V3.defaults | {"tie_word_embeddings": True},
        # The type is that of `text_config`, if that has one.
        only=_V3.only | {"model_type": ("kimi_k2", "deepseek_v3", "kimi_k25")},
        ignores=f"{_V3.ignores} {_VISION} {_WRITTEN_DEFAULTS}",
        forces_tokenizer="kimi_k25",
    ),
}
