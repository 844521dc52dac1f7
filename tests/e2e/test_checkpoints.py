"""Real processes on checkpoints as publishers ship them, and as operators replace them."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
from safetensors.torch import load_file, save_file

from disagg import LLM, SamplingParams
from tests.checkpoints import END_OF_TEXT, EOS, edit_config, make_checkpoint
from tests.disagg.checkpoint.fake_hub import FakeHub, files_of
from tests.e2e.cluster import router, run, serve, wait_for, worker
from tests.ports import free_port

POOL = ("--num-pages", 256, "--num-state-slots", 8)
CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def test_a_turn_ends_at_a_token_that_only_the_tokenizer_names(smollm, tmp_path):
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(smollm / name)
    shutil.copy(smollm / "config.json", tmp_path)
    edit_config(tmp_path, eos_token_id=0)
    with LLM(tmp_path, prefill=0, transport="loopback", num_pages=64) as llm:
        prompt = llm.tokenizer.encode_chat([{"role": "user", "content": "What is the capital of France?"}])
        (output,) = llm.generate(prompt, SamplingParams(max_tokens=100, temperature=0))
    assert (output.finish_reason, output.token_ids[-1]) == ("stop", 2)
    assert "Paris" in output.text


def test_each_end_token_ends_an_answer(hybrid_model):
    with LLM(hybrid_model, prefill=0, transport="loopback", num_pages=64) as llm:
        for end in (END_OF_TEXT, EOS):
            (output,) = llm.generate("Hi", SamplingParams(logit_bias={end: 100}))
            assert (output.finish_reason, output.token_ids) == ("stop", [end])


def test_another_model_and_one_changed_row_are_refused(dense_model, checkpoint, tmp_path):
    edited = shutil.copytree(dense_model, tmp_path / "edited")
    tensors = {name: tensor.clone() for name, tensor in load_file(edited / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][300] *= 2
    save_file(tensors, edited / "model.safetensors")
    other = checkpoint("qwen3")
    with (
        router(dense_model) as server,
        worker("decode", other, server.control, *POOL) as stranger,
        worker("decode", edited, server.control, *POOL) as near,
    ):
        for refused, folder, field in ((stranger, other, "model_type"), (near, edited, "weights")):
            assert refused.wait() == 1
            for side in (refused, server):
                side.expect(f"differs in {field}: .* It runs {folder}, and the server {dense_model}")
        assert server.status()["workers"] == []


def test_new_weights_take_over_while_requests_arrive(dense_model, tmp_path):
    link, retrained = tmp_path / "current", make_checkpoint("llama", tmp_path / "retrained", seed=1)
    link.symlink_to(dense_model)
    done, answers = threading.Event(), []

    def ask():
        while not done.is_set():
            answers.append(server.tokens([5, 6, 7], 100))

    with serve(link, "--policy", "strict", *POOL) as server, ThreadPoolExecutor() as pool:
        old, clients = server.tokens([5, 6, 7], 100), [pool.submit(ask) for _ in range(2)]
        try:
            link.unlink()
            link.symlink_to(retrained)
            for before in server.workers(2):
                server.call(f"/workers/{before['id']}/drain", {})
                wait_for(lambda before=before: before["pid"] not in [w["pid"] for w in server.workers(2)])
        finally:
            done.set()
        for client in clients:
            client.result()
        handoffs = server.settled()["handoffs"]
        new = server.tokens([5, 6, 7], 100)
        assert (server.settled()["handoffs"], server.status()["handoff_failures"]) == (handoffs + 1, 0)
    with LLM(retrained, prefill=0, transport="loopback", num_pages=64) as llm:
        params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True)
        assert llm.generate([5, 6, 7], params)[0].token_ids == new != old
    assert {tuple(answer) for answer in answers} == {tuple(old), tuple(new)}


def test_a_router_restarted_by_hand_after_the_link_moved_keeps_its_worker(dense_model, tmp_path):
    link, control = tmp_path / "current", f"127.0.0.1:{free_port()}"
    link.symlink_to(dense_model)
    with worker("decode", link, control, *POOL) as old:
        with router(link, control=control) as server:
            expected = server.tokens([5, 6, 7])
        link.unlink()
        link.symlink_to(make_checkpoint("llama", tmp_path / "retrained", seed=1))
        with router(link, control=control) as server:
            server.expect("no longer holds|have been replaced")
            assert server.tokens([5, 6, 7]) == expected
            assert [each["pid"] for each in server.workers(1)] == [old.pid]


def test_a_restarted_worker_keeps_the_commit_that_the_server_started_with(dense_model, tmp_path):
    hub = FakeHub()
    hub.publish("owner/model", {"config.json": b"{}"})
    hub.publish("owner/model", files_of(dense_model), "stable")
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
    try:
        with serve("owner/model", "--revision", "stable", "--prefill", 0, *POOL, env=env) as server:
            assert "The cache of decode-0 holds 4,096 tokens\n" in server.output
            expected = server.tokens([5, 6, 7])
            hub.publish("owner/model", files_of(make_checkpoint("llama", tmp_path / "new", seed=1)), "stable")
            psutil.Process(server.workers(1)[0]["pid"]).kill()
            assert server.tokens([5, 6, 7]) == expected
    finally:
        hub.close()


def test_a_default_limit_shrinks_to_the_workers_context(dense_model, tmp_path):
    folder = shutil.copytree(dense_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 128}))
    with router(folder) as server, worker("decode", folder, server.control, *POOL, "--max-model-len", 128):
        server.workers(1)
        assert server.call("/v1/models")["data"][0]["max_model_len"] == 128
        assert server.call(CHAT, {"messages": HI, "ignore_eos": True})["usage"]["total_tokens"] == 128


def test_a_chat_without_a_limit_is_handed_to_a_smaller_worker_and_outlives_the_larger(dense_model):
    with (
        router(dense_model, "--policy", "strict") as server,
        worker("prefill", dense_model, server.control, "--num-pages", 11) as larger,
        worker("decode", dense_model, server.control, "--num-pages", 10),
    ):
        server.workers(2)
        body = {"messages": HI, "ignore_eos": True, "temperature": 0}
        whole = server.call(CHAT, body)
        assert whole["usage"]["total_tokens"] == 11 * 16 + 1
        assert [server.settled()[name] for name in ("handoffs", "recomputed_tokens")] == [2, 0]
        larger.process.kill()
        server.workers(1)
        assert server.call(CHAT, body)["usage"]["total_tokens"] == 10 * 16 + 1


def test_ranks_meet_with_no_temporary_folder(dense_model, tmp_path, monkeypatch):
    hidden = "import tempfile; tempfile._candidate_tempdir_list = list"  # root may write anywhere
    (tmp_path / "sitecustomize.py").write_text(hidden)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = run("generate", dense_model, "Hi", "--decode-tp", 2, "--max-tokens", 4, "--ignore-eos", *POOL)
    assert (done.returncode, "Handed off" in done.stderr) == (0, True), done.stderr
