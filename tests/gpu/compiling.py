"""Compiles, with no driver, the very kernels that published models launch: `python -m tests.gpu.compiling`.

Tensors are on torch's meta device. They have no values, so a step that reads one on the host, which a graph
could not hold, fails here too. For each kernel it prints the most that any of its variants takes. It
fails if one breaks a rule of `faults`.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from cache_manager import KVPool
from disagg.kernels.hyper import Injection
from disagg.kernels.images import Offset
from disagg.kernels.interface import AttentionSpec, DeltaSpec, LatentSpec
from disagg.kernels.ngram import GateSpec, Hashing
from disagg.kernels.sparse import IndexSpec
from disagg.kernels.triton import TritonKernels
from disagg.kernels.triton.norm import ordered_sum
from disagg.kernels.triton.streams import adapters_of_rows
from disagg.kernels.vision import PatchAttentionSpec
from disagg.models.adapters import AdapterLimits, AdapterSlots
from disagg.models.weights import NoWeights
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.speculation import Speculation
from disagg.runner.graph import GraphRunner
from tests.disagg.kernels.batches import make_batch
from tests.gpu import published
from tests.gpu.comparing import moved
from tests.gpu.published import META, loader, step, streams
from transfer.blocks import copy_blocks


def gemma3(hidden, inner, heads, kv_heads, head_dim, window):
    """Two layers, one of each kind, launch all the kernels that the whole model does."""
    return {
        "model_type": "gemma3_text",
        "num_hidden_layers": 2,
        "sliding_window_pattern": 2,
        "vocab_size": 262144,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "sliding_window": window,
    }


def gemma4(hidden, inner, heads, kv_heads, global_kv_heads=None):
    """A sliding layer and a full one. The heads' widths and the vocabulary are the config's defaults."""
    return {
        "model_type": "gemma4_text",
        "num_hidden_layers": 2,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "attention_k_eq_v": bool(global_kv_heads),
        "num_global_key_value_heads": global_kv_heads,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
    }


MODELS = published.MODELS | {
    "gemma-3-1b": gemma3(1152, 6912, 4, 1, 256, 512),
    "gemma-3-27b": gemma3(5376, 21504, 32, 16, 128, 1024),
    "gemma-3-default": gemma3(2304, 9216, 8, 4, 256, 4096),  # transformers' default sizes
    "gemma-4-E2B": gemma4(1536, 6144, 8, 1)
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 256,
    },
    "gemma-4-26B-A4B": gemma4(2816, 2112, 16, 8, global_kv_heads=2)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gemma-4-31B": gemma4(5376, 21504, 32, 16, global_kv_heads=4),
    # The other sizes of gpt-oss are the config's defaults.
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
    "gpt-oss-120b": {"model_type": "gpt_oss", "num_hidden_layers": 2},
    "DeepSeek-V3": {  # the sizes of its latents are the config's defaults
        "model_type": "deepseek_v3",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    },
    "GLM-5.2": {  # the sizes of its latents and indexer are the config's defaults
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "index_topk_pattern": "FS",
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_attention_heads": 64,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    },
    "Qwen4-Exp": {
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "vocab_size": 248320,
        "eos_token_id": 248044,
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "ple_layer_ids": [1],
    },
    "MiniMax-M2": {
        "model_type": "minimax_m2",
        "num_hidden_layers": 1,
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_attention_heads": 48,
        "rotary_dim": 64,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    "LFM2-8B-A1B": {
        "model_type": "lfm2_moe",
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "vocab_size": 65536,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "num_attention_heads": 32,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
    },
    "Kimi-Linear-48B-A3B": {  # the sizes of its heads and latents are the config's defaults
        "model_type": "kimi_linear",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "vocab_size": 163840,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 32,
        "num_experts": 256,
        "num_experts_per_token": 8,
        "moe_intermediate_size": 1024,
    },
}
MODELS["DeepSeek-V3.2"] = MODELS["DeepSeek-V3"] | {"model_type": "deepseek_v32"}
SHARDED = ("Qwen3-Next-80B-A3B/4", "Nemotron-3-Super-120B-A12B/8", "DeepSeek-V3/8")
QUANTIZED = (
    "Qwen3-30B-A3B:fp8",
    "Llama-3.1-8B:int8",
    "Qwen3.5-35B-A3B:int4",
    "Qwen3.6-27B:fp4",
    "gemma-3-27b:int4",
    "gemma-3-1b:fp8",
    "gemma-4-31B:fp4",
    "gemma-4-26B-A4B:fp4",
    "gpt-oss-20b:mxfp4",
    "gpt-oss-120b/4:mxfp4",
    "DeepSeek-V3/8:fp8",
    "MiniMax-M2/8e:fp8",
    "DeepSeek-V3.2/8:fp8",
    "GLM-5.2/8:fp4",
)
DRAFTING = ("Qwen3.5-9B+mtp", "Llama-3.1-8B+ngram", "Qwen4-Exp/2+ngram", "Kimi-Linear-48B-A3B+ngram")
ADAPTED = ("Qwen3.5-9B+mtp@16", "Qwen3.5-35B-A3B:int4@64", "DeepSeek-V3/8:fp8@8")
SHARED_KIB = {80: 163, 90: 227, 120: 99}  # the most for one block, from CUDA's programming guide
PREFILL_ONLY = ("_prefill", "_prepare", "_prepare_channels", "_scan")
RESOURCES = ("registers", "spilled", "shared")
_SERVING = []  # holds the runner, once it has started and while it runs steps


def start(load, method=""):
    speculation = Speculation(method) if method else None
    runner = GraphRunner(load, 64, speculation, graphs=True, max_prefill_tokens=4096)
    runner.attach(KVPool(runner.layout, 1000, 64, *[1000] * len(runner.layout.groups.windows), device=META))
    return runner


def launch_steps(runner):
    """Decodes and prefills, small and large, with and without drafts, to make each choice of tiles."""
    windows, method = runner.layout.groups.windows, runner.speculation
    params = SamplingParams(top_p=0.9, logit_bias={1: 1}, presence_penalty=1, logprobs=1, prompt_logprobs=1)
    for lengths in ([1], [1] * 3, [1] * 64, [1, 1, 1999], [64], [17] * 5, [1, 1, 40]):
        work = step(lengths, params)
        for item in work.inputs:
            item.windows = [item.pages] * len(windows)
        runner.launch(work)
    asked = 2 if method else 0
    for count, drafts, inputs in ((1, 0, []), (1, 1, []), (33, 2, []), (64, 0, []), (2, 3, work.inputs[2:])):
        runner.launch(streams(count, drafts if method else 0, asked, inputs))


def serve(runner):
    """Launches the steps of `launch_steps`, and marks any kernel that they compile as late."""
    _SERVING.append(runner)
    try:
        launch_steps(runner)
    finally:
        _SERVING.clear()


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


def resources(compiled):
    """Bytes, but for the registers. Triton's kernels use their stack only for what they spill."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return dict(zip(RESOURCES, (int(registers), int(stack), compiled.metadata.shared), strict=True))


