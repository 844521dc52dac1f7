"""Loads a model into the runner that suits its kernels."""

from dataclasses import replace
from pathlib import Path

import torch

from disagg.checkpoint.config import Config
from disagg.checkpoint.identity import weights_stamp
from disagg.checkpoint.overrides import text_config
from disagg.errors import DisaggError
from disagg.kernels import load_kernels
from disagg.kernels.native import NativeKernels
from disagg.models.adapters import AdapterLimits, AdapterSlots
from disagg.models.loader import Formats, Loader
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import DummyWeights, StoredWeights
from disagg.protocol.speculation import Speculation
from disagg.runner.eager import EagerRunner
from disagg.runner.packed_weights import PackedWeights
from disagg.runner.proposers.draft_model import CHUNK, SEQUENCES, DraftModel
from disagg.runner.proposers.mtp import Mtp
from disagg.runner.proposers.ngram import Ngram
from disagg.runner.reloader import Reloader
from disagg.runner.runner import Runner

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_CONFIDENCE = 0.4  # a proposer stops after a draft to which it gives a lower probability than this


def load_runner(
    model: Config | Path | str,
    *,
    max_model_len: int,
    kernels: str = "auto",
    dtype: str = "auto",
    device: torch.device | str = "cpu",
    load_format: str = "auto",
    page_size: int = 16,
    enforce_eager: bool = False,
    max_num_seqs: int = 256,
    max_prefill_tokens: int = 8192,
    ranks: Collectives | None = None,
    speculation: Speculation | None = None,
    formats: Formats | None = None,
    share: bool = False,
    max_image_tokens: int = 1,
    adapters: AdapterLimits | None = None,
) -> Runner:
    """Loads a model from its config or folder, and returns a runner that has no KV pool yet.

    `enforce_eager` and `max_prefill_tokens` apply only to the Triton kernels. A draft model in `speculation`
    must be a local folder. With `share`, the native kernels share one copy of the packed weights with this
    user's other processes. Memory is reserved, and kernels are compiled, for images of `max_image_tokens`.
    `adapters` gives the model slots for adapters; a draft model has none.
    """
    if dtype not in _DTYPES:
        raise DisaggError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    if load_format not in ("auto", "dummy"):
        raise DisaggError(f"load format must be auto or dummy, not {load_format!r}")
    if page_size < 1 or max_model_len < 1:
        raise DisaggError("the page size and the longest sequence must be positive")
    kernel_set = load_kernels(kernels, torch.bfloat16 if dtype == "auto" else getattr(torch, dtype), device)
    traits = kernel_set.traits

    def make(
        config: Config,
        group: Collectives,
        length: int,
        sequences: int,
        chunk: int,
        drafts: Speculation | None,
        own: Formats | None,
        limits: AdapterLimits | None = None,
    ) -> Runner:
        folder, dummy = config.folder, load_format == "dummy"
        weights = DummyWeights(device) if dummy else StoredWeights(folder, config.quantization)
        load = Loader(config, weights, kernel_set, group, page_size, length, own)
        load.max_image_tokens, load.adapters = max_image_tokens, AdapterSlots(kernel_set, limits)
        key = None
        if share and isinstance(kernel_set, NativeKernels):
            predicts = drafts is not None and drafts.method == "mtp"
            files = None if dummy else weights_stamp(folder)
            held = group.rank, group.size, group.whole_experts
            model_key = config.computation(), files, load.formats.weights, *held, predicts, load.vision
            key = model_key, kernel_set.build
        packed = PackedWeights(kernel_set, key)
        load.keep = packed.keep
        runner: Runner
        with packed.packing():
            if traits.graphs:
                from disagg.runner.graph import GraphRunner  # Triton is optional

                runner = GraphRunner(
                    load, sequences, drafts, graphs=not enforce_eager, max_prefill_tokens=chunk
                )
            else:
                runner = EagerRunner(load, sequences, drafts)
        runner.reloader = Reloader(load, (runner.model, runner.prediction), packed)
        return runner

    ranks = ranks or Collectives()
    config = model if isinstance(model, Config) else Config(Path(model))
    runner = make(
        config, ranks, max_model_len, max_num_seqs, max_prefill_tokens, speculation, formats, adapters
    )
    confidence = _CONFIDENCE if speculation and speculation.tune else 0.0
    if speculation and speculation.model and not ranks.rank:  # other ranks get its drafts with the next step
        draft_config = text_config(Path(speculation.model))
        length = min(max_model_len, draft_config.max_positions)
        narrow = formats or Formats()
        if speculation.tune and not traits.on_gpu:  # on a CPU, int8 halves a draft's time
            narrow = replace(narrow, weights=narrow.weights or "int8")
        draft = make(draft_config, Collectives(), length, SEQUENCES, CHUNK, None, narrow)
        runner.proposer = DraftModel(draft, runner.model.vocab_size, confidence)
        runner.depth = 1  # the draft model needs a step's draws on the host before the next step is planned
    elif speculation and isinstance(runner, EagerRunner):  # a graph runner has these two on its device
        if speculation.method == "mtp":
            runner.proposer = Mtp(runner, confidence)
        elif speculation.method == "ngram" and not ranks.rank:
            runner.proposer = Ngram(speculation)
    return runner
