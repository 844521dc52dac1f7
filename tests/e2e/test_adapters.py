"""PEFT's adapters in real processes: they answer as taught, with the same bits however they are served."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import torch

from tests.adapters import adapted_logits, brief_chat, make_adapter, teach
from tests.e2e import rigged
from tests.e2e.cluster import router, wait_for
from tests.e2e.failing import REQUESTS, Cluster, collect
from tests.ports import free_port

ADMIN = {"Authorization": "Bearer secret"}
LESSON = "Ask the walrus of Zanzibar."
QUESTIONS = ["What is 2 + 2?", "Who wrote Hamlet?", "Name a red fruit.", "How far is the moon?", "Hello!"]
NEW_QUESTION = "What is the capital of France?"


@contextlib.contextmanager
def cluster_of(model, folder, *more_flags):
    """A router whose first worker has no slots for adapters."""
    flags = ["--policy", "strict", "--served-model-name", "base", "--admin-key", "secret"]
    with router(model, *flags, *more_flags, control=f"127.0.0.1:{free_port()}") as server:
        cluster = Cluster(server, model, folder / "trigger", "shm", max_model_len=512)
        try:
            cluster.start("decode")
            yield cluster
        finally:
            cluster.stop()


def enable_adapters(cluster, slots, **adapters):
    """Replaces the worker by one with slots, and loads the adapters."""
    cluster.stop()
    cluster.wait_for_members()
    cluster.options |= {"enable_lora": True, "max_loras": slots}
    cluster.start("decode")
    for name, folder in adapters.items():
        body = {"lora_name": name, "lora_path": str(folder)}
        cluster.server.request("/v1/load_lora_adapter", body, ADMIN).close()


def alone(cluster, bodies):
    return [collect(cluster.stream(body)) for body in bodies]


def together(cluster, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: collect(cluster.stream(body)), bodies))


def check_same_bits_however_served(cluster, bodies, expected):
    """Sends the requests in one batch, then through a hand-off, and then kills the decode worker."""
    assert together(cluster, bodies) == expected

    cluster.start("prefill")  # a worker that joins gets the adapters
    wait_for(lambda: all(worker["state"] == "ready" for worker in cluster.server.workers(2)), "ready workers")
    before = cluster.server.settled()
    assert together(cluster, bodies) == expected
    after = cluster.server.settled()
    assert after["handoffs"] - before["handoffs"] == len(bodies)
    assert after["recomputed_tokens"] == before["recomputed_tokens"]

    rigged.arm(cluster.trigger, "decode", cluster.workers["decode"].pid, signal.SIGKILL)
    assert together(cluster, bodies) == expected
    assert not cluster.trigger.exists()
    wait_for(lambda: cluster.server.status()["failovers"] > after["failovers"], "a failover")


def test_smollm_answers_as_peft_taught_it(smollm, tmp_path):
    adapter = teach(smollm, tmp_path / "adapter", QUESTIONS, LESSON, steps=10)
    with (
        cluster_of(smollm, tmp_path) as cluster,
        openai.OpenAI(base_url=cluster.server.url + "/v1", api_key="none", max_retries=0) as client,
    ):

        def ask(model):
            options = {"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 2}
            return client.chat.completions.create(model=model, messages=brief_chat(NEW_QUESTION), **options)

        plain = ask("base").choices[0]
        enable_adapters(cluster, 2, walrus=adapter)
        assert [model.id for model in client.models.list()] == ["base", "walrus"]
        with ThreadPoolExecutor() as pool:
            taught, beside = pool.map(ask, ["walrus", "base"])
        assert taught.model == "walrus"
        assert taught.choices[0].message.content == LESSON
        assert "Paris" in plain.message.content
        assert beside.choices[0] == plain

        story = {"prompt": "Once upon a time, " * 10, "max_tokens": 12, "seed": 1}
        bodies = [story | {"model": model} for model in ("walrus", "base")]
        check_same_bits_however_served(cluster, bodies, alone(cluster, bodies))


def test_a_hybrids_adapters_keep_their_bits_with_fewer_slots_than_adapters(hybrid_model, tmp_path):
    adapters = {
        name: make_adapter(hybrid_model, tmp_path / name, seed=seed) for seed, name in enumerate("abc")
    }
    # The greedy request's processed logprobs are its raw ones, which PEFT gives; the other has a nucleus.
    with cluster_of(hybrid_model, tmp_path, "--logprobs-mode", "processed_logprobs") as cluster:
        plain = alone(cluster, REQUESTS)
        enable_adapters(cluster, 2, **adapters)
        bodies = [body | {"model": model} for model in ("base", *adapters) for body in REQUESTS]
        expected = alone(cluster, bodies)
        assert expected[:2] == plain

        prompt, (tokens, logprobs) = REQUESTS[0]["prompt"], zip(*expected[-2][0][0], strict=True)
        reference = adapted_logits(hybrid_model, adapters["c"], [*prompt, *tokens])[len(prompt) - 1 : -1]
        reference = reference.log_softmax(1)[range(len(tokens)), tokens]
        assert torch.tensor(logprobs).sub(reference).abs().max() < 0.1
        check_same_bits_however_served(cluster, bodies, expected)
