"""Quantized weights and pages on real workers, and the one copy of the weights that they share."""

import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch

from disagg import LLM, DisaggError
from disagg.kernels.native.shared import SharedWeights
from disagg.kernels.native.weights import Packer
from disagg.kernels.weight import Weight
from disagg.process import WEIGHTS_FILE, open_files
from tests.checkpoints import make_checkpoint
from tests.disagg.models.driving import TOKENS, forced_logits, start, together
from tests.e2e import rigged
from tests.e2e.cluster import gone, router, serve, wait_for
from tests.e2e.failing import Cluster
from tests.ports import free_port
from tests.quantizing import SIZES, quantize


def test_each_kind_gives_the_same_tokens_however_it_is_served(tmp_path):
    """Its matrices are e2m1, e4m3 and, where the checkpoint has left them plain, bf16."""
    plain = make_checkpoint("qwen3_next", tmp_path / "source", **SIZES["qwen3_next"])
    mixed, _ = quantize(plain, "modelopt-mixed", tmp_path)
    moved, answers = [], []
    for model, options in (
        (mixed, {}),
        (plain, {"quantization": "int8"}),
        (plain, {"quantization": "int4", "kv_cache_dtype": "fp8"}),
    ):
        with router(model, "--policy", "strict", control=f"127.0.0.1:{free_port()}") as server:
            cluster = Cluster(server, model, tmp_path / "trigger", "tcp", **options)
            try:
                cluster.start("decode")
                answers.append(expected := cluster.ask())
                cluster.start("prefill")
                assert cluster.ask() == expected
                assert (server.settled()["handoffs"], server.settled()["handoff_failures"]) == (2, 0)
                moved.append(server.settled()["bytes_transferred"])
                rigged.arm(cluster.trigger, "decode", cluster.workers["decode"].pid, signal.SIGKILL)
                assert cluster.ask() == expected
                other = rigged.start(
                    "decode",
                    model,
                    server.control,
                    cluster.trigger,
                    kv_cache_dtype="fp8",
                    quantization="fp8" if options else None,
                )
                other.join(60)
                server.expect("refused: worker .* differs in " + ("quantization" if options else "kv_dtype"))
            finally:
                cluster.stop()
    assert answers[1] != answers[2]
    assert (
        moved[1] - moved[2] == (10 + 7) * 16 * 2 * 2 * 32
    )  # a byte less for each K and V of the prompts' pages


def test_a_quantized_checkpoint_is_not_quantized_again(dense_model, tmp_path):
    with pytest.raises(DisaggError, match="quantized already, as awq of 4 bits"):
        LLM(quantize(dense_model, "awq", tmp_path)[0], quantization="int8")


def copies(pid):
    """The permissions of each copy of weights that a process maps, by its inode."""
    lines = [
        line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if WEIGHTS_FILE in line
    ]
    return {(line[4], line[1]) for line in lines}


def test_workers_map_one_copy_which_outlives_them_and_not_the_server(hybrid_model, tmp_path):
    model = shutil.copytree(hybrid_model, tmp_path / "model")
    with serve(model, "--num-pages", 32, "--num-state-slots", 4) as server:
        expected, pids = server.tokens(TOKENS), [worker["pid"] for worker in server.workers(2)]
        [(_, permissions)] = shared = copies(pids[0])
        assert (copies(pids[1]), permissions) == (shared, "r--s")
        [(name, descriptor)] = wait_for(lambda: open_files(WEIGHTS_FILE, [server.pid])).items()
        assert os.fstat(descriptor).st_mode & 0o777 == 0o600
        os.close(descriptor)

        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: len({worker["pid"] for worker in server.status()["workers"]} - set(pids)) == 2)
        assert [copies(worker["pid"]) for worker in server.workers(2)] == [shared] * 2
        assert server.tokens(TOKENS, cache_salt="again") == expected

        children = server.children()
        psutil.Process(server.pid).kill()
        wait_for(lambda: all(map(gone, children)))
    assert not open_files(name)


def test_weights_that_are_replaced_in_place_with_the_same_time_get_a_copy_of_their_own(dense_model, tmp_path):
    model, other = (
        shutil.copytree(dense_model, tmp_path / "model"),
        make_checkpoint("llama", tmp_path / "other", seed=1),
    )
    old = start(model, share=True)
    for path in model.glob("*.safetensors"):
        before = path.stat()
        path.write_bytes((other / path.name).read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    new = forced_logits(start(model, share=True))
    assert (new.equal(forced_logits(start(other))), new.equal(forced_logits(old))) == (True, False)


def test_nobody_waits_for_ever_for_a_packer_that_has_stalled(monkeypatch, caplog):
    monkeypatch.setattr("disagg.kernels.native.shared._STALLED_SECONDS", 0.05)
    packer, key = Packer(16, 32), os.getpid()
    with SharedWeights(packer, key), SharedWeights(packer, key):
        assert "another worker has stalled" in caplog.text


def test_a_whole_copy_is_not_packed_again():
    packer, key = Packer(16, 32), -os.getpid()
    with SharedWeights(packer, key) as first:
        [packed] = first("matrix", lambda: (packer.pack([Weight(torch.ones(4, 32))]),))
    with SharedWeights(packer, key) as second:
        assert second("matrix", pytest.fail)[0].layout == packed.layout


def test_of_those_that_start_together_one_packs(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("nemotron_h_moe"), tmp_path / "model")
    before = copies(os.getpid())
    runners = together(lambda _: start(model, share=True), range(3))
    assert len(copies(os.getpid()) - before) == 1
    assert all(forced_logits(each).equal(forced_logits(start(model))) for each in runners)


def test_where_shared_memory_fails_a_worker_loads_its_own(dense_model, tmp_path, caplog, monkeypatch):
    model, expected = shutil.copytree(dense_model, tmp_path / "model"), forced_logits(start(dense_model))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        assert forced_logits(start(model, share=True)).equal(expected)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "loads its own copy of the weights, since shared memory failed: [Errno 27]" in caplog.text

    def full(descriptor, start, nbytes, allocate=os.posix_fallocate):
        if start > 100_000:
            raise OSError(28, "No space left on device")
        allocate(descriptor, start, nbytes)

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", full)
        partly = start(model, share=True)
    assert "No space left" in caplog.text
    assert all(forced_logits(each).equal(expected) for each in (partly, start(model, share=True)))
