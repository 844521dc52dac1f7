"""Checks published models' configs, with no weights and no GPU: `python -m tests.published_configs FOLDER`.

FOLDER holds NAME_config.json, and for some models NAME_hf_quant_config.json. `make check-configs` passes the
89 that NVIDIA collected in the package aiconfigurator-core (Apache-2.0).

A config must either be refused because its model type is not supported, or give a model with as many weights
as transformers' own. The kernels of the accepted ones must compile for sm_90 and break no rule of `faults`.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.models.outline import outline
from tests.disagg.models.test_outline import their_weights
from tests.gpu import compiling, published

MIN_ACCEPTED = 66
ARCHITECTURE = 90


def model_folders(source, scratch):
    """Returns a folder in `scratch` for each model, with its files under their usual names."""
    for path in source.glob("*_config.json"):
        name, file = re.fullmatch(r"(.+?)_((?:hf_quant_)?config\.json)", path.name).groups()
        (scratch / name).mkdir(exist_ok=True)
        shutil.copy(path, scratch / name / file)
    return sorted(scratch.iterdir())


def needed_layers(model):
    """Returns how many of an outline's first layers include every set of matrices that a layer has."""
    layers = defaultdict(set)
    for matrix in model.matrices:
        if not matrix.tower and (match := re.search(r"\.layers\.(\d+)\.(.+)", matrix.name)):
            layers[int(match[1])].add((match[2], matrix.outputs, matrix.inputs))
    kinds = [layers[index] for index in range(len(layers))]
    return max(2, 1 + max(map(kinds.index, kinds)))


def weight_format(quantization):
    """Returns the kind and the group of the weights that stand in for a checkpoint's narrowest ones."""
    if quantization is None:
        return "float", 0
    if quantization.bits == 8:
        return "fp8", 128
    return {"modelopt": ("fp4", 16), "mxfp4": ("mxfp4", 32)}.get(quantization.method, ("int4", 32))


def launch(config, model):
    """Runs steps of all sizes through the model's first layers, among which is every kind that it has."""
    kind, group = weight_format(config.quantization)
    content = json.loads((config.folder / "config.json").read_text())
    content.pop("quantization_config", None)  # it may be incomplete without hf_quant_config.json
    load = published.loader(content, kind=kind, group=group)
    kinds = config.layer_types()
    count = max(needed_layers(model), 1 + max(map(kinds.index, kinds)))
    load.config.layer_types = lambda *_: kinds[:count]
    compiling.serve(compiling.start(load))


def check(folder, compiles):
    """Prints one line about a model, and returns whether it was accepted. Raises if it breaks a rule."""
    content = json.loads((folder / "config.json").read_text())
    try:
        config = Config(folder)
        model = outline(config)
    except DisaggError as error:
        if f"model_type {content['model_type']!r} is not supported" not in str(error):
            raise
        print(f"refused   {folder.name}: {str(error).partition(';')[0]}", flush=True)
        return False
    theirs = their_weights(folder)
    assert model.weights == theirs, f"{model.weights:,} weights, but transformers has {theirs:,}"
    if compiles:
        launch(config, model)
    print(f"accepted  {folder.name}: {theirs:,} weights, {config.quantization or 'unquantized'}", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--no-compile", action="store_true", help="skip the kernels, which take the most time"
    )
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    kernels, accepted, problems = compiling.only_compile(ARCHITECTURE), 0, []
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (folders := model_folders(given.folder, Path(scratch))):
            known = len(kernels)
            try:
                accepted += check(folder, not given.no_compile)
            except Exception as error:  # the other models are still worth checking
                problems.append(f"{folder.name}: {error!r}")
            new = [*kernels.values()][known:]
            problems += [f"{folder.name}: {fault}" for fault in compiling.faults(new, ARCHITECTURE)]
    print(f"{accepted} of {len(folders)} accepted; {len(kernels)} kernels compiled for sm_{ARCHITECTURE}")
    if accepted < MIN_ACCEPTED:
        problems.append(f"fewer than {MIN_ACCEPTED} were accepted")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
