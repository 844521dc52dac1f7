"""A real receiver process and a real trainer's group, over Gloo."""

import asyncio
import contextlib
import ctypes
import http.server
import json
import os
import pickle
import resource
import select
import subprocess
import sys
import threading
import uuid

import psutil
import pytest
import torch
import uvloop
from safetensors.torch import load_file, save_file
from torch.distributed import HashStore, TCPStore

from disagg import DisaggError, InvalidRequestError, WeightSender
from disagg.bundles import Shelf, find, groups
from disagg.bundles.broadcasts import InitInfo, UpdateInfo, broadcasts, parse
from disagg.bundles.transfer import Transfer

INIT = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}


class Server(contextlib.AbstractContextManager):
    """Two front ends' transfers, which take the calls in turns, behind the least HTTP that a sender needs."""

    def __init__(self, backend="gloo", **options):
        self.shelf, name = Shelf("127.0.0.1:1", b""), uuid.uuid4().hex
        self.transfers = [Transfer(self.shelf, backend, name, **options) for _ in range(2)]
        self.weights = None
        self._loop = uvloop.new_event_loop()
        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.url = f"127.0.0.1:{self._http.server_port}"
        self._threads = [
            threading.Thread(target=self._loop.run_forever),
            threading.Thread(target=self._http.serve_forever, args=(0.01,)),
        ]
        for thread in self._threads:
            thread.start()

    def __exit__(self, *_):
        for transfer in self.transfers:
            transfer.close()
        self._http.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)
        for thread in self._threads:
            thread.join()
        self._http.server_close()
        self._loop.close()
        self.shelf.close()

    def begin(self, method, *arguments, **options):
        self.transfers.reverse()
        work = getattr(self.transfers[0], method)(*arguments, **options)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, method, *arguments, **options):
        return self.begin(method, *arguments, **options).result(60)

    def _route(self, path, body):
        if path == "/finish_weight_update":
            self.weights = self.call("finish", self.weights, partial=body["partial"])
        else:
            self.call(path[1:].split("_")[0], *body.values())

    def _handler(self):
        route = self._route

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body, status, reply = (
                    json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
                    200,
                    {},
                )
                try:
                    if self.headers["Authorization"] != "Bearer key":
                        raise DisaggError("wrong key")
                    route(self.path, body)
                except DisaggError as error:
                    status, reply = 400, {"error": {"message": str(error)}}
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        return Handler


class Trainer:
    """A trainer that sends each tensor in a broadcast of its own."""

    def __init__(self, server):
        self._server = server
        self.store = TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
        joined = server.begin("init", INIT | {"master_port": self.store.port})
        self.group = groups.Gloo(self.store, 0, 2, "127.0.0.1", 60)
        joined.result(60)

    def announce(self, **tensors):
        dtypes = [str(each.dtype).removeprefix("torch.") for each in tensors.values()]
        shapes = [list(each.shape) for each in tensors.values()]
        return self._server.begin("update", {"names": list(tensors), "dtype_names": dtypes, "shapes": shapes})

    def broadcast(self, tensor):
        self.group.broadcast(tensor.view(-1).view(torch.uint8), "uint8", 0)

    def send(self, **tensors):
        received = self.announce(**tensors)
        for tensor in tensors.values():
            self.broadcast(tensor)
        received.result(60)


def receivers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            found += [child] if "disagg.bundles.receiver" in child.cmdline() else []
    return found


def values(bundle):
    return {name: tensor.tolist() for name, tensor in load_file(find(bundle.digest)).items()}


