"""A real store beside real workers. Every answer is compared with a cold one, bit for bit."""

import contextlib
import json
import os
import resource
import shutil
import signal
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest

from disagg import LLM, SamplingParams
from tests.checkpoints import edit_config, make_checkpoint
from tests.disagg.models.driving import random_tokens
from tests.e2e.cluster import Command, refusal, router, serve, wait_for
from tests.e2e.failing import FIXED, Cluster, collect
from tests.ports import free_port
from tests.quantizing import GPTQ, quantize

PROMPT = random_tokens(1500, 3)
BODY = FIXED | {"prompt": PROMPT, "max_tokens": 12, "seed": 1}
MANIFESTS = Path(__file__).with_name("store_manifests.json")
HIT = 1488  # whole pages, and where a hybrid has its snapshot


def ask(server, **more):
    """The answer, and how many tokens came from a store."""
    before = server.status()["store_hit_tokens"]
    answer = collect(server.stream(**BODY | more))
    wait_for(
        lambda: not any(each["unsaved"] for kind in ("workers", "stores") for each in server.status()[kind])
    )
    return answer, server.status()["store_hit_tokens"] - before


def restart(cluster):
    cluster.stop()
    cluster.start("prefill")
    cluster.start("decode")


def store(model, server, *flags):
    made = Command("store", model, "--router", server.control, "--store-memory", "64M", *flags)
    wait_for(lambda: [each["pid"] for each in server.status()["stores"]] == [made.pid], lambda: made.output)
    return made


@pytest.mark.parametrize(
    ("family", "transport", "pages"),
    [("llama", "tcp", "fp8"), ("qwen3_5", "shm", "auto"), ("nemotron_h", "shm", "fp8")],
)
def test_a_hit_from_memory_or_disk_equals_a_cold_run(checkpoint, tmp_path, family, transport, pages):
    """The store has a folder with no weights in it."""
    model, folder = checkpoint(family), tmp_path / "store"
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors*"))
    with router(model, "--policy", "strict", control=f"127.0.0.1:{free_port()}") as server:
        cluster = Cluster(server, model, tmp_path / "trigger", transport, kv_cache_dtype=pages)
        try:
            restart(cluster)
            with store(bare, server, "--store-dir", folder) as first:
                cold, hit = ask(server)
                restart(cluster)
                assert (hit, ask(server), ask(server, cache_salt="other")) == (0, (cold, HIT), (cold, 0))
                second_turn = {"prompt": [*PROMPT, *(token for token, _ in cold[0][0]), 5]}
                expected, _ = ask(server, **second_turn, cache_salt="third")
                first.process.terminate()
                assert first.wait() == 0
            # A release that described a model otherwise would not read the folders of those before it.
            described = json.loads((folder / "store.json").read_text())["model"]
            assert described | {"weights": ""} == json.loads(MANIFESTS.read_text())[family]
            restart(cluster)
            with store(bare, server, "--store-dir", folder):
                assert ask(server, **second_turn) == (expected, 1504 if family == "llama" else 1511)
                status = server.settled()
            assert (
                status["store_failures"],
                status["handoff_failures"],
                status["stores"][0]["disk_errors"],
            ) == (0, 0, 0)
        finally:
            cluster.stop()


