"""Gemma 3."""

from disagg.checkpoint.model_types.family import Family

ROWS = {
    "gemma3": Family(
        "gemma3",
        {
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "rope_theta": 1000000.0,
            "rope_local_base_freq": 10000.0,
        },
        "attention_bias full_attention_interval",
        {
            "attention_bias": None,
            "sliding_window": None,
            "hidden_act": None,  # transformers reads only `hidden_activation`
            "hidden_activation": ("gelu_pytorch_tanh",),
            "use_bidirectional_attention": (False,),
        },
        {"sliding_window_pattern": "full_attention_interval"},
        ignores="""
        _sliding_window_pattern cache_implementation mm_tokens_per_image boi_token_index eoi_token_index
        image_token_index
        """,
        nullable="sliding_window",
        between="sliding_attention",
        interval=6,
        tokenizer="GemmaTokenizer",
        float16=False,
    ),
}
