"""Published models' dimensions, on torch's meta device, where tensors have shapes and no values."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

from disagg.bench.presets import PRESETS
from disagg.checkpoint.config import Config
from disagg.kernels.triton import TritonKernels
from disagg.kernels.weight import Weight
from disagg.models.loader import Formats, Loader
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import NoWeights
from disagg.protocol.step import PROPOSED, SampleRequest, SeqInput, SeqSetup, Step, Streams

META = torch.device("meta")


def _sizes(layers, hidden, heads, kv_heads, head_dim, vocab):
    names = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim vocab_size"
    sizes = dict(zip(names.split(), (layers, hidden, heads, kv_heads, head_dim, vocab), strict=True))
    return sizes | {"tie_word_embeddings": False, "max_position_embeddings": 262144}


def _experts(count, chosen, width):
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


_QWEN = PRESETS["qwen3.5-0.8b"] | {"linear_num_value_heads": 32, "shared_expert_intermediate_size": 512}
_NEMOTRON = {"model_type": "nemotron_h", "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
MODELS = {
    "Qwen3.5-0.8B": PRESETS["qwen3.5-0.8b"] | {"max_position_embeddings": 262144},
    "Qwen3.5-9B": _QWEN | _sizes(32, 4096, 16, 4, 256, 248320) | {"intermediate_size": 12288},
    "Qwen3.6-27B": _QWEN
    | _sizes(64, 5120, 24, 4, 256, 248320)
    | {"intermediate_size": 17408, "linear_num_value_heads": 48},
    "Qwen3.5-35B-A3B": _QWEN
    | _sizes(40, 2048, 16, 2, 256, 248320)
    | _experts(256, 8, 512)
    | {"model_type": "qwen3_5_moe_text"},
    "Qwen3-Next-80B-A3B": _QWEN
    | _sizes(48, 2048, 16, 2, 256, 151936)
    | _experts(512, 10, 512)
    | {"model_type": "qwen3_next"},
    "Qwen3-30B-A3B": _sizes(48, 2048, 32, 4, 128, 151936)
    | _experts(128, 8, 768)
    | {"model_type": "qwen3_moe"},
    "Llama-3.1-8B": _sizes(32, 4096, 32, 8, 128, 128256)
    | {"model_type": "llama", "intermediate_size": 14336},
    "Nemotron-3-Nano-30B-A3B": _NEMOTRON
    | _sizes(52, 2688, 32, 2, 128, 131072)
    | {
        "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    "Nemotron-3-Super-120B-A12B": _NEMOTRON
    | _sizes(88, 4096, 32, 2, 128, 131072)
    | {
        "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME",
        "mamba_num_heads": 128,
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_intermediate_size": 2688,
        "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376,
    },
    "granite-4.0-h-tiny": PRESETS["mamba"]
    | _sizes(40, 1536, 12, 4, 128, 100352)
    | {
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "tie_word_embeddings": True,
        "mamba_n_heads": 48,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
    },
}


class _NoWeights(NoWeights):
    """Weights whose projections are of one kind. With "mxfp4", only the experts are quantized."""

    def __init__(self, kind, group):
        super().__init__()
        self.kind, self.group = kind, group or {"fp4": 16, "mxfp4": 32}.get(kind, 128)

    def read(self, name, shape):
        return torch.empty(shape, device=META)

    def matrix(self, module, outputs, inputs):
        quantized = self.kind != "mxfp4" and "proj" in module
        return self._weight(module, outputs, inputs, self.kind if quantized else "float")

    def stacked(self, name, count, outputs, inputs, **layout):
        weight = self._weight(name, outputs, inputs, self.kind.removeprefix("mx"))
        return [lambda: weight] * count

    def _weight(self, name, outputs, inputs, kind):
        if kind == "float" or inputs % self.group:
            return Weight(self.read(name, (outputs, inputs)))
        codes, scales = self.read(name, (outputs, inputs)), self.read(name, (outputs, inputs // self.group))
        return Weight(codes.byte(), kind, scales, scales.byte() if kind == "int4" else None, self.group)


def loader(
    config, dtype=torch.bfloat16, tp=1, max_model_len=4096, kind="float", whole_experts=False, group=0
):
    """The last rank's. `ranks.group.calls` lists the collectives. A quantized model has fp8 pages."""
    calls = []
    backend = SimpleNamespace(
        calls=calls,
        allreduce=lambda parts, _: calls.append(("allreduce", parts[0].dtype)),
        _allgather_base=lambda _, part, __: calls.append(("allgather", part.dtype)),
        alltoall_base=lambda _, part, *__: calls.append(("alltoall", part.dtype)),
    )
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        parts = (
            Config(Path(folder)),
            _NoWeights(kind, group),
            TritonKernels(dtype, META),
            Collectives(tp - 1, tp, backend, whole_experts),
        )
    return Loader(*parts, 16, max_model_len, Formats(fp8_pages=kind != "float"))


def step(lengths, params, start=5):
    """An answer's token for each length of 1, and a prompt for each other. `prompt_logprobs` scores all."""
    inputs = []
    for sequence, length in enumerate(lengths):
        setup = SeqSetup(params, start if length == 1 else start + length, [0] * start)
        scored = [SampleRequest(row, token=0) for row in range(length - 1) if params.prompt_logprobs]
        pages = [0] * -(-(start + length) // 16)
        inputs.append(
            SeqInput(sequence, start, [0] * length, pages, 0, [*scored, SampleRequest(length - 1)], setup)
        )
    return Step(inputs)


def streams(count, drafts=0, asked=0, inputs=()):
    """A step that continues the first `count` sequences of an earlier `step`."""
    sequences = [*range(count)]
    blind = {sequence: [PROPOSED] * drafts for sequence in sequences if drafts}
    asks = {sequence: asked for sequence in sequences if asked}
    return Step([*inputs], streams=Streams(sequences, drafts=blind, asked=asks))
