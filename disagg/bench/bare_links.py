"""Moves one contiguous buffer with a transport's library alone, as the baseline of `bench transfer`.

Both processes call `bare_link`, the source with rank 0 and the puller with rank 1. Then both call the
function that it returns.
"""

import socket
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from transfer import Memory, allocate
from transfer.nccl_group import nccl_group
from transfer.settings import choose_nccl_interface, environment
from transfer.ucx import Ucx

Move = Callable[[int], object]


def bare_link(name: str, memory: Memory, rank: int, other: Connection, store_path: str) -> Move | None:
    """Connects to the other process, and returns a function that moves a given number of bytes.

    Returns None for a transport whose library is just memcpy.
    """
    if name in ("tcp", "gloo") and not memory.on_host:
        memory = allocate(memory.nbytes)  # sockets and gloo can move only host memory
    if name == "tcp":
        return _socket(memory.tensor, rank, other)
    if name == "ucx":
        return _nixl(memory, rank, other)
    if name in ("gloo", "nccl"):
        return _group(name, memory.tensor, rank, store_path)
    return None


def _socket(tensor: torch.Tensor, rank: int, other: Connection) -> Move:
    data = tensor.numpy().data
    if rank:
        receiver = socket.create_connection(other.recv())
        return lambda nbytes: receiver.recv_into(data, nbytes, socket.MSG_WAITALL)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        other.send(listener.getsockname())
        sender, _ = listener.accept()
    return lambda nbytes: sender.sendall(data[:nbytes])


def _nixl(memory: Memory, rank: int, other: Connection) -> Move:
    agent = Ucx(memory, "127.0.0.1", 30).agent()
    if not rank:
        other.send(agent.description)
        return lambda nbytes: agent  # reads are one-sided, so the source only keeps its agent alive
    metadata, pointer, on_host, index = other.recv()
    name = agent.add(metadata)
    return lambda nbytes: agent.read(
        name, pointer, on_host, index, np.array([[0, nbytes]]), np.array([[0, nbytes]])
    )


def _group(name: str, tensor: torch.Tensor, rank: int, store_path: str) -> Move:
    c10d: Any = dist
    store = c10d.FileStore(store_path, 2)
    if name == "gloo":
        options = c10d.ProcessGroupGloo._Options()
        options._devices = [c10d.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    else:
        choose_nccl_interface("127.0.0.1")
        options = c10d.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=60)
    # With dumps enabled, the NCCL group would still poll the store's file after the file is deleted.
    with environment(TORCH_NCCL_DUMP_ON_TIMEOUT="0"):
        if name == "gloo":
            group = c10d.ProcessGroupGloo(store, rank, 2, options)
        else:
            group = nccl_group(store, rank, 2, options, tensor.device)

    def move(nbytes: int) -> None:
        (group.recv if rank else group.send)([tensor[:nbytes]], 1 - rank, 0).wait()
        if tensor.is_cuda:
            torch.cuda.synchronize(tensor.device)

    return move
