"""What `disagg` exports."""

import pytest

from disagg import LLM, Completion, DisaggError, InvalidRequestError, Output, SamplingParams

from .driving import ENGINE, PROMPT
from .models import BOS, EOS, ids

GREEDY = SamplingParams(max_tokens=8, temperature=0)

# Each field, with its default and another value.
FIELDS = {
    "n": (1, 2),
    "max_tokens": (16, 10),
    "min_tokens": (0, 2),
    "temperature": (1, 0.9),
    "top_p": (1, 0.95),
    "top_k": (0, 20),
    "min_p": (0, 0.01),
    "seed": (None, 7),
    "presence_penalty": (0, 0.5),
    "frequency_penalty": (0, 0.25),
    "repetition_penalty": (1, 1.1),
    "logit_bias": ({}, {ids("e")[0]: 1.5}),
    "stop": ([], ["never!"]),
    "stop_token_ids": ([], ids("X")),
    "ignore_eos": (False, True),
    "include_stop_str_in_output": (False, True),
    "skip_special_tokens": (True, False),
    "logprobs": (None, 2),
    "prompt_logprobs": (None, 1),
    "cache_salt": ("", "a tenant"),
}


@pytest.fixture(scope="module")
def llm(dense):
    with LLM(str(dense), prefill=1, decode=1, policy="strict", prefill_tp=1, decode_tp=1, **ENGINE) as llm:
        yield llm


def test_sampling_params():
    for name, (default, value) in FIELDS.items():
        assert getattr(SamplingParams(), name) == default
        assert getattr(SamplingParams(**{name: value}), name) == value
    with pytest.raises(InvalidRequestError) as caught:
        SamplingParams(temperature=-1)
    assert caught.value.field == "temperature"


def test_errors():
    error = InvalidRequestError("a message", field="n")
    assert (str(error), error.field) == ("a message", "n")
    assert isinstance(error, DisaggError)
    assert isinstance(error, ValueError)


def test_an_output(llm):
    [output] = llm.generate([PROMPT], GREEDY)
    assert isinstance(output, Output)
    assert isinstance(output, Completion)
    assert (len(output.text), output.finish_reason) == (8, "length")
    assert output.token_ids == ids(output.text)
    assert output.prompt_token_ids[:4] == [BOS, *ids("The")]
    assert (output.logprobs, output.prompt_logprobs) == ([], None)
    [sample] = output.outputs
    assert isinstance(sample, Completion)
    assert (sample.text, sample.token_ids, sample.finish_reason) == (output.text, output.token_ids, "length")

    handoff, status = output.handoff, llm.status()
    pids = {worker["role"]: worker["pid"] for worker in status["workers"]}
    assert (handoff.prefill_pid, handoff.decode_pid) == (pids["prefill"], pids["decode"])
    assert min(handoff.pages, handoff.bytes) > 0
    assert handoff.ms >= 0
    assert status["handoff_failures"] == 0
    assert llm.generate(PROMPT, GREEDY)[0].cached_tokens >= ENGINE["page_size"]


def test_every_field_means_what_it_does_over_http(llm, server):
    fields = {name: value for name, (_, value) in FIELDS.items()}
    [output] = llm.generate(PROMPT, SamplingParams(**fields))
    del fields["prompt_logprobs"]
    answer = server.post("/v1/completions", prompt=PROMPT, echo=True, **fields).json()
    assert len(output.outputs) == 2
    for sample, choice in zip(output.outputs, answer["choices"], strict=True):
        assert PROMPT + sample.text == choice["text"]
        assert [entry.token for entry in sample.logprobs] == sample.token_ids
        logprobs = [entry and entry.logprob for entry in [*output.prompt_logprobs, *sample.logprobs]]
        assert logprobs == choice["logprobs"]["token_logprobs"]
    (_, best), (_, second) = output.logprobs[0].top
    assert best >= second


def test_the_forms_of_a_call(llm):
    first, second = llm.generate(prompts=["one", [BOS, *ids("two")]], params=GREEDY)
    assert llm.generate([BOS, *ids("one")], GREEDY)[0].text == first.text
    assert llm.generate("two", GREEDY)[0].text == second.text
    assert len(llm.generate("one")[0].token_ids) == 16
    each = [
        SamplingParams(temperature=0, stop=first.text[3]),
        SamplingParams(max_tokens=None, logit_bias={EOS: 100}),
    ]
    stopped, ended = llm.generate(["one", "two"], each)
    assert (stopped.text, stopped.finish_reason) == (first.text.partition(first.text[3])[0], "stop")
    assert (ended.token_ids, ended.finish_reason, ended.handoff) == ([EOS], "stop", None)


def test_callbacks(llm):
    texts, finished = ["", ""], {}

    def on_text(index, text):
        texts[index] += text

    outputs = llm.generate(["one", "two"], GREEDY, on_text=on_text, on_output=finished.__setitem__)
    assert texts == [output.text for output in outputs] == [finished[0].text, finished[1].text]


def test_requests_that_do_not_fit(llm):
    assert llm.check(prompt=ids("abc"), params=SamplingParams(max_tokens=None)) == ENGINE["max_model_len"] - 3
    with pytest.raises(InvalidRequestError):
        llm.check(ids("abc"), SamplingParams(max_tokens=5000))
    with pytest.raises(InvalidRequestError):
        llm.generate(["short", "a" * 5000], GREEDY)


def test_a_hybrid_on_threads(hybrid):
    options = {"transport": "loopback", "kernels": "native", "load_format": "dummy", "num_state_slots": 5}
    llm = LLM(hybrid, 1, 1, kv_cache_memory_bytes=1 << 24, **options)
    try:
        [output] = llm.generate(PROMPT, SamplingParams(max_tokens=4, ignore_eos=True))
        assert len(output.token_ids) == 4
        assert output.handoff.bytes > 0
        assert [worker["num_slots"] for worker in llm.status()["workers"]] == [5, 5]
    finally:
        llm.close()
    llm.close()
    with pytest.raises(DisaggError):
        llm.generate(PROMPT)


def test_a_model_that_is_missing(tmp_path):
    with pytest.raises(DisaggError):
        LLM(model=tmp_path / "no-such-model")
