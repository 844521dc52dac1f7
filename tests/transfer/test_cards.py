"""What the transports do on machines with cards and fabrics that this one lacks."""

import ctypes
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from tests.gpu.fakes import TORCH_2_16, Machine
from transfer import Endpoint, TransportUnavailable, allocate, driver, settings
from transfer.ucx_agent import nixl_package, rdma_ports

ROOT = Path(__file__).parents[2]


def on_fake_cards(folder, *arguments, plant=""):
    machine = Machine(folder, 2, plant=plant)
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | machine.environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, machine.seen("fault")) == (0, []), done.stdout + done.stderr
    return done.stdout


def test_the_contract_holds_on_fake_cards(tmp_path):
    chosen = "-q", "-m", "gpu", "-k", "nccl or shm", "tests/transfer/test_contract.py"
    assert re.search(r"\b\d\d passed, \d+ deselected", on_fake_cards(tmp_path, "-m", "pytest", *chosen))


def test_nccl_links_never_share_a_stream_or_load_a_kernel_behind_a_receive(tmp_path):
    """The pull takes two windows, so the first is scattered while the second's receive spins."""
    program = """if True:
        from tests.transfer.peers import Node
        lasting, passing, sink = Node("nccl", "cuda:0", 1), Node("nccl", "cuda:0", 2), Node("nccl", "cuda:1")
        for _ in range(33):
            sink.pull(lasting, [[0, 0, 64]]).result()
            sink.pull(passing, [[0, 0, 64]]).result()
            sink.endpoint.forget(passing.address)
        sink.pull(lasting, [[0, n << 20, 1 << 19] for n in range(24)] * 2).result()
    """
    on_fake_cards(tmp_path, "-c", program)


@pytest.mark.parametrize("plant", ["", TORCH_2_16], ids=["connects at first use", "connects when made"])
def test_an_nccl_pair_forms_on_its_own_cards_while_another_waits_for_its_peer(tmp_path, plant):
    """The source is rank 0 on card 1. A second pair is left half formed: its other rank never comes."""
    program = """if True:
        import os, threading, numpy, pytest, transfer
        from concurrent.futures import ThreadPoolExecutor
        from tests.transfer.peers import WAIT, Node, expected
        from transfer.groups import NcclLink

        class Silent:
            asked, hung = threading.Event(), threading.Event()
            def send(self, *frame): pass
            def reply(self):
                self.asked.set()
                self.hung.wait()
                raise ConnectionError

        def form_in_vain():
            with pytest.raises(ConnectionError):
                NcclLink(sink.memory, Silent(), False, WAIT)

        source, sink = Node("nccl", "cuda:1", 1), Node("nccl", "cuda:0")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(form_in_vain)
            try:
                assert Silent.asked.wait(WAIT)
                sink.pull(source, [[0, 0, 64]]).result(WAIT)
            finally:
                Silent.hung.set()
            waiting.result()
        assert numpy.array_equal(sink.read(), expected(1, [[0, 0, 64]]))
        assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ

        with pytest.raises(transfer.TransferError, match="nccl cannot join the pair.*Duplicate GPU"):
            transfer.pairwise.Nccl.reaches = lambda self, peer: True
            Node("nccl", "cuda:1").pull(source, [[0, 0, 64]]).result(WAIT)
    """
    on_fake_cards(tmp_path, "-c", program, plant=plant)


def test_auto_prefers_tcp_to_nccl(tmp_path):
    program = "import torch, transfer; print(*transfer.Endpoint(transfer.allocate(64, 'cuda')).transports)"
    assert on_fake_cards(tmp_path, "-c", program) == "shm tcp ucx gloo nccl\n"


def test_auto_logs_what_it_leaves_out(caplog):
    caplog.set_level(logging.INFO, "transfer")
    Endpoint(allocate(4096)).close()
    assert "auto leaves out nccl: nccl needs a pool on an NVIDIA GPU" in caplog.text


def test_nccl_keeps_one_interface(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(settings, "_nccl_interface", [])
    monkeypatch.setattr(settings, "interface_of", {"127.0.0.1": "lo", "192.0.2.1": "eth0"}.get)
    settings.choose_nccl_interface("192.0.2.1", fix=False)
    settings.choose_nccl_interface("127.0.0.1")
    with pytest.raises(TransportUnavailable, match="already listens on lo"):
        settings.choose_nccl_interface("192.0.2.1", fix=False)
    assert os.environ == {"NCCL_SOCKET_IFNAME": "=lo"}


def test_only_a_port_that_is_up_and_can_be_opened_counts_as_rdma(tmp_path):
    files = {"dev/infiniband/uverbs0": ""}
    for number in range(2):
        files[f"sys/class/infiniband_verbs/uverbs{number}/ibdev"] = f"mlx5_{number}\n"
        files[f"sys/class/infiniband/mlx5_{number}/ports/1/state"] = "1: DOWN\n"
        files[f"sys/class/infiniband/mlx5_{number}/ports/2/state"] = "4: ACTIVE\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert rdma_ports(tmp_path) == ["mlx5_0:2"]


def test_nixls_build_is_that_of_torchs_cuda(monkeypatch):
    for version in ("12.8", "13.0"):
        monkeypatch.setattr(torch.version, "cuda", version)
        assert nixl_package(on_host=False) == f"nixl_cu{version[:2]}"
    monkeypatch.setattr(torch.version, "cuda", "14.0")
    with pytest.raises(TransportUnavailable, match="build for CUDA 14"):
        nixl_package(on_host=False)


@pytest.mark.parametrize("name", driver.SIGNATURES)
def test_the_drivers_signatures_are_those_of_its_header(name):
    header = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    declared = re.search(rf"CUresult CUDAAPI {name.removesuffix('_v2')}\((.*)\);", header)[1].split(",")
    narrow = r"\s*(unsigned int|int|CUdevice|CUresult) \w+"
    sizes = [
        4 if re.fullmatch(narrow, each) else 64 if re.search(r"Handle \w", each) else 8 for each in declared
    ]
    assert sizes == list(map(ctypes.sizeof, driver.SIGNATURES[name]))
    assert name.endswith("_v2") == bool(re.search(rf"#define {name.removesuffix('_v2')} .*_v2", header))
