"""Makes a torch.distributed group on NCCL, with any version of torch that the project supports."""

from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = dist  # CPU builds lack NCCL


def nccl_group(store: Any, rank: int, size: int, options: Any, device: torch.device | str) -> Any:
    """Returns an NCCL group on `device`. The call may wait for the other ranks, so hold no lock around it.

    Up to torch 2.15, a group uses the GPU of its first tensor, and connects when it gets that tensor. From
    2.16 the class is `ProcessGroupNCCL2`, which connects in its constructor, and picks a GPU by its rank
    unless it is given one.
    """
    successor: Any = getattr(torch._C._distributed_c10d, "ProcessGroupNCCL2", None)
    if _c10d.ProcessGroupNCCL is not successor:
        return _c10d.ProcessGroupNCCL(store, rank, size, options)
    if (card := torch.device(device).index) is None:
        card = torch.cuda.current_device()
    return _c10d.ProcessGroupNCCL(store, rank, size, options, device_id=torch.device("cuda", card))
