"""`disagg tune`: finds the fastest tiles for a model's matrix products on this GPU, and saves them."""

import re
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from disagg.bench.accuracy import Quantize
from disagg.bench.presets import PRESETS, write_preset
from disagg.checkpoint.config import Config
from disagg.checkpoint.hub import fetch
from disagg.errors import DisaggError
from disagg.kernels.load import load_tunable_kernels
from disagg.models.loader import Formats, Loader
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import DummyWeights, StoredWeights
from disagg.runner.eager import EagerRunner


def command(
    model: Annotated[
        str, Argument(help=f"A Hugging Face name, a folder, or a preset: {', '.join(PRESETS)}.")
    ],
    tensor_parallel_size: Annotated[
        int,
        Option(
            "--tensor-parallel-size",
            "-tp",
            min=1,
            help="Tune for one rank of a worker with this tensor-parallel size.",
        ),
    ] = 1,
    enable_expert_parallel: Annotated[
        bool, Option("--enable-expert-parallel", "-ep", help="Tune for ranks that hold whole experts.")
    ] = False,
    dtype: Annotated[
        str, Option(help="The dtype of activations: bfloat16, float16 or float32.")
    ] = "bfloat16",
    quantization: Quantize = None,
    load_format: Annotated[
        str, Option(help="auto loads the checkpoint's weights; dummy uses random ones, and downloads none.")
    ] = "auto",
    device: Annotated[str, Option(help="The GPU to tune, such as cuda:1.")] = "cuda",
) -> None:
    """Time the tile sizes of a model's matrix products on a GPU, against cuBLAS, and save the fastest.

    Workers that start later on the same kind of GPU use the saved tiles. The choice of tile never changes a
    token.
    """
    if dtype not in ("bfloat16", "float16", "float32"):
        raise DisaggError(f"--dtype must be bfloat16, float16 or float32, not {dtype!r}")
    if load_format not in ("auto", "dummy"):
        raise DisaggError(f"--load-format must be auto or dummy, not {load_format!r}")
    if not re.fullmatch(r"cuda(:\d+)?", device):
        raise DisaggError(f"only a GPU has tiles to tune: --device must be cuda or cuda:N, not {device!r}")
    kernels = load_tunable_kernels(getattr(torch, dtype), device)
    # Imported late: Triton is optional, and `load_tunable_kernels` has now found it.
    from disagg.kernels.triton.tuning import time_tiles

    dummy = load_format == "dummy" or model in PRESETS
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_preset(model, Path(scratch)) if model in PRESETS else fetch(model, weights=not dummy)
        config = Config(folder)
        weights = DummyWeights(kernels.device) if dummy else StoredWeights(folder, config.quantization)
        ranks = Collectives(0, tensor_parallel_size, whole_experts=enable_expert_parallel)
        EagerRunner(Loader(config, weights, kernels, ranks, 16, 16, Formats(quantization)), 1)

    console, tiles = Console(highlight=False, markup=False), kernels.tiles
    console.print(f"{model} on {kernels.card.name}. Times are in microseconds, for each size of batch.")
    for form, matrix in kernels.forms.items():
        timings = [*time_tiles(tiles, matrix, kernels.dtype)]
        tiles.keep(form, {timing.size: timing.tile for timing in timings})
        console.print(_table(form, timings))
    console.print(f"The tiles are kept in {kernels.card.tiles_file}", soft_wrap=True)


def _table(form: str, timings: list[Any]) -> Table:
    table = Table("Rows", "cuBLAS", "Built in", "Best", "Its tile", "Other bits", title=form)
    for timing in timings:
        seconds = timing.cublas_seconds, timing.built_in_seconds, timing.seconds
        times = ("-" if each is None else f"{each * 1e6:.1f}" for each in seconds)
        table.add_row(str(timing.size), *times, "/".join(map(str, timing.tile)), str(timing.rejected))
    return table