def test_each_fault_of_a_store_costs_only_time_and_is_named(dense_model, tmp_path):
    folder = tmp_path / "store"
    flags = "--policy", "strict", "--worker-timeout", 1.5
    with router(dense_model, *flags, control=f"127.0.0.1:{free_port()}") as server:
        cluster = Cluster(server, dense_model, tmp_path / "trigger", "tcp")
        try:
            restart(cluster)
            with store(dense_model, server, "--store-dir", folder) as first:
                cold, _ = ask(server)
                assert "another store has" in refusal("store", dense_model, "--store-dir", folder)
                size = (folder / "store.blocks").stat().st_size
                restart(cluster)
                os.kill(first.pid, signal.SIGSTOP)
                assert ask(server) == (cold, 0)
                server.expect("store .* left: no answer")

            with (folder / "store.blocks").open("r+b") as blocks:
                os.pwrite(blocks.fileno(), b"flipped", 40 * (size // 94) + 100)
            restart(cluster)
            with store(dense_model, server, "--store-dir", folder) as second:
                assert ask(server) == (cold, 40 * 16)
                second.expect(
                    "a block cannot be read, so its tokens are computed again: its checksum is wrong"
                )
                psutil.Process(second.pid).rlimit(resource.RLIMIT_FSIZE, (size + 20_000, size + 20_000))
                assert ask(server, cache_salt="a full disk") == (cold, 0)
                second.expect("cannot be written, so the store stops growing: .*File too large")

            manifest = json.loads((folder / "store.json").read_text())
            manifest["model"]["weights"] = "others"
            (folder / "store.json").write_text(json.dumps(manifest))
            restart(cluster)
            with store(dense_model, server, "--store-dir", folder) as third:
                assert ask(server) == (cold, 0)
                third.expect("in memory alone.* is of another model: its weights is others")

                cluster.stop()  # the workers come back with other pages, and the store follows them
                cluster.wait_for_members()
                cluster.options["kv_cache_dtype"] = "fp8"
                restart(cluster)
                third.expect("(?s)ready.*ready")
                wait_for(lambda: [each["draining"] for each in server.status()["stores"]] == [False])
                other, _ = ask(server)
                restart(cluster)
                assert ask(server) == (other, HIT)
        finally:
            cluster.stop()


def test_restarts_with_a_sound_folder_other_ranks_and_an_emptied_manifest(dense_model, tmp_path):
    flags = "--prefill", 0, "--policy", "strict", "--num-pages", 256, "--store-dir", tmp_path
    with serve(dense_model, *flags) as server:
        cold, _ = ask(server)

    port = free_port()
    with Command("serve", dense_model, "--port", port, *flags) as restarted:

        def healthy():
            with contextlib.suppress(OSError), contextlib.closing(HTTPConnection("127.0.0.1", port)) as probe:
                probe.request("GET", "/health")
                return probe.getresponse().status == 200

        wait_for(healthy, lambda: restarted.output)
        server.url = f"http://127.0.0.1:{port}"
        assert server.status()["stores"]
        assert ask(server) == (cold, HIT)
        assert "tokens can differ" not in restarted.output

    with serve(dense_model, *flags, "--decode-tp", 2) as server:
        server.expect("uses tensor-parallel size 2 and store store-0 was filled with size 1")
        assert ask(server)[1] == HIT

    (tmp_path / "store.json").write_text("")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with serve(dense_model, *flags) as server:
        assert ask(server) == (cold, 0)
        server.expect("in memory alone.*store.json is empty")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_folder_says_that_misleading_zero_points_were_ignored(tmp_path):
    """So a folder of a release that obeyed them is another model's, and its wrong pages never hit."""
    model, _ = quantize(make_checkpoint("llama", tmp_path / "source"), "gptq", tmp_path)
    edit_config(model, quantization_config=GPTQ | {"sym": True})
    LLM(model, prefill=0, store_dir=tmp_path / "store", store_memory="32M").close()
    assert json.loads((tmp_path / "store/store.json").read_text())["model"]["zero point"] == "the middle code"


@pytest.mark.real_start
def test_a_prefix_outlives_the_whole_server_across_unlike_ranks(tmp_path):
    """`LLM` writes it, and a server from a topology file reads it."""
    model = make_checkpoint("qwen3_next", tmp_path / "model")
    params = SamplingParams(max_tokens=12, seed=1, logprobs=1, ignore_eos=True)
    with LLM(model, prefill_tp=2, store_dir=tmp_path / "store", store_memory="32M") as llm:
        [cold] = llm.generate([PROMPT], params)
    (tmp_path / "topology.toml").write_text(
        'version = 1\n[prefill]\ntp = 2\n[store]\nstore_dir = "./store"\nstore_memory = "32M"\n'
    )
    with serve(model, "--config", tmp_path / "topology.toml", "--policy", "strict") as server:
        (samples, _, _), hit = ask(server)
        assert (samples[0], hit) == ([(each.token, each.logprob) for each in cold.logprobs], HIT)
        with server.request("/metrics") as response:
            assert f"disagg_store_hit_tokens_total {HIT}.0" in response.read().decode()
        os.kill(pid := server.status()["stores"][0]["pid"], signal.SIGKILL)
        wait_for(lambda: [each["pid"] != pid for each in server.status()["stores"]] == [True])


def test_a_folder_outlives_switching_the_prediction_layer_on_and_off(hybrid_model, tmp_path):
    params, answers = SamplingParams(max_tokens=12, seed=1, logprobs=1, ignore_eos=True), []
    mtp = {"method": "mtp", "tune": False}
    for config, hit in (("off", 0), (mtp, HIT), ("off", HIT)):
        with LLM(hybrid_model, speculative_config=config, store_dir=tmp_path, store_memory="32M") as llm:
            answers.append(llm.generate([PROMPT], params)[0].logprobs)
            assert llm.status()["store_hit_tokens"] == hit
    assert answers[1] == answers[0]
    assert answers[2] == answers[0]