def test_a_sender_gives_the_bundle_that_a_folder_gives(tmp_path):
    tensors = {
        "backbone.odd": torch.randn(3).bfloat16(),
        "transposed": torch.randn(5, 7).T,
        "empty": torch.zeros(0, 4),
        "in.three.chunks": torch.nn.Parameter(torch.randn(9_000_001)),
        "scalar": torch.tensor(7),
        "fp8": torch.randn(5).to(torch.float8_e4m3fn),
    }
    with Server() as server, WeightSender(server.url, "key") as sender:
        sender.send(tensors)
        save_file({name: each.contiguous() for name, each in tensors.items()}, tmp_path / "model.safetensors")
        assert server.weights == server.shelf.stage_weights(str(tmp_path), None)

        sender.send([("scalar", torch.tensor(8))], partial=True)
        merged = load_file(find(server.weights.digest))
        assert merged["scalar"] == 8
        assert torch.equal(merged["model.odd"], tensors["backbone.odd"])

        before, [receiver] = server.weights, receivers()
        with pytest.raises(DisaggError, match=r"no weights have changed.*the sender saw: .*meta"):
            sender.send({"scalar": torch.tensor(9), "hollow": torch.empty(3, device="meta")})
        assert server.weights == before
        receiver.wait(30)


def test_a_sender_with_a_wrong_key_is_told_at_once():
    with Server() as server, pytest.raises(DisaggError, match="wrong key"):
        WeightSender(server.url, "other").send({"a": torch.ones(1)})


def test_unpacked_updates_and_calls_that_are_out_of_order():
    with Server() as server:
        with pytest.raises(InvalidRequestError, match="no trainer is connected"):
            server.call("start")
        trainer = Trainer(server)
        with pytest.raises(InvalidRequestError, match="no update has begun"):
            server.call("finish", None)
        server.call("start")
        with pytest.raises(InvalidRequestError, match="no tensors"):
            server.call("finish", None)

        server.call("start")
        trainer.send(abandoned=torch.ones(1))
        server.call("start")
        trainer.send(a=torch.ones(3).half(), b=torch.ones(2))
        trainer.send(c=torch.tensor([5]))
        assert values(server.call("finish", None)) == {"a": [1, 1, 1], "b": [1, 1], "c": [5]}

        server.call("start")
        repeated = server.begin("update", {"names": [], "dtype_names": [], "shapes": []})
        trainer.broadcast(torch.tensor([6]))
        repeated.result(60)
        assert values(server.call("finish", None, partial=True)) == {"c": [6]}

        server.call("start")
        trainer.send(a=torch.ones(3), c=torch.ones(1))
        with pytest.raises(InvalidRequestError, match="lacks 1 of this trainer's tensors, such as b"):
            server.call("finish", None)

        # The trainer's broadcast must end even if the disk takes none of it.
        [receiver] = receivers()
        unlimited = receiver.rlimit(resource.RLIMIT_FSIZE)
        receiver.rlimit(resource.RLIMIT_FSIZE, (1 << 20, unlimited[1]))
        server.call("start")
        trainer.send(small=torch.ones(1))
        with pytest.raises(DisaggError, match=r"cannot keep .* TMPDIR"):
            trainer.send(large=torch.ones(1 << 20))
        with pytest.raises(InvalidRequestError, match="a part of it failed"):
            server.call("finish", None)
        receiver.rlimit(resource.RLIMIT_FSIZE, unlimited)

        server.call("start")
        trainer.send(a=torch.ones(1))
        with pytest.raises(InvalidRequestError, match="complex64"):
            trainer.announce(b=torch.ones(1, dtype=torch.complex64)).result(60)
        with pytest.raises(DisaggError, match="init_weight_transfer_engine"):
            server.call("finish", None)


def test_an_update_that_breaks_off_is_refused_and_the_next_trainer_is_served():
    with Server(stall_seconds=3) as server:
        for fault, message in (("leaves", "has left|has failed"), ("stalls", "sent nothing for 3 s")):
            trainer = Trainer(server)
            server.call("start")
            received = trainer.announce(a=torch.ones(1), b=torch.ones(1))
            trainer.broadcast(torch.ones(1))
            if fault == "leaves":
                trainer.store = trainer.group = None
            with pytest.raises(DisaggError, match=message):
                received.result(60)
            with pytest.raises(DisaggError, match="init_weight_transfer_engine"):
                server.call("finish", None)


