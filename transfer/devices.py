"""Allocates the kind of `Memory` that suits a device."""

from typing import TYPE_CHECKING

from transfer.errors import TransferError
from transfer.memory import Memory, host_memory

if TYPE_CHECKING:
    import torch


def allocate(nbytes: int, device: "str | torch.device" = "cpu") -> Memory:
    """Returns a pool of `nbytes` on `device` that every transport can serve.

    Host memory is page-aligned, and takes no physical memory until it is used.
    """
    if nbytes <= 0:
        raise TransferError(f"a pool needs at least one byte, not {nbytes}")
    kind = str(device).partition(":")[0]
    if kind == "cuda":
        from transfer.cuda import CudaMemory

        return CudaMemory(nbytes, str(device))
    if kind != "cpu":
        raise TransferError(f"unknown device {str(device)!r}: use cpu or cuda")
    return host_memory(nbytes)
