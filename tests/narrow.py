"""Random checkpoints for tests of drafts."""

from safetensors.torch import load_file, save_file

from disagg.checkpoint.tensors import weight_files
from tests.checkpoints import make_checkpoint

DIGITS = range(18, 21)  # the tokens "0", "1" and "2"


def make_narrow(family, folder, seed=0, **options):
    """A random model that writes little but three digits, so that any proposer is often right."""
    make_checkpoint(family, folder, seed=seed, **options)
    for path in weight_files(folder):
        if "lm_head.weight" in (tensors := load_file(path)):
            head = tensors["lm_head.weight"]
            head[DIGITS[2]] = -head[DIGITS[0]] - head[DIGITS[1]]
            head[DIGITS] *= 12
            save_file(tensors, path, {"format": "pt"})
    return folder
