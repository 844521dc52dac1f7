"""Launches, on meta tensors and at published sizes, the kernels that few models use."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from disagg.kernels.hyper import Injection
from disagg.kernels.images import Offset
from disagg.kernels.interface import AttentionSpec, DeltaSpec, LatentSpec
from disagg.kernels.ngram import GateSpec, Hashing
from disagg.kernels.sparse import IndexSpec
from disagg.kernels.triton import TritonKernels
from disagg.kernels.triton.norm import ordered_sum
from disagg.kernels.triton.streams import adapters_of_rows
from disagg.kernels.vision import PatchAttentionSpec
from disagg.models.weights import NoWeights
from tests.disagg.kernels.batches import make_batch
from tests.gpu.comparing import moved
from tests.gpu.published import META
from transfer.blocks import copy_blocks


def meta_tensors(dtype):
    """Returns a function that makes a meta tensor of the given sizes, by default in `dtype`."""
    return partial(torch.empty, dtype=dtype, device=META)


def launch_windows_and_latents(dtype):
    """Launches the kernels that only Gemma 3 and DeepSeek-V3 use, without the models' many products."""
    empty = meta_tensors(dtype)
    kernels, weight = TritonKernels(dtype, META), empty(512, dtype=torch.float32)
    batch = moved(make_batch([(5, 6), (0, 3)], windows={512: [[0]] * 2}), META)
    sliding = AttentionSpec(4, 1, 256, 16, 0.1, None, window=512)
    kernels.attention(empty(4, 4 * 256), sliding, empty(9, 1, 2, 16 * 256), batch)
    kernels.linear(empty(4, 1152), kernels.matrix(empty(2 * 6912, 1152), None, "geglu"))

    spec = LatentSpec(16, 512, 64, 16, 0.1, empty(9, 2, 32, dtype=torch.float32), weight, 1e-6)
    paged = spec, empty(9, 1, 1, 16 * 576), batch
    q_latent = kernels.linear_by_head(empty(4, 16 * 128), kernels.head_matrices(empty(16, 512, 128)))
    kernels.latent_attention(q_latent, kernels.latent_store(empty(4, 16 * 64), empty(4, 576), *paged), *paged)


def launch_sparse_attention(dtype):
    """Launches the kernels of Qwen4's and DeepSeek-V3.2's sparse attention, at their published sizes."""
    empty = meta_tensors(dtype)
    sparse, weight = TritonKernels(dtype, META).sparse, empty(128, dtype=torch.float32)
    index = IndexSpec(4, 128, 4, 512, 16, empty(9, 2, 32, dtype=torch.float32), weight, weight, 1e-6)
    batch = moved(make_batch([(5, 6), (0, 3)], [[0] * 1024] * 2), META)
    batch = replace(batch, rotary_offsets=empty(4, Offset.WIDTH, dtype=torch.int32))
    qk, keys, recent = empty(4, 5 * 128), empty(9, 1, 1, 4 * 128), empty(2, 3, 128)
    chosen = sparse.select(sparse.pool_store(qk, index, keys, recent, batch), index, keys, batch)
    sparse.keep_recent(qk[:, -128:], recent, batch)
    spec, q = AttentionSpec(16, 2, 256, 16, 0.1, None), empty(4, 16 * 256)
    sparse.attention(q, spec, empty(9, 2, 2, 16 * 256), batch, q, index, chosen)

    index, keys = replace(index, heads=64, every=1, top=2048, k_bias=weight), empty(9, 1, 1, 16 * 128)
    q = sparse.token_store(empty(4, 64 * 128), empty(4, 128), index, keys, batch)
    chosen = sparse.select(q, index, keys, batch, empty(4, 64))
    paged = LatentSpec(16, 512, 64, 16, 0.1, None, weight, 1e-6), empty(9, 1, 1, 16 * 576), batch
    sparse.latent_attention(empty(4, 16 * 512), empty(4, 16 * 64), *paged, index, chosen)


def launch_streams(dtype):
    """Launches the kernels of Qwen4's hyper-connections and n-gram embeddings, at its published sizes."""
    empty = meta_tensors(dtype)
    kernels, batch = TritonKernels(dtype, META), moved(make_batch([(5, 6), (0, 3)]), META)
    hyper, ngram = kernels.hyper, kernels.ngram
    streams, weight = empty(4, 10240, dtype=torch.float32), empty(10240, dtype=torch.float32)
    narrow, logits, _ = empty(4, 336).split([320, 4, 12], 1)
    normed = hyper.norm(streams, 4, weight, 1e-6, None)
    hyper.activate(narrow, 4)
    injection = Injection(hyper.mix(normed, normed, 4)[1], logits)
    hyper.norm(streams, 4, weight, 1e-6, injection)
    hyper.inject(streams, injection)

    table = ngram.table(NoWeights().host_table("", 1 << 28, 160), Hashing([3, 5, 7], [1 << 24] * 16, 9))
    tokens, inputs = empty(9, 16, 1, dtype=torch.float32), empty(9, 9, 10240)
    ngram.embed(table, tokens, batch)
    x = ngram.gate_add(streams, empty(4, 12800), GateSpec(4, weight, weight, weight, 1e-6))
    ngram.convolve_add(streams, x, streams, inputs, batch)
    ngram.advance(batch.tokens[:, None], tokens, batch)
    ngram.advance(x, inputs, replace(batch, trial=batch.fresh))


