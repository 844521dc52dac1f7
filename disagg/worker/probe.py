"""A child process of `disagg doctor`. It runs the parent's checks in the environment of a worker."""

import contextlib
import logging
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

import transfer
from disagg import process
from disagg.errors import DisaggError
from disagg.extras import install_command
from disagg.kernels import load_kernels
from disagg.kernels.native import instruction_sets
from disagg.kernels.traits import TRAITS
from disagg.protocol import wire
from disagg.settings.specs import WorkerSpec
from disagg.worker.affinity import rank_device

_BLOCK_BYTES, _BLOCKS = 4096, 16  # enough for the kernel that copies pages on a GPU
_PULL_SECONDS = 20.0


class Probe:
    """The checks. Each public method returns a text about what works, or raises with what is missing."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._device = rank_device(spec, 0)
        self._open = contextlib.ExitStack()
        numbers = torch.Generator().manual_seed(0)
        self._pattern = torch.randint(256, (_BLOCKS * _BLOCK_BYTES,), dtype=torch.uint8, generator=numbers)

    def cuda(self) -> str:
        if not torch.cuda.is_available():
            if torch.version.cuda is None:
                raise DisaggError("this torch is built for CPUs: install a CUDA build")
            raise DisaggError("torch finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES")
        card = torch.cuda.get_device_properties(self._device)
        return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"

    def kernels(self, name: str) -> str:
        traits = TRAITS[name]
        if self._device == "cpu" and not traits.on_cpu:  # a set for GPUs has an extra of its own name
            raise DisaggError(f"they need an NVIDIA GPU, and {install_command(name)}")
        kernels = load_kernels(name, torch.bfloat16, self._device if traits.on_gpu else "cpu")
        ones = torch.ones(1, 64, device=kernels.device)
        total = kernels.logits(kernels.rms_norm(ones, ones[0], 0.0), kernels.matrix(torch.ones(64, 64)))
        if not torch.allclose(total, 64 * ones, rtol=0.01):
            raise DisaggError("they compute a wrong result")
        return f"on {kernels.device.type}" if traits.on_gpu else ", ".join(instruction_sets())

    def offer(self, transport: str) -> str:
        """Serves a test pattern over a transport, and returns the address from which to `pull` it."""
        endpoint = self._endpoint(transport, self._pattern)
        endpoint.grant(0, [[0, len(self._pattern)]])
        return endpoint.address.hex()

    def pull(self, transport: str, address: str) -> str:
        """Pulls another probe's test pattern and checks its bytes. Returns the transport that was used."""
        endpoint, source = self._endpoint(transport, ~self._pattern), bytes.fromhex(address)
        spans = [[_BLOCK_BYTES * n, _BLOCK_BYTES * (_BLOCKS - 1 - n), _BLOCK_BYTES] for n in range(_BLOCKS)]
        with self._open:  # the source may free its pool only once it is unmapped here
            endpoint.pull(source, 0, spans).result(_PULL_SECONDS)
            arrived = endpoint.memory.tensor.cpu().view(_BLOCKS, -1).flip(0).flatten()
            if not torch.equal(arrived, self._pattern):
                raise DisaggError("it delivers wrong bytes")
            return endpoint.choose(source)

    def _endpoint(self, transport: str, contents: torch.Tensor) -> transfer.Endpoint:
        self._open.close()
        memory = transfer.allocate(len(contents), self._device)
        memory.tensor.copy_(contents)
        if not memory.on_host:
            torch.cuda.synchronize(self._device)
        return self._open.enter_context(transfer.Endpoint(memory, transport))


def _answer(probe: Probe, parent: Connection) -> None:
    while True:
        name, *arguments = wire.decode(parent.recv_bytes(), list[str])
        method: Callable[..., Any] = getattr(probe, name)
        try:
            reply = True, method(*arguments)
        # A broken driver or library may raise anything, and the probe is there to report it.
        except Exception as error:
            reply = False, str(error).partition("\n")[0] or repr(error)
        parent.send_bytes(wire.encode(reply))


if __name__ == "__main__":
    connection, start = process.meet_parent(process.Start[WorkerSpec], lambda spec: spec.id)
    logging.disable(logging.WARNING)
    with contextlib.suppress(EOFError):
        _answer(Probe(start.spec), connection)
