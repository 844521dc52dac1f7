"""Each proposer on real workers, against the same requests without drafts."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from disagg import LLM, DisaggError, SamplingParams
from tests.checkpoints import make_checkpoint
from tests.e2e import rigged
from tests.e2e.cluster import router
from tests.e2e.failing import SALTS, Cluster, collect
from tests.narrow import DIGITS, make_narrow
from tests.ports import free_port

PROMPT = random.Random(0).choices(DIGITS, k=45)
REQUESTS = [
    {"prompt": PROMPT, "max_tokens": 60} | each
    for each in (
        {"temperature": 0},
        {"seed": 1, "top_p": 0.9, "n": 3},
        {"seed": 2, "repetition_penalty": 1.1, "frequency_penalty": 0.05, "presence_penalty": 0.3},
        {"seed": 3, "min_tokens": 17, "stop_token_ids": [DIGITS[1]]},
        {"seed": 4, "structured_outputs": {"regex": "([012]{3}[01]-)+"}},
        {"seed": 5, "max_tokens": 7},
    )
]


@pytest.mark.parametrize(
    ("family", "drafter"), [("llama", "qwen3_5"), ("qwen3_5", "llama"), ("nemotron_h", "llama")]
)
def test_no_proposer_changes_a_token_or_a_logprob(tmp_path, family, drafter):
    """Handed off, short of pages, drained and killed. A second turn reuses the pages that drafts wrote."""
    model, draft = make_narrow(family, tmp_path / "model"), make_narrow(drafter, tmp_path / "draft", 1)
    proposers = [{"method": "ngram"}, {"model": str(draft)}, {"method": "mtp"}][: 2 + (family == "qwen3_5")]

    def converse(body):
        salt, fixed = (
            next(SALTS),
            {"logprobs": 1, "return_token_ids": True, "stream_options": {"include_usage": True}},
        )
        first = collect(server.stream(**body | fixed, cache_salt=salt))
        body = body | {
            "prompt": [*PROMPT, *(token for token, _ in first[0][0]), 30],
            "max_tokens": 9,
            "min_tokens": 0,
        }
        return first, collect(server.stream(**body | fixed, cache_salt=salt))

    def ask():
        with ThreadPoolExecutor(len(REQUESTS)) as pool:
            return list(pool.map(converse, REQUESTS))

    with router(model, "--policy", "strict", control=f"127.0.0.1:{free_port()}") as server:
        cluster = Cluster(server, model, tmp_path / "trigger", "shm", speculative_config="off")
        try:
            cluster.start("decode")
            expected = ask()
            assert server.settled()["drafted_tokens"] == 0
            for proposer in proposers:
                cluster.stop()
                cluster.wait_for_members()
                cluster.options |= {"speculative_config": proposer | {"tune": False}, "num_pages": 256}
                cluster.start("prefill")
                cluster.start("decode")
                before = server.settled()
                assert ask() == expected
                after = server.settled()
                grew = {name: after[name] - before[name] for name in after if type(after[name]) is int}
                assert (grew["handoffs"] >= 10, grew["handoff_failures"], grew["cached_tokens"] > 0) == (
                    True,
                    0,
                    True,
                )
                assert 10 < grew["accepted_tokens"] < grew["drafted_tokens"] - 10, proposer

                rigged.arm(cluster.trigger, "decode", cluster.workers["decode"].pid, signal.SIGKILL)
                assert ask() == expected
                cluster.workers["decode"].join()
                cluster.options["num_pages"] = 14
                cluster.start("decode")
                assert ask() == expected
                rigged.arm(cluster.trigger, "decode", cluster.workers["decode"].pid, signal.SIGTERM)
                assert ask() == expected
                assert all(
                    server.settled()[name] > after[name]
                    for name in ("failovers", "preemptions", "migrations")
                )
        finally:
            cluster.stop()


def test_ngram_is_the_default_and_ranks_follow_it(tmp_path):
    model, params = make_narrow("qwen3_5", tmp_path), SamplingParams(temperature=0, max_tokens=80, logprobs=0)
    found = {}
    for config in ("off", None, {"method": "mtp", "tune": False}):
        with LLM(
            model, prefill=0, decode_tp=2, speculative_config=config, num_pages=32, num_state_slots=4
        ) as llm:
            found[str(config)] = llm.generate([PROMPT], params)[0].logprobs
            assert (llm.status()["accepted_tokens"] > 0) == (config != "off")
    assert all(each == found["off"] for each in found.values())


def test_a_proposer_that_cannot_work_is_refused_at_the_start(dense_model, tmp_path):
    with pytest.raises(
        DisaggError, match=r"mtp is implemented for nemotron_h, qwen3_next, .*, not for llama"
    ):
        LLM(dense_model, speculative_config={"method": "mtp"})
    other = make_checkpoint("qwen3_next", tmp_path)
    tensors = load_file(other / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if "mtp" not in name}, other / "model.safetensors")
    with pytest.raises(DisaggError, match="needs a prediction layer"):
        LLM(other, speculative_config={"method": "mtp"})
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("im_start", "begin"))
    with pytest.raises(DisaggError, match="has another tokenizer"):
        LLM(dense_model, speculative_config={"model": str(other)})