def launch_gated_conv_and_channel_decays(dtype):
    """Launches the recurrent kernels of LFM2 and Kimi Linear, without the models' many products."""
    empty = meta_tensors(dtype)
    kernels, batch = TritonKernels(dtype, META), moved(make_batch([(5, 6), (0, 3)]), META)
    kernels.gated_conv(
        empty(4, 3 * 2048), empty(3, 2048, dtype=torch.float32), None, empty(9, 2, 2048), batch
    )
    state = empty(9, 32, 128, 128, dtype=torch.float32)
    spec = DeltaSpec(32, 32, 128, 128, state.new_empty(32), state.new_empty(32, 128))
    kernels.gated_delta(empty(4, 3 * 4096), empty(4, 4096), empty(4, 32), spec, state, batch)


def launch_joint_norm(dtype):
    """Launches the kernels of MiniMax-M2's norms over all heads, at its published sizes."""
    norm, qkv = TritonKernels(dtype, META).joint_norm, torch.empty(4, 8192, dtype=dtype, device=META)
    squares = norm.mean_squares(qkv, (6144, 1024))
    norm.normalize(qkv, (6144, 1024), squares[None], squares.new_empty(7168), 1e-6)


def launch_wide_heads_and_sinks(dtype):
    """Launches the kernels that only Gemma 4 and gpt-oss use, without the models' many products."""
    empty = meta_tensors(dtype)
    kernels, batch = TritonKernels(dtype, META), moved(make_batch([(5, 6), (0, 3)]), META)
    wide = AttentionSpec(16, 2, 512, 16, 1.0, None)
    kernels.attention(empty(4, 16 * 512), wide, empty(9, 2, 2, 16 * 512), batch)
    bidirectional = AttentionSpec(16, 8, 256, 16, 1.0, None, window=512, bidirectional=True)
    windowed = replace(batch, window_tables={512: batch.page_table})
    kernels.attention(empty(4, 16 * 256), bidirectional, empty(9, 8, 2, 16 * 256), windowed)
    sinking = AttentionSpec(64, 8, 64, 16, 0.1, None, sinks=empty(64, dtype=torch.float32))
    kernels.attention(empty(4, 64 * 64), sinking, empty(9, 8, 2, 16 * 64), batch)
    kernels.pointwise.geglu(empty(4, 256), empty(4, 256, dtype=torch.float32))
    kernels.pointwise.soft_cap(empty(4, 262144, dtype=torch.float32), 30)


def launch_towers(dtype):
    """Launches the kernels of Qwen3.5's and Gemma 4's vision towers, at their published sizes."""
    vision, x = TritonKernels(dtype, META).vision, torch.empty(4, 1152, device=META)
    normed = vision.layer_norm(x, x[0], x[0], 1e-6)
    vision.gelu(normed)
    vision.gelu(normed, exact=True)
    qwen = PatchAttentionSpec(16, 16, 72, 0.1, 36)
    for spec in qwen, PatchAttentionSpec(12, 12, 64, 1.0, 16, x.new_empty(3, 64), 1e-6):
        qkv = normed.new_empty(4, spec.input_width)
        vision.rotate(qkv, spec, x.new_empty(4, 2, spec.head_dim // 2))
        vision.attention(qkv, spec)(slice(None))


def launch_adapters(dtype):
    """Launches the kernels of adapters, at Llama-3.1-8B's sizes: a decode step's tile, and the largest."""
    empty = meta_tensors(dtype)
    kernels = TritonKernels(dtype, META)
    up = kernels.lora.adapt(kernels.matrix(empty(2 * 14336, 4096), None, "swiglu"), [14336] * 2, 8, 16)
    down = kernels.lora.adapt(kernels.matrix(empty(4096, 14336)), [4096], 8, 16)
    batch = moved(make_batch([(5, 6), (0, 3)]), META)
    kernels.lora.select(adapters_of_rows(batch.page_table, batch, batch.slots))
    kernels.linear(empty(4, 4096), up)
    kernels.embed(batch.tokens, down)
    kernels.lora.select(empty(4096, dtype=torch.int32))
    kernels.linear_add(empty(4096, 4096, dtype=torch.float32), empty(4096, 14336), down)


def launch_all(dtype):
    launch_windows_and_latents(dtype)
    launch_sparse_attention(dtype)
    launch_wide_heads_and_sinks(dtype)
    launch_streams(dtype)
    launch_gated_conv_and_channel_decays(dtype)
    launch_joint_norm(dtype)
    launch_towers(dtype)
    launch_adapters(dtype)
    ordered_sum(torch.empty(4, 4096, dtype=dtype, device=META))  # which needs more than two ranks
    copy_blocks(np.full((8, 3), 4096), "meta")
