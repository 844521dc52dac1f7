"""The loading of a kernel set by its name."""

import logging
from typing import TYPE_CHECKING, Any, cast

import torch

from disagg.errors import DisaggError
from disagg.extras import install_command
from disagg.kernels.interface import Kernels
from disagg.kernels.native import NativeKernels, instruction_sets
from disagg.kernels.torch_set import TorchKernels
from disagg.kernels.traits import choose
from linear_attn.runtime import NOT_BUILT, NativeUnavailable

if TYPE_CHECKING:
    from disagg.kernels.triton import TritonKernels

logger = logging.getLogger(__name__)


def name_here(name: str, dtype: str, *, gpu: bool) -> str:
    """Returns the set that `choose` picks, or "torch" if "auto" picks native kernels that were not built."""
    chosen = choose(name, dtype, gpu=gpu)
    try:
        return "torch" if name == "auto" and chosen == "native" and not instruction_sets() else chosen
    except NativeUnavailable as error:
        raise DisaggError(str(error)) from None


def load_kernels(name: str, dtype: torch.dtype, device: torch.device | str) -> Kernels[Any, Any]:
    """Returns the named kernel set.

    Only "auto" falls back to another set. A set that is asked for by name and cannot run is an error.
    """
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise DisaggError("device cuda is not available: torch sees no GPU")
    if device.type == "cuda" and (device.index or 0) >= (cards := torch.cuda.device_count()):
        raise DisaggError(f"device {device} is not available: torch sees {cards} GPU(s)")
    suits_native = device.type == "cpu" and dtype == torch.bfloat16
    wanted = name, str(dtype).removeprefix("torch.")
    name = name_here(*wanted, gpu=device.type == "cuda")
    if name != choose(*wanted, gpu=device.type == "cuda"):
        logger.warning("%s. Until then, the slower torch kernels run.", NOT_BUILT)
    if name == "torch":
        return TorchKernels(dtype, device)
    if name == "native":
        if not suits_native:
            raise DisaggError(f"the native kernels run bfloat16 on a CPU, not {dtype} on {device}")
        try:
            return NativeKernels()
        except NativeUnavailable as error:
            raise DisaggError(str(error)) from None
    if name == "triton":
        try:
            from disagg.kernels.triton import TritonKernels
        except ImportError as error:
            raise DisaggError(f"{error}: {install_command('triton')}") from None
        return TritonKernels(dtype, device)
    raise DisaggError(f"kernels must be auto, native, triton or torch, not {name!r}")


def load_tunable_kernels(dtype: torch.dtype, device: str) -> "TritonKernels":
    """Returns the Triton kernel set, whose tiles can be tuned, and makes its GPU torch's current device."""
    kernels = cast("TritonKernels", load_kernels("triton", dtype, device))
    if (index := kernels.device.index) is not None:
        torch.cuda.set_device(index)
    return kernels
