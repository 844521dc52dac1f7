"""Whole servers on the Triton kernels: tokens and logprobs are the same bits however a request is served."""

import contextlib
import functools
import random
import signal
from types import SimpleNamespace

import psutil
import pytest

from tests.e2e import rigged
from tests.e2e.cluster import gone, router
from tests.gpu.comparing import MARKS
from tests.gpu.serving import Rig, depend_on_the_batch, draft_at_once
from tests.gpu.streaming import CHANNEL_DECAYS, SMALL
from tests.narrow import DIGITS, make_narrow
from tests.ports import free_port

pytestmark = MARKS

MODELS = {
    "dense": ("llama", {}),
    "deltanet-experts": (
        "qwen3_next",
        {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 1,
            "num_experts": 3,
        },
    ),
    "mamba2": ("nemotron_h", {"hybrid_override_pattern": "M*", "mamba_num_heads": 2, "n_groups": 1}),
}
# These differ from "dense" only in what they cache, so they take only the tests that move or rewrite pages.
OTHER_CACHES = {
    "windows": ("gemma3", {"num_hidden_layers": 2, "sliding_window_pattern": 2}),
    "latents": ("deepseek_v3", {"num_hidden_layers": 1, "num_key_value_heads": 2, "q_lora_rank": None}),
    "chosen-latents": (  # the second layer reuses the first one's choice
        "glm_moe_dsa",
        {"num_hidden_layers": 2, "num_key_value_heads": 2, "index_n_heads": 8, "index_topk": 12},
    ),
    "channel-decays": CHANNEL_DECAYS,
}


def prompt(length):
    return random.Random(length).choices(DIGITS, k=length)


# The seed alone chooses among the digits, so on any device some drafts are right and some are wrong.
ANY_DIGIT = {"temperature": 1e4, "top_k": 3, "logit_bias": dict.fromkeys(DIGITS, 100)}
# Two prompts cross 64, one of them by a single token. The first and the last outgrow their pages.
REQUESTS = [
    {"prompt": prompt(76), "max_tokens": 7, "temperature": 0},
    {"prompt": prompt(65), "max_tokens": 4, "temperature": 3, "seed": 1, "repetition_penalty": 2},
    {"prompt": prompt(13), "max_tokens": 12, "seed": 4} | ANY_DIGIT,
]


