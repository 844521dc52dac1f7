"""Tiny checkpoints with a vision tower, and what transformers computes for their images.

In all of them a token is 8 pixels on a side, but 12 in Gemma 4's. Idefics3's tiles are 32 pixels on a side.
"""

import copy
import functools
import json
from pathlib import Path

from disagg.protocol.images import Pixels

IMAGE_TOKEN, IMAGE_START, IMAGE_END, VIDEO_TOKEN = 511, 510, 509, 508
MEAN, STD = [0.4, 0.5, 0.6], [0.3, 0.5, 0.4]  # unlike, so that swapped channels show

_QWEN = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
}
_DEEPSTACK = _QWEN | {"depth": 3, "deepstack_visual_indexes": [0, 2]}
_SIGLIP = {
    "num_hidden_layers": 2,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 32,
}
_GEMMA = {
    "num_hidden_layers": 2,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "patch_size": 4,
    "position_embedding_size": 1024,
}
_UNIFIED = {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 280}
# Name: (model type, the text model's family in `tests.checkpoints`, the tower's options).
TOWERS = {
    "idefics3": ("idefics3", "llama", _SIGLIP),
    "qwen3_5": ("qwen3_5", "qwen3_5", _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe", _QWEN),
    "qwen3_vl": ("qwen3_vl", "qwen3", _DEEPSTACK),
    "qwen3_vl_moe": ("qwen3_vl_moe", "qwen3_moe", _DEEPSTACK),
    "qwen4": ("qwen4", "qwen4", _QWEN),
    "qwen4_moe": ("qwen4_moe", "qwen4_moe", _QWEN),
    "gemma4": ("gemma4", "gemma4", _GEMMA | {"use_clipped_linears": True}),
    "gemma4_moe": ("gemma4", "gemma4_moe", _GEMMA | {"standardize": True}),
    "gemma4_unified": ("gemma4_unified", "gemma4_moe", _UNIFIED),
}


def make_vision_checkpoint(name, folder, *, seed=0, vision=None, published=True, **text_options):
    """Write a bf16 checkpoint with a tower, a tokenizer and a processor's config, and return its folder."""
    import torch
    import transformers

    from tests import checkpoints

    folder, (model_type, family, tower) = Path(folder), TOWERS[name]
    text = copy.deepcopy(checkpoints._COMMON | checkpoints.FAMILIES[family][1])
    outer = {"image_token_id": IMAGE_TOKEN, "tie_word_embeddings": False}
    processor = {"image_mean": MEAN, "image_std": STD}
    if model_type == "idefics3":
        text["model_type"] = "llama"
        processor |= {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 64}}
    elif model_type.startswith("qwen"):
        outer |= {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
        outer |= {"video_token_id": VIDEO_TOKEN}
        processor |= {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 64}}
        if "rope_theta" in text:
            sections = {"qwen3_vl": [6, 5, 5], "qwen3_vl_moe": [4, 2, 2]}.get(name, [2, 1, 1])
            rope = {"rope_type": "default", "rope_theta": text.pop("rope_theta"), "mrope_interleaved": True}
            text["rope_parameters"] = rope | {"mrope_section": sections}
    else:
        outer |= {"boi_token_id": IMAGE_START, "eoi_token_id": IMAGE_END, "video_token_id": VIDEO_TOKEN}
        processor = {"patch_size": 4, "max_soft_tokens": 70}
        if name != "gemma4":  # as published, the small model is causal within an image too
            text["use_bidirectional_attention"] = "vision"
        if name == "gemma4_unified":
            for option in ("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"):
                del text[option]
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text | text_options, vision_config=tower | (vision or {}), **outer
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    generator, module = torch.Generator().manual_seed(seed), checkpoints.MODULES.get(family)
    for key, tensor in model.state_dict().items():
        own = _sensitive(key, tensor, generator)
        if own is None and module:
            own = module.sensitive(key, tensor, generator)
        tensor.copy_(checkpoints._sensitive(key, tensor, generator) if own is None else own)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=published)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    checkpoints.write_tokenizer(folder)
    return folder


def with_special_image_tokens(folder):
    """Makes the image's three tokens special, as in a published tokenizer, so that a chat can spell them."""
    from tokenizers import Tokenizer

    content = json.loads((folder / "tokenizer.json").read_text())
    kept = {piece: token for piece, token in content["model"]["vocab"].items() if token < IMAGE_END}
    merges = [pair for pair in content["model"]["merges"] if "".join(pair) in kept]
    content["model"] |= {"vocab": kept, "merges": merges}
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.add_special_tokens(["<end>", "<start>", "<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _sensitive(name, tensor, generator):
    """Returns the values of those of a tower's tensors that the usual ones do not suit, or else None."""
    import torch

    if name.endswith(("put_min", "put_max")):  # bounds that about a tenth of the values exceed
        return (1.4 + 0.6 * torch.rand((), generator=generator)) * (1 if name.endswith("max") else -1)
    if name.endswith(("patch_embedding.weight", "patch_embed.proj.weight")):
        return torch.randn(tensor.shape, generator=generator) * tensor[0].numel() ** -0.5
    if "position_embedding" in name or "pos_embed" in name:
        return 0.5 * torch.randn(tensor.shape, generator=generator)
    if name.endswith(("std_scale", "ln1.weight", "ln2.weight")):
        return 1 + 0.2 * torch.randn(tensor.shape, generator=generator)
    return None


def random_pixels(height, width, seed=0):
    import numpy as np

    return Pixels(height, width, np.random.default_rng(seed).bytes(height * width * 3))


@functools.lru_cache(maxsize=4)
def reference_model(folder):
    """transformers' whole model in fp32."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def reference_inputs(folder, images):
    """The arguments that give transformers' model these `Pixels`, from its processor without resizing."""
    import numpy as np
    import torch
    import transformers

    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    options = json.loads((folder / "preprocessor_config.json").read_text()) | {"do_resize": False}
    arrays = [
        np.frombuffer(each.data, np.uint8).reshape(each.height, each.width, 3).copy() for each in images
    ]
    if model_type.startswith("qwen"):
        return dict(transformers.Qwen2VLImageProcessorPil(**options)(arrays, return_tensors="pt"))
    if model_type == "idefics3":  # its processor always resizes, and its tiles all have one size
        normalized = (
            torch.tensor(np.stack(arrays)) / 255 - torch.tensor(options["image_mean"])
        ) / torch.tensor(options["image_std"])
        return {"pixel_values": normalized.permute(0, 3, 1, 2)[None]}
    if model_type == "gemma4_unified":  # it has no processor for Pillow; a token's pixels are one large patch
        options |= {"patch_size": 12, "pooling_kernel_size": 1}
    made = transformers.Gemma4ImageProcessorPil(**options)(arrays, return_tensors="pt")
    return {name: made[name] for name in ("pixel_values", "image_position_ids")}


def reference_embeddings(folder, pixels):
    """transformers' fp32 embeddings of one image [tokens, width], with any DeepStack features beside them."""
    import torch

    with torch.no_grad():
        out = reference_model(folder).model.get_image_features(
            **reference_inputs(folder, [pixels]), return_dict=True
        )
    features = [each if torch.is_tensor(each) else each[0] for each in out.get("deepstack_features") or ()]
    return torch.cat([out.pooler_output[0], *features], dim=1)
