"""New weights for tiny checkpoints, as folders and as a trainer's tensors."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def trained(folder, target, seed=1):
    """Copy a checkpoint with every float tensor changed, and return the copy's folder."""
    shutil.copytree(folder, target)
    generator = torch.Generator().manual_seed(seed)
    for path in target.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for tensor in tensors.values():
            if tensor.is_floating_point() and tensor.itemsize > 1:
                tensor.mul_(1 + 0.2 * torch.rand(tensor.shape, generator=generator))
        save_file(tensors, path, {"format": "pt"})
    return target


def tensors_of(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def trainer_tensors(folder, *, images=False):
    """The parameters and persistent buffers of transformers' model, as fp32. A tied head is left out."""
    import transformers

    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForImageTextToText if images else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32)
    persistent = model.state_dict()
    buffers = {name: each for name, each in model.named_buffers() if name in persistent}
    return {name: each.detach() for name, each in model.named_parameters()} | buffers


def write_tensors(tensors, folder):
    """Write a folder of weights with no config, and return it."""
    folder.mkdir()
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    return folder