def waits_first(ptx):
    """Whether a kernel waits for the one before it, ahead of its first use of global memory."""
    first = re.search(r"griddepcontrol\.wait|\b(ld|st|atom|red)\.\S*global|cp\.async", ptx)
    return first[0] == "griddepcontrol.wait"


def ambiguous_globals(function):
    """Returns the names that a kernel and its callees use for constants of different values.

    Triton's key for a kernel lists its constants by name, and those of one name by their modules' addresses.
    """
    values = defaultdict(set)
    for (name, _), (value, _) in function.used_global_vals.items():
        values[name].add(repr(value))
    return [name for name, each in values.items() if len(each) > 1]


def only_compile(architecture):
    """Makes every later launch compile its kernel and not run it. Returns a table that gets their facts."""
    target, found, cached = GPUTarget("cuda", architecture, 32), {}, set()
    triton.knobs.compilation.listener = lambda *, metadata, cache_hit, **_: (
        cache_hit and cached.add(metadata["hash"])
    )
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        compiled = run(function, *arguments, grid=grid, warmup=True, **options)
        if warmup:  # the runner compiles ahead, and will launch this kernel later
            return
        assert all(0 < size < limit for size, limit in zip(grid, (2**31, 2**16, 2**16), strict=False))
        if compiled.hash not in found:
            ptx = compiled.asm["ptx"]
            facts = {
                "name": function.__name__,
                "tensor_cores": sorted({*re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx)}),
                "fp8_cores": bool(re.search(r"mma\S*\.e4m3", ptx)),
                "overlaps": compiled.metadata.launch_pdl,
                "waits_first": waits_first(ptx),
                "options": str(options),
                "cached": compiled.hash in cached,  # whether an earlier process had compiled it
                "late": bool(_SERVING),
                "ambiguous": ambiguous_globals(function),
            }
            found[compiled.hash] = facts | resources(compiled)

    triton.JITFunction.run = compile_only
    return found