# The interpreter is slow for each row beyond an indexer's budget, so these prompts are short. Every answer
# lies beyond it, and so does the end of the prefix that the second prompt hits.
OWN_REQUESTS = {
    "chosen-latents": [
        body | {"prompt": prompt(length), "max_tokens": count}
        for body, length, count in zip(REQUESTS, (24, 17, 13), (3, 2, 12), strict=True)
    ]
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """cases(name, device, dtype) is a router for that model, with the reference answers, made once."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def make(name, device, dtype):
            (family, options), folder = (MODELS | OTHER_CACHES)[name], tmp_path_factory.mktemp(name)
            model = make_narrow(family, folder / "model", **SMALL | options)
            flags = "--policy", "strict", "--worker-timeout", 60
            server = stack.enter_context(router(model, *flags, control=f"127.0.0.1:{free_port()}"))
            rig = Rig(server, model, folder, device, dtype)
            case = SimpleNamespace(rig=rig, requests=OWN_REQUESTS.get(name, REQUESTS))
            # One request at a time, on one worker, in one chunk, with no reuse and no padding.
            with rig.running("decode", enable_prefix_caching=False, enforce_eager=True):
                case.alone = [rig.ask([body]).answers[0] for body in case.requests]
                if name in MODELS:
                    history = REQUESTS[0]["prompt"] + case.alone[0][0]
                    case.next_turn = {"prompt": [*history, 30], "max_tokens": 2, "temperature": 0}
                    case.cold = rig.ask([case.next_turn]).answers
            return case

        yield make


@pytest.fixture(params=MODELS)
def case(request, cases, device, dtype):
    return cases(request.param, device, dtype)


def computed_an_answer_again(served):
    return any(item.start >= item.num_prompt and item.end - item.start > 1 for item in served.inputs)


def test_batched_and_then_a_next_turn_from_the_prefix_cache(case):
    """The first answer fills the page of tokens 64 to 80, which the next turn must compute as a prompt."""
    with case.rig.running("decode"):
        batched = case.rig.ask(REQUESTS, salt="chat")
        continued = case.rig.ask([case.next_turn], salt="chat")
    assert batched.answers == case.alone
    assert max(batched.sizes) == len(REQUESTS)
    assert continued.answers == case.cold
    assert continued.counted["cached_tokens"] == 64


@pytest.mark.parametrize("case", MODELS | OTHER_CACHES, indirect=True)
def test_chunked_and_handed_off_and_then_hit_in_the_prefix_cache(case):
    with case.rig.running("decode", "prefill", max_num_batched_tokens=23):
        cold = case.rig.ask(case.requests, salt="twice")
        warm = case.rig.ask(case.requests[1:2], salt="twice")
    assert cold.answers == case.alone
    assert any(0 < item.start < item.num_prompt for item in cold.inputs)
    assert cold.counted["handoffs"] == len(REQUESTS)
    assert cold.counted["recomputed_tokens"] == 0
    assert warm.answers == case.alone[1:2]
    assert warm.counted["cached_tokens"] == len(case.requests[1]["prompt"]) - 1
    assert warm.counted["handoffs"] == 1
    assert warm.counted["recomputed_tokens"] == 0


def test_preempted(case):
    """The prompts fill the pool, so the elder must take the other's page when it reaches 80 tokens."""
    with case.rig.running("decode", num_pages=6):
        served = case.rig.ask(REQUESTS[::2])
    assert served.answers == case.alone[::2]
    assert served.counted["preemptions"]
    assert computed_an_answer_again(served)


@pytest.mark.parametrize(
    ("case", "method"),
    [
        *((name, method) for name in MODELS for method in ("ngram", "draft_model")),
        *((name, "ngram") for name in OTHER_CACHES),
        ("deltanet-experts", "mtp"),
    ],
    indirect=["case"],
)
def test_with_drafts(case, method):
    config = {"method": method, "num_speculative_tokens": 2, "tune": False}
    if method == "draft_model":  # the model itself is right about greedy tokens, and often wrong about others
        config["model"] = str(case.rig.model)
    with case.rig.running("decode", plant=[draft_at_once], speculative_config=config):
        served = case.rig.ask(case.requests[::2])
    assert served.answers == case.alone[::2]
    assert served.counted["accepted_tokens"] > 0
    assert served.counted["accepted_tokens"] < served.counted["drafted_tokens"]


def test_after_a_workers_death(case):
    with case.rig.running("decode", "prefill"):
        rigged.arm(case.rig.trigger, "decode", case.rig.workers["decode"].pid, signal.SIGKILL)
        served = case.rig.ask(REQUESTS[:1])
    assert served.answers == case.alone[:1]
    assert served.counted["failovers"]
    assert computed_an_answer_again(served)


@pytest.mark.parametrize("case", ["dense", "deltanet-experts"], indirect=True)
def test_after_a_workers_death_with_the_default_drafts(case):
    """The worker dies in the answer's fifth step. Right drafts could end a greedy answer before that."""
    with case.rig.running("decode", "prefill", speculative_config=None):
        rigged.arm(case.rig.trigger, "decode", case.rig.workers["decode"].pid, signal.SIGKILL)
        served = case.rig.ask(REQUESTS[2:])
    assert served.answers == case.alone[2:]
    assert served.counted["failovers"]
    assert served.counted["drafted_tokens"]
    assert computed_an_answer_again(served)


def test_after_the_routers_death(case):
    victim = psutil.Process(case.rig.server.status()["router"]["pid"])
    with case.rig.running("decode"):
        rigged.arm(case.rig.trigger, "decode", victim.pid, signal.SIGKILL)
        served = case.rig.ask(REQUESTS[:1])
    assert served.answers == case.alone[:1]
    assert gone(victim)
    assert computed_an_answer_again(served)


@pytest.mark.parametrize("case", ["dense"], indirect=True)
def test_a_planted_dependence_on_the_batch_is_caught(case):
    with case.rig.running("decode", plant=[depend_on_the_batch]):
        assert case.rig.ask(REQUESTS[1:2]).answers == case.alone[1:2]
        assert case.rig.ask(REQUESTS[1:]).answers != case.alone[1:]
