"""torch's ProcessGroupNCCL, over Gloo on loopback. The sources are NCCL's user guide, and the files named."""

import contextlib
import functools
import os
import threading
import zlib
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.gpu.fakes import cards, tensors
from tests.gpu.fakes.cards import require

_launching = {}  # stream: the live communicator that launches on it
_choosing = threading.Lock()


@functools.cache
def _choose_interface():
    """Once for a process; left alone, not loopback (bootstrapNetInit in NCCL's bootstrap.cc)."""
    cards.note("NCCL listens on", os.environ.get("NCCL_SOCKET_IFNAME", "an external interface"))


class ProcessGroupNCCL:
    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace())

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size, self._timeout = store, rank, size, options._timeout
        self._monitored = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1"
        self._gloo, self._user, self._changed, self._aborted = (
            None,
            threading.Lock(),
            threading.Condition(),
            False,
        )

    def _form(self, card):
        """At the first use, through the store. No two ranks may share a card ("Creating a Communicator")."""
        with _choosing:  # the cache alone lets two threads in
            _choose_interface()
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout, options._threads = self._timeout, 1
        self._gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, options)
        if len(set(self._exchange(cards.visible()[card]))) < self._size:
            raise dist.DistBackendError("Duplicate GPU detected")

    def _exchange(self, number):
        numbers = [torch.zeros(1, dtype=torch.int64) for _ in range(self._size)]
        self._gloo.allgather([numbers], [torch.tensor([number])]).wait()
        return [int(each) for each in numbers]

    @contextlib.contextmanager
    def _launch(self, options):
        require(self._user.acquire(blocking=False), "two threads used one communicator")  # "Thread Safety"
        try:
            # ProcessGroupNCCL.cpp: otherwise it runs on a pooled stream, and its monitor polls the store.
            require(not options.asyncOp, "NCCL ran on one of torch's pooled streams")
            require(not self._monitored or os.path.exists(self._store.path), "the monitor's store has gone")
            if cards.thread.capture is None:
                require(
                    _launching.setdefault(cards.current_stream(), self) is self,
                    "two communicators share a stream",
                )
            with torch._C.DisableTorchFunction():
                if not self._gloo:
                    self._form(cards.thread.device)
                yield
        finally:
            self._user.release()

    def _match(self, name, tensor):
        """With no tags, all ranks must make the same calls in the same order ("Collective Operations")."""
        call = f"{name} of {tensor.numel()} {tensor.dtype}"
        require(tensor.is_contiguous(), f"{call} is not contiguous")
        require(len(set(self._exchange(zlib.crc32(call.encode())))) == 1, f"{call} met another call")

    def _gathered(self, name, tensor):
        """Every rank's tensor, as [ranks, elements]."""
        self._match(name, tensor)
        gathered = tensor.new_empty(self._size, tensor.numel())
        self._gloo.allgather([list(gathered)], [tensor.view(-1)]).wait()
        return gathered

    def allreduce(self, parts, options):
        """As a ring: each run of elements starts at another rank, and is rounded at each (all_reduce.h)."""

        def run():
            runs = self._gathered("allreduce", parts[0]).tensor_split(self._size, 1)
            sums = [
                functools.reduce(torch.add, each.roll(-1 - number, 0)) for number, each in enumerate(runs)
            ]
            parts[0].view(-1).copy_(torch.cat(sums))

        cards.note("all-reduce of", str(parts[0].dtype))
        with self._launch(options):
            tensors.on_stream("allreduce", parts, run)

    def _allgather_base(self, output, part, options):
        def run():
            output.view(self._size, -1).copy_(self._gathered("allgather", part))

        with self._launch(options):
            self._check_sizes("allgather", output, part, self._size)
            cards.note("all-gather into", output.nbytes)
            tensors.on_stream("allgather", [output, part], run)

    def alltoall_base(self, output, part, output_splits, input_splits, options):
        def run():
            shares = self._gathered("alltoall", part).view(self._size, self._size, -1)
            output.view(self._size, -1).copy_(shares[:, self._rank])

        with self._launch(options):
            self._check_sizes("alltoall", output, part, 1)
            # checkSplitSizes in c10d's Utils.hpp
            require(output_splits == input_splits == [], "alltoall has unequal shares, which are not faked")
            require(
                len(part) % self._size == len(output) % self._size == 0, "the ranks do not divide the rows"
            )
            cards.note("all-to-all of", part.nbytes)
            tensors.on_stream("alltoall", [output, part], run)

    @staticmethod
    def _check_sizes(name, output, part, times):
        """As ProcessGroupNCCL.cpp does."""
        require(output.is_contiguous(), f"the output of {name} is not contiguous")
        require(output.dtype == part.dtype, f"the output of {name} has another dtype")
        require(output.numel() == times * part.numel(), f"the output of {name} has the wrong size")

    def broadcast(self, given, options):
        """Its kernel spins until the peer takes part, or until an abort ("Fault Tolerance")."""
        [tensor], receives, arrived = given, self._rank != options.rootRank, []

        def talk():
            with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
                self._match("broadcast", tensor)
                self._gloo.broadcast([copy := tensor.clone()], dist.BroadcastOptions()).wait()
                with self._changed:
                    arrived.append(copy)
                    self._changed.notify_all()

        def spin():
            with self._changed:
                if not self._aborted:
                    self._talker = threading.Thread(target=talk, daemon=True)
                    self._talker.start()
                self._changed.wait_for(lambda: arrived or self._aborted)
            if receives:
                tensors.receiving.remove(self)
                with torch._C.DisableTorchFunction():
                    for copy in arrived:
                        cards.end_copy(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)

        with self._launch(options):
            require(tensors.is_on_this_card(tensor), "broadcast got a tensor of another device")
            if receives:
                cards.begin_copy(0, tensor.data_ptr(), tensor.nbytes)
                tensors.receiving.append(self)
            else:
                cards.check_settled(tensor.data_ptr(), tensor.nbytes)
            cards.current_stream().defer(spin)

    def abort(self):
        with self._changed:
            self._aborted = True
            self._changed.notify_all()
        for stream in [stream for stream, group in list(_launching.items()) if group is self]:
            del _launching[stream]
        with contextlib.suppress(RuntimeError, AttributeError):  # a wait that times out closes Gloo's pair
            self._gloo.recv([torch.zeros(1)], 1 - self._rank, 1).wait(timedelta(milliseconds=1))
        with contextlib.suppress(AttributeError):
            self._talker.join(1)


class ProcessGroupNCCL2(ProcessGroupNCCL):
    """What torch 2.16 calls ProcessGroupNCCL (c10d's init.cpp, and nccl2/ProcessGroupNCCLBackend.cpp)."""

    def __init__(self, store, rank, size, options, device_id=None):
        super().__init__(store, rank, size, options)
        self._card = rank % len(cards.visible()) if device_id is None else device_id.index
        try:
            with torch._C.DisableTorchFunction():
                self._form(self._card)
        except dist.DistBackendError as error:
            raise RuntimeError(f"Failed to initialize NCCL communicator: {error}") from None

    def _launch(self, options):
        require(self._card == cards.thread.device, "NCCL ran on a card that its group is not bound to")
        return super()._launch(options)


def as_in_torch_2_16():
    dist.ProcessGroupNCCL = torch._C._distributed_c10d.ProcessGroupNCCL2 = ProcessGroupNCCL2


def install():
    available = dist.is_backend_available
    dist.ProcessGroupNCCL, dist.is_nccl_available = ProcessGroupNCCL, lambda: True
    dist.is_backend_available = lambda name: name == "nccl" or available(name)
