"""A trainer's calls to a real server of a tiny hybrid, while its processes die."""

import contextlib
import json
import shutil
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from disagg import LLM, DisaggError, LoRARequest, SamplingParams, WeightSender
from tests.adapters import edit_adapter_config, make_adapter
from tests.checkpoints import make_checkpoint
from tests.e2e.cluster import run, serve, wait_for
from tests.updates import trained as train
from tests.updates import trainer_tensors

PROMPT = list(range(5, 45))
LONG = 400  # tokens of an answer that is still running when the next call arrives
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Other weights for the hybrid."""
    return make_checkpoint("qwen3_5", tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture(scope="module")
def adapter(hybrid_model, tmp_path_factory):
    return make_adapter(hybrid_model, tmp_path_factory.mktemp("adapter"), targets="all-linear")


@pytest.fixture(scope="module")
def fresh(trained):
    """An `LLM` that has started on the other weights, and so is the judge of an update."""
    with LLM(trained, prefill=0, enable_lora=True, transport="loopback") as llm:
        yield llm


def greedy(llm, prompt=PROMPT, count=8, **options):
    params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
    return llm.generate([prompt], params, use_tqdm=False, **options)[0].token_ids


@pytest.fixture(scope="module")
def started(hybrid_model, adapter, tmp_path_factory):
    """The server. The folder of its adapter `first` is removed once it has started."""
    copy = shutil.copytree(adapter, tmp_path_factory.mktemp("copy") / "adapter")
    flags = ["--admin-key", "root", "--weight-transfer-config", '{"backend": "gloo"}', "--policy", "strict"]
    with serve(hybrid_model, *flags, "--lora-modules", f"first={copy}", f"second={copy}") as server:
        shutil.rmtree(copy)
        yield server


@pytest.fixture
def server(started, hybrid_model):
    """The server, running on its first weights."""
    yield started
    post(started, "/resume")
    post(started, "/update_weights_from_disk", model_path=str(hybrid_model))


def post(server, path, **body):
    with server.request(path, body, {"x-api-key": "root"}) as response:
        return json.load(response) if "json" in response.headers["content-type"] else response.read()


@contextlib.contextmanager
def running(server):
    """Starts a long answer, and gives a function that returns its tokens and its finish reason."""
    with contextlib.closing(server.stream(max_tokens=LONG, **GREEDY)) as stream:
        first = next(stream)

        def finish():
            choices = [chunk["choices"][0] for chunk in (first, *stream)]
            return [token for each in choices for token in each["token_ids"]], choices[-1]["finish_reason"]

        yield finish


def test_a_pause_that_aborts_ends_an_answer_with_its_tokens(server):
    with running(server) as finish:
        post(server, "/pause?mode=abort")
        tokens, reason = finish()
    post(server, "/resume")
    assert reason == "abort"
    assert tokens == server.tokens(PROMPT, len(tokens))


def test_a_pause_that_waits_lets_an_answer_finish(server):
    with running(server) as finish:
        post(server, "/pause?mode=wait")
        assert server.status()["requests"] == 0
        assert len(finish()[0]) == LONG


def test_a_kept_answer_goes_on_from_its_tokens_under_the_new_weights(server, trained, fresh):
    post(server, "/update_weight_version", new_version="old")
    before = server.status()["generated_tokens"]
    with ThreadPoolExecutor(1) as pool:
        body = GREEDY | {"max_tokens": LONG, "return_weight_versions": True}
        reply = pool.submit(server.call, "/v1/completions", body)
        wait_for(lambda: server.status()["generated_tokens"] > before)
        post(server, "/pause?mode=keep")
        post(server, "/update_weights_from_disk", model_path=str(trained), weight_version="new")
        assert not reply.done()
        post(server, "/resume")
        [choice] = reply.result()["choices"]
    old, new = choice["weight_versions"]
    assert [old["version"], new["version"]] == ["old", "new"]
    kept = choice["token_ids"][: new["start"]]
    assert choice["token_ids"] == kept + greedy(fresh, PROMPT + kept, LONG - len(kept))


def test_a_broadcast_gives_the_tokens_of_a_fresh_start(server, trained, fresh):
    with WeightSender(server.url, "root", host="127.0.0.1") as sender:
        sender.send(trainer_tensors(trained), weight_version="sent")
    assert server.tokens(PROMPT) == greedy(fresh)
    assert server.call("/health")["weight_version"] == "sent"


def test_a_bad_update_reaches_no_worker(server, dense_model, tmp_path):
    before = server.tokens(PROMPT)
    shutil.copy(dense_model / "model.safetensors", tmp_path)
    with pytest.raises(urllib.error.HTTPError, match="400") as refused:
        post(server, "/update_weights_from_disk", model_path=str(tmp_path))
    refused.value.close()
    assert server.tokens(PROMPT) == before


def test_an_update_and_the_adapters_outlive_every_process(server, trained, adapter, fresh):
    expected = greedy(fresh), greedy(fresh, lora_request=LoRARequest("a", 1, adapter))
    assert expected[0] != expected[1]
    post(server, "/v1/unload_lora_adapter", lora_name="second")
    victim = psutil.Process(server.status()["workers"][1]["pid"])
    with ThreadPoolExecutor(1) as pool:
        victim.suspend()  # so that the update is still waiting for this worker when it dies
        body = {"model_path": str(trained), "weight_version": "new"}
        update = pool.submit(post, server, "/update_weights_from_disk", **body)
        wait_for(lambda: server.status()["changes"])
        victim.kill()
        assert update.result()["weight_version"] == "new"
    assert server.tokens(PROMPT) == expected[0]

    status = server.status()
    for each in (*status["workers"], *status["frontends"], status["router"]):
        psutil.Process(each["pid"]).kill()
    wait_for(lambda: psutil.pid_exists(status["frontends"][0]["pid"]) is False)
    server.workers(2)
    assert server.tokens(PROMPT) == expected[0]
    assert server.tokens(PROMPT, model="first") == expected[1]
    assert [card["id"] for card in server.call("/v1/models")["data"][1:]] == ["first"]
    assert server.call("/health")["weight_version"] == "new"


def test_a_trainer_may_save_into_the_folder_that_the_server_started_on(
    hybrid_model, trained, fresh, tmp_path
):
    folder = shutil.copytree(hybrid_model, tmp_path / "model")
    flags = ["--admin-key", "root", "--weight-transfer-config", '{"backend": "gloo"}', "--enable-sleep-mode"]
    with serve(folder, *flags, "--prefill", 0) as server:
        shutil.copytree(trained, folder, dirs_exist_ok=True)
        post(server, "/update_weights_from_disk", model_path=str(folder), weight_version="step 1")
        shutil.copytree(train(trained, tmp_path / "never applied"), folder, dirs_exist_ok=True)
        [worker] = server.status()["workers"]
        psutil.Process(worker["pid"]).kill()
        assert server.tokens(PROMPT) == greedy(fresh)
        assert server.call("/health")["weight_version"] == "step 1"

        post(server, "/sleep?level=2")
        shutil.copytree(hybrid_model, folder, dirs_exist_ok=True)
        post(server, "/wake_up")
        assert server.tokens(PROMPT) == greedy(fresh)
        post(server, "/update_weights_from_disk", model_path=str(folder))
        assert server.tokens(PROMPT) != greedy(fresh)


def test_a_bad_adapter_ends_the_start_with_its_cause(hybrid_model, adapter):
    flags = "--port", 0, "--prefill", 0, "--max-lora-rank", 2
    result = run("serve", hybrid_model, *flags, "--lora-modules", f"wide={adapter}")
    assert result.returncode == 1
    assert "--max-lora-rank" in result.stderr.splitlines()[-1]
    assert "Serving" not in result.stdout


def test_a_batch_names_adapters_and_is_not_resumed_with_others(trained, adapter, fresh, tmp_path):
    line = {"custom_id": "1", "url": "/v1/completions", "body": GREEDY | {"model": "a", "max_tokens": 8}}
    (tmp_path / "in").write_text(json.dumps(line))
    own = shutil.copytree(adapter, tmp_path / "adapter")
    flags = "-i", tmp_path / "in", "-o", tmp_path / "out", "--prefill", 0, "--lora-modules", f"a={own}"
    assert run("run-batch", trained, *flags).returncode == 0
    [choice] = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["token_ids"] == greedy(fresh, lora_request=LoRARequest("a", 1, adapter))
    edit_adapter_config(own, lora_alpha=1)
    assert run("run-batch", trained, *flags).returncode == 1


def test_routes_for_trainers_need_an_admin_key(hybrid_model):
    result = run("serve", hybrid_model, "--port", 0, "--enable-sleep-mode")
    assert result.returncode == 1
    assert "needs --admin-key" in result.stderr


def test_llm_returns_an_aborted_answer_with_its_tokens(fresh):
    def abort(_index, _text):
        fresh.sleep(0)

    params = SamplingParams(n=64, max_tokens=LONG, seed=1, top_k=1, ignore_eos=True, logprobs=0)
    [output] = fresh.generate([PROMPT], params, on_text=abort)
    fresh.wake_up()
    assert output.outputs[-1].finish_reason == "abort"
    assert len(output.logprobs) == len(output.token_ids)
    assert output.token_ids == greedy(fresh, count=len(output.token_ids))


def test_llm_takes_an_adapter_for_each_prompt_and_new_weights_while_asleep(
    fresh, adapter, hybrid_model, trained
):
    request, params = (
        LoRARequest("a", 1, adapter),
        SamplingParams(max_tokens=8, temperature=0, ignore_eos=True),
    )
    base, adapted = greedy(fresh), greedy(fresh, lora_request=request)
    outputs = fresh.generate([PROMPT] * 2, params, lora_request=[None, request], use_tqdm=False)
    assert [output.token_ids for output in outputs] == [base, adapted]
    fresh.sleep(2)
    with pytest.raises(DisaggError, match="wake_up"):
        greedy(fresh)
    assert fresh.update_weights_from_disk(hybrid_model, "other") == fresh.get_weight_version() == "other"
    with pytest.raises(DisaggError, match="must be a string"):
        fresh.update_weight_version(200)
    assert not fresh.wake_up("weights")
    assert fresh.wake_up()
    assert greedy(fresh) != base
    fresh.update_weights_from_disk(trained)
    assert greedy(fresh) == base
    assert fresh.reset_prefix_cache()
    assert fresh.generate([PROMPT], params, use_tqdm=False)[0].cached_tokens == 0