def test_a_new_trainer_takes_the_place_of_one_that_never_joined():
    with Server() as server:
        silent = TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
        first = server.begin("init", INIT | {"master_port": silent.port})
        silent.wait([groups.JOINED_KEY])
        trainer = Trainer(server)
        with pytest.raises(DisaggError, match="shut down"):
            first.result(60)
        server.call("start")
        trainer.send(a=torch.ones(1))
        assert values(server.call("finish", None)) == {"a": [1]}
        [receiver] = receivers()
        server.call("shutdown")
        receiver.wait(30)


def test_the_receiver_ends_with_its_front_end():
    store = TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
    info = INIT | {"master_port": store.port}
    program = (
        "import asyncio; from disagg.bundles import Shelf; from disagg.bundles.transfer import Transfer; "
        f"asyncio.run(Transfer(Shelf('', b''), 'gloo', '{os.getpid()}').init({info}))"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as front_end:
        try:
            store.wait([groups.JOINED_KEY])
            [receiver] = receivers(front_end.pid)
            ended = os.pidfd_open(receiver.pid)
        finally:
            front_end.kill()
    assert select.select([ended], [], [], 30)[0]
    os.close(ended)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU")
def test_backends_that_cannot_serve_are_refused_by_name():
    with pytest.raises(DisaggError, match="not 'ipc'"):
        Transfer(Shelf("", b""), "ipc", "")
    with pytest.raises(DisaggError, match="nccl needs an NVIDIA GPU"):
        groups.join("nccl", parse(INIT, InitInfo), 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"world_size": 5}, "world_size must be 2, not 5"),
        ({"rank_offset": 0}, "rank_offset"),
        ({"master_port": None}, "give either"),
        ({"master_address": "a b\n"}, "master_address"),
        ({"nccl_unique_id_b64": "AAAA"}, "give either"),
        ({"nccl_unique_id_b64": "AAAA", "master_port": None, "master_address": None}, "128 bytes"),
        ({"packed_buffer_size_bytes": 15}, "packed_buffer_size_bytes"),
        ({"ipc_handles_pickled": "x"}, "ipc_handles_pickled"),
    ],
)
def test_a_wrong_init_info_is_refused(change, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse(INIT | change, InitInfo)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": ["a", "b"]}, "equally long"),
        ({"names": ["__metadata__"]}, "__metadata__"),
        ({"names": ["a\n"]}, r"names\[0\]"),
        ({"names": ["\ud800"]}, "update_info is invalid"),
        ({"dtype_names": ["load"]}, "dtype load"),
        ({"shapes": [[-1]]}, r"shapes\[0\]"),
        ({"shapes": [[1 << 20, 1 << 20]]}, "exceeds 64 GiB"),
    ],
)
def test_a_wrong_update_info_is_refused(change, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse({"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]]} | change, UpdateInfo)


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [
        ([3, 5], [21]),
        ([3, 0], [3]),
        ([0], []),
        ([32], [32]),
        ([17, 1], [17, 1]),
        ([3, 70, 2], [32, 32, 22, 2]),
        ([16, 16, 16], [32, 16]),
    ],
)
def test_packed_tensors_are_cut_where_vllm_cuts_them(sizes, lengths):
    init = parse(INIT | {"packed": True, "packed_buffer_size_bytes": 40}, InitInfo)
    update = UpdateInfo(["a"] * len(sizes), ["uint8"] * len(sizes), [[size] for size in sizes])
    assert [len(span) for span, _ in broadcasts(init, update)] == lengths


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


def test_the_id_of_nccl_is_read_without_unpickling(tmp_path):
    class Creates:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    store, wanted = HashStore(), os.urandom(128)
    store.set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(wanted)))
    assert groups.nccl_id(store) == wanted
    store.set("broadcast_from/0/0", pickle.dumps(Creates()))
    with pytest.raises(DisaggError, match="something else"):
        groups.nccl_id(store)
    assert not (tmp_path / "unpickled").exists()