def compile_all(architecture, models, dtype):
    """`models` are written NAME[/RANKS[e]][:KIND OF WEIGHT][+PROPOSER][@RANK OF ADAPTERS].

    With e, ranks hold whole experts.
    """
    found = only_compile(architecture)
    for model in models:
        model, _, adapters = model.partition("@")
        model, _, method = model.partition("+")
        model, _, kind = model.partition(":")
        name, _, tp = model.partition("/")
        ranks = int(tp.rstrip("e") or 1)
        load = loader(MODELS[name], dtype, ranks, kind=kind or "float", whole_experts="e" in tp)
        if adapters:
            load.adapters = AdapterSlots(load.kernels, AdapterLimits(8, int(adapters)))
        serve(start(load, method))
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
    return list(found.values())


def faults(kernels, architecture):
    """What is wrong with these compiled kernels, in words."""
    found = []
    for kernel in kernels:
        name = kernel["name"]
        rules = {
            "takes too much shared memory": kernel["shared"] > SHARED_KIB[architecture] * 1024,
            "spills in a decode step": kernel["spilled"] and name not in PREFILL_ONLY,
            "uses no tensor cores": name in ("_prefill", "_decode", "_scan", "_attend_patches")
            and not kernel["tensor_cores"],
            "is not compiled as the runner starts": kernel["late"],
            "has a key in Triton's cache that depends on addresses": kernel["ambiguous"],
            "is launched wrongly": kernel["overlaps"] != (architecture >= 90 and name != "_copy"),
            "does not wait for the kernel before it": kernel["waits_first"] != kernel["overlaps"],
            # Two instructions might round differently, so all the built-in tiles must use the same.
            "uses another tensor-core instruction": name in ("_product", "_shrink")
            and kernel["tensor_cores"] not in ([], ["wgmma" if architecture == 90 else "mma"]),
        }
        found += [f"{name} {fault}: {kernel}" for fault, broken in rules.items() if broken]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, choices=SHARED_KIB)
    parser.add_argument("models", nargs="*", default=[*MODELS, *SHARDED, *QUANTIZED, *DRAFTING, *ADAPTED])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--json", action="store_true", help="print every variant")
    given = parser.parse_intermixed_args()
    kernels = compile_all(given.architecture, given.models, getattr(torch, given.dtype))
    if given.json:
        print(json.dumps(kernels))
        return
    row = "{:<20}{:>10}{:>11}{:>9}{:>9}".format
    print(f"Triton {triton.__version__}, sm_{given.architecture}\n" + row("kernel", "variants", *RESOURCES))
    for name in sorted({kernel["name"] for kernel in kernels}):
        variants = [kernel for kernel in kernels if kernel["name"] == name]
        print(row(name, len(variants), *(max(each[key] for each in variants) for key in RESOURCES)))
    sys.exit("\n".join(faults(kernels, given.architecture)) or 0)


if __name__ == "__main__":
    main()
