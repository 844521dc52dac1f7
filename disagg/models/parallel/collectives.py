"""The collective operations between the ranks that share one model by tensor parallelism."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, AllToAllOptions

from disagg.errors import DisaggError
from transfer.nccl_group import nccl_group

# Long enough for ranks that load at different speeds. A dead rank is noticed by its closed connection.
_TIMEOUT = timedelta(minutes=10)
# Up to this size, an all-gather over NVLink takes about as long as the two further launches that `addends`
# needs to sum by shares.
_GATHER_BYTES = 2 << 20


@dataclass(frozen=True)
class Collectives:
    """One rank's connection to its tensor-parallel group. The default is a single rank."""

    rank: int = 0
    size: int = 1
    group: Any = None  # a torch.distributed backend; only running the model needs one
    whole_experts: bool = False  # expert parallelism, which `experts.py` describes

    @classmethod
    def connect(
        cls,
        rank: int,
        size: int,
        store_path: Path | str,
        device: torch.device | str,
        whole_experts: bool = False,
    ) -> Self:
        """Joins the other ranks on this host. They meet through `store_path`, which must be a new file."""
        if size == 1:
            return cls()
        c10d: Any = dist  # torch's type stubs lack the stores and the back ends' options
        store = c10d.FileStore(str(store_path), size)
        store.set_timeout(_TIMEOUT)
        if torch.device(device).type == "cuda":
            if not dist.is_nccl_available():
                raise DisaggError("tensor parallelism on GPUs needs a torch built with NCCL")
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            ranks = cls(rank, size, nccl_group(store, rank, size, options, device), whole_experts)
            # Before torch 2.16, NCCL connects at its first collective, and the file must still exist then.
            ranks.gather(torch.zeros(1, device=device))
            return ranks
        # By default Gloo listens on the address that the host's name resolves to.
        gloo = c10d.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _TIMEOUT
        return cls(rank, size, gloo(store, rank, size, options), whole_experts)

    def gather(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns every rank's x, in rank order."""
        return self.stack(x.contiguous()).unbind()

    def addends(self, part: Tensor, ordered_sum: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns [count, *part.shape], whose `ordered_sum` is the sum of all ranks' parts in rank order.

        `part` must be contiguous, and may be overwritten. NCCL's all-reduce is not used for more than two
        ranks, because its order of addition depends on an element's place in the batch, and on the batch's
        size.
        """
        if self.size == 2:  # a + b equals b + a, so the all-reduce's order does not matter
            _run(self.group.allreduce, AllreduceOptions(), [part])
        elif self.size * part.nbytes <= _GATHER_BYTES or part.numel() % self.size:
            return self.stack(part)
        else:
            # Each rank sums one share of the elements, which moves the same bytes as an all-reduce.
            shares = torch.empty_like(part).view(self.size, -1)
            _run(self.group.alltoall_base, AllToAllOptions(), shares, part.view_as(shares), [], [])
            _run(self.group._allgather_base, AllgatherOptions(), part.view(-1), ordered_sum(shares))
        return part[None]

    def add(self, total: Tensor, part: Tensor) -> None:
        """Adds every rank's fp32 `part` to `total`, in rank order. `part` may be overwritten."""
        for addend in self.gather(part) if part.is_cpu else [_in_order(self.addends(part, _in_order))]:
            total += addend

    def stack(self, x: Tensor) -> Tensor:
        """Returns [size, *x.shape]: every rank's contiguous x, in rank order."""
        if self.size == 1:
            return x[None]
        stacked = x.new_empty((self.size, *x.shape))
        _run(self.group._allgather_base, AllgatherOptions(), stacked.view(-1), x.view(-1))
        return stacked


def _in_order(addends: Tensor) -> Tensor:
    return functools.reduce(torch.add, addends.unbind())


def _run(collective: Any, options: Any, *arguments: Any) -> None:
    """Runs a collective synchronously.

    Without `asyncOp`, NCCL queues the collective on the current stream, which saves two events, and returns
    nothing to wait for.
    """
    options.asyncOp = False
    if work := collective(*arguments, options):
        work.wait()
