"""The routes, their fields and their errors."""

import pytest
from openai import DefaultHttpxClient, OpenAI
from prometheus_client.parser import text_string_to_metric_families

from .driving import API_KEY, ENGINE, PROMPT, Server, wait_until
from .models import BOS, EOS, ids

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Why"}]
RENDERED = "<|im_start|>user\nWhy<|im_end|>\n<|im_start|>assistant\n"
X = ids("X")[0]

COUNTERS = [
    *("prompt_tokens", "cached_tokens", "generated_tokens", "recomputed_tokens", "handoffs"),
    *("handoff_failures", "bytes_transferred", "failovers", "migrations", "preemptions"),
]
WORKER_GAUGES = ["running", "waiting", "pages_in_use", "num_pages", "slots_in_use", "num_slots", "leases"]


@pytest.fixture(params=[COMPLETIONS, CHAT])
def ask(request, server):
    """The first choice of either route, with its text under `text`."""
    prompt = {"prompt": "Why"} if request.param == COMPLETIONS else {"messages": MESSAGES}

    def ask(**fields):
        body = prompt | {"max_tokens": 12, "temperature": 0, "return_token_ids": True} | fields
        choice = server.post(request.param, **body).json()["choices"][0]
        return choice if "prompt" in prompt else choice | {"text": choice["message"]["content"]}

    return ask


def chat_prompt(server, messages=MESSAGES, **fields):
    """The text that the model is given for a chat."""
    answer = server.post(CHAT, messages=messages, max_tokens=1, return_token_ids=True, **fields).json()
    return server.post("/detokenize", tokens=answer["prompt_token_ids"]).json()["prompt"]


def test_the_openai_client(server):
    direct = DefaultHttpxClient(trust_env=False)
    with OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, http_client=direct) as client:
        model = client.models.list().data[0].id
        assert client.models.retrieve(model).id == model == "tiny"
        request = {"model": model, "max_tokens": 8, "temperature": 0}
        whole = client.chat.completions.create(messages=MESSAGES, **request).choices[0].message
        chunks = list(client.chat.completions.create(messages=MESSAGES, stream=True, **request))
    assert whole.role == chunks[0].choices[0].delta.role == "assistant"
    assert len(whole.content) == 8
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.content
    assert server.complete(RENDERED, max_tokens=8, add_special_tokens=False)["text"] == whole.content


def test_models(server):
    listed = server.get("/v1/models").json()
    assert listed["object"] == "list"
    for card in (*listed["data"], server.get("/v1/models/tiny").json()):
        wanted = {"id": "tiny", "object": "model", "owned_by": "disagg", "max_model_len": 4096}
        assert card.items() >= wanted.items()
        assert card["created"] > 0


@pytest.mark.parametrize(
    ("path", "fields", "kind", "prompt_tokens"),
    [
        (COMPLETIONS, {"prompt": "Why"}, "text_completion", 4),
        (CHAT, {"messages": MESSAGES, "max_tokens": 16}, "chat.completion", 22),
    ],
)
def test_a_response(server, path, fields, kind, prompt_tokens):
    response = server.request("POST", path, fields | {"model": "tiny"}, {"X-Request-Id": "my-request"})
    answer = response.json()
    assert "my-request" in answer["id"]
    assert response.headers["X-Request-Id"] == answer["id"]
    assert (answer["object"], answer["model"]) == (kind, "tiny")
    assert answer["created"] > 0
    [choice] = answer["choices"]
    wanted = {"index": 0, "finish_reason": "length", "stop_reason": None, "logprobs": None}
    assert choice.items() >= wanted.items()
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 16, "total_tokens": prompt_tokens + 16}
    assert answer["usage"].items() >= usage.items()


def test_the_forms_of_a_prompt(server):
    tokens = [[BOS, *ids(word)] for word in ("one", "two")]
    alone = [server.complete(word) for word in ("one", "two")]
    assert [choice["prompt_token_ids"] for choice in alone] == tokens
    assert server.complete(tokens[0])["text"] == alone[0]["text"]
    assert server.complete("one", add_special_tokens=False)["prompt_token_ids"] == ids("one")
    for prompts in (["one", "two"], tokens):
        choices = server.post(COMPLETIONS, prompt=prompts, n=2, temperature=0).json()["choices"]
        texts = {choice["index"]: choice["text"] for choice in choices}
        assert texts == {index: alone[index // 2]["text"] for index in range(4)}


def test_sampling(ask):
    greedy = ask()
    assert ids(greedy["text"]) == greedy["token_ids"]
    assert len(greedy["text"]) == 12
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}):
        assert ask(temperature=1, **narrow)["text"] == greedy["text"]
    seeded = ask(temperature=1, seed=1)["text"]
    assert ask(temperature=None, seed=1, top_k=0, top_p=None, stop=None)["text"] == seeded
    assert ask(temperature=1, seed=1, top_k=-1, n=3)["text"] == seeded
    assert ask(temperature=1, seed=2)["text"] != seeded
    assert ask(logit_bias={X: 100})["text"] == "X" * 12


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties(ask, penalty):
    assert ask(max_tokens=40, **{penalty: 2})["text"] != ask(max_tokens=40)["text"]


def test_stop_strings(ask):
    text = ask()["text"]
    stop = text[5:7]
    for given in (stop, ["never!", stop]):
        choice = ask(stop=given)
        assert choice["text"] == text[: text.index(stop)]
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert ask(stop=stop, include_stop_str_in_output=True)["text"] == text[: text.index(stop) + 2]


def test_stop_tokens(ask):
    stopped = ask(logit_bias={X: 100}, stop_token_ids=[X])
    assert (stopped["token_ids"], stopped["finish_reason"], stopped["stop_reason"]) == ([X], "stop", X)
    ending = {"logit_bias": {EOS: 100}, "max_tokens": 5}
    ended = ask(**ending)
    assert (ended["token_ids"], ended["finish_reason"]) == ([EOS], "stop")
    assert ask(**ending, min_tokens=3)["token_ids"].index(EOS) == 3
    ignored = ask(**ending, ignore_eos=True)
    assert (ignored["token_ids"], ignored["finish_reason"]) == ([EOS] * 5, "length")
    assert not ignored["text"]
    assert ask(**ending, ignore_eos=True, skip_special_tokens=False)["text"] == "<|im_end|>" * 5


def test_fields_that_ask_for_nothing(ask):
    harmless = {"user": "me", "metadata": {"a": "b"}, "store": False, "best_of": 1, "tools": []}
    assert ask(**harmless, response_format={"type": "text"})["text"] == ask()["text"]


def test_requests_at_the_limits(server, ask):
    stops = ["!" * 1024, *(f"never {number}" for number in range(63))]
    assert ask(stop=stops, stop_token_ids=[X] * 1024, cache_salt="s" * 1024)["text"] == ask()["text"]
    assert len(server.post(COMPLETIONS, prompt=["a"] * 256, max_tokens=1).json()["choices"]) == 256
    assert len(server.complete(logprobs=20)["logprobs"]["top_logprobs"][0]) == 20


def test_cache_salt(server):
    def cached(salt):
        usage = server.post(COMPLETIONS, prompt=PROMPT, cache_salt=salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached("one tenant") == 0
    assert cached("one tenant") >= ENGINE["page_size"]
    assert cached("another") == 0


def test_logprobs_of_a_completion(server):
    choice = server.complete(max_tokens=4, logprobs=2)
    scores = choice["logprobs"]
    assert scores["tokens"] == list(choice["text"])
    assert [offset - scores["text_offset"][0] for offset in scores["text_offset"]] == [0, 1, 2, 3]
    assert [len(top) for top in scores["top_logprobs"]] == [2] * 4
    assert scores["token_logprobs"] == [max(top.values()) for top in scores["top_logprobs"]]
    named = server.complete(max_tokens=4, logprobs=0, return_tokens_as_token_ids=True)["logprobs"]
    assert named["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_echo(server):
    assert server.complete(echo=True)["text"] == PROMPT + server.complete()["text"]
    scored = server.complete("abc", echo=True, max_tokens=0, logprobs=1, add_special_tokens=False)
    assert (scored["text"], scored["logprobs"]["tokens"]) == ("abc", ["a", "b", "c"])
    first, *others = scored["logprobs"]["token_logprobs"]
    assert first is None
    assert [logprob < 0 for logprob in others] == [True, True]


def test_logprobs_of_a_chat(server):
    fields = {"max_tokens": 9, "max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    [choice] = server.post(CHAT, messages=MESSAGES, temperature=0, **fields).json()["choices"]
    entries = choice["logprobs"]["content"]
    assert len(entries) == 3
    assert [entry["token"] for entry in entries] == list(choice["message"]["content"])
    for entry in entries:
        best, second = entry["top_logprobs"]
        assert best["bytes"] == entry["bytes"] == list(best["token"].encode())
        assert 0 >= entry["logprob"] == best["logprob"] >= second["logprob"]


def test_the_prompt_of_a_chat(server):
    assert chat_prompt(server) == RENDERED
    assert chat_prompt(server, add_special_tokens=True) == "<s>" + RENDERED
    assert chat_prompt(server, chat_template_kwargs={"greeting": "Hello"}) == "Hello" + RENDERED
    assert chat_prompt(server, add_generation_prompt=False) == "<|im_start|>user\nWhy<|im_end|>\n"
    begun = [*MESSAGES, {"role": "assistant", "content": "Because"}]
    continued = chat_prompt(server, begun, add_generation_prompt=False, continue_final_message=True)
    assert continued == RENDERED + "Because"
    parts = [{"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]}]
    assert chat_prompt(server, parts + MESSAGES) == "<|im_start|>system\na\nb<|im_end|>\n" + RENDERED


def test_streams(server):
    whole = server.complete(max_tokens=6)
    body = {"temperature": 0, "max_tokens": 6, "return_token_ids": True}
    choices = [event["choices"][0] for event in server.events(COMPLETIONS, prompt=PROMPT, **body)]
    assert "".join(choice["text"] for choice in choices) == whole["text"]
    assert [token for choice in choices for token in choice["token_ids"]] == whole["token_ids"]
    assert choices[0]["prompt_token_ids"] == whole["prompt_token_ids"]
    assert [choice["finish_reason"] for choice in choices[-2:]] == [None, "length"]

    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last = server.events(CHAT, messages=MESSAGES, stream_options=options, **body)
    assert {event["object"] for event in events} == {"chat.completion.chunk"}
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts)
    assert counts[-1] == last["usage"]["completion_tokens"] == 6
    assert last["choices"] == []


def test_tokenize_and_detokenize(server):
    answer = server.post("/tokenize", model="tiny", prompt="ab", return_token_strs=True).json()
    wanted = {"tokens": [BOS, *ids("ab")], "count": 3, "token_strs": ["<s>", "a", "b"], "max_model_len": 4096}
    assert answer.items() >= wanted.items()
    assert server.post("/tokenize", prompt="ab", add_special_tokens=False).json()["tokens"] == ids("ab")
    tokens = server.post("/tokenize", messages=MESSAGES).json()["tokens"]
    assert server.post("/detokenize", tokens=tokens).json()["prompt"] == RENDERED


@pytest.mark.parametrize(("field", "value"), [("temperature", -1), ("guided_json", {}), ("n", 9)])
def test_a_wrong_field(server, field, value):
    error = server.post(COMPLETIONS, prompt="a", **{field: value}).json(400)["error"]
    assert error.items() >= {"type": "invalid_request_error", "param": field, "code": "400"}.items()
    assert error["message"]


@pytest.mark.parametrize(
    ("status", "method", "path", "body"),
    [
        (400, "POST", COMPLETIONS, {"prompt": "a" * 5000}),
        (400, "POST", COMPLETIONS, {"prompt": "a", "max_tokens": 5000, "stream": True}),
        (404, "POST", COMPLETIONS, {"prompt": "a", "model": "another"}),
        (404, "GET", "/v1/models/another", None),
        (404, "GET", "/no-such-route", None),
        (405, "GET", COMPLETIONS, None),
        (413, "POST", COMPLETIONS, {"prompt": "a" * 100_000}),
    ],
)
def test_other_errors(server, status, method, path, body):
    error = server.request(method, path, body).json(status)["error"]
    assert error.keys() >= {"message", "type", "param", "code"}


@pytest.mark.parametrize("key", [None, "a-wrong-key"])
def test_the_api_key(server, key):
    stranger = Server(server.port, key)
    assert stranger.get("/health").status == stranger.get("/metrics").status == 200
    assert stranger.get("/status").status == stranger.get("/v1/models").status == 401
    assert stranger.post(COMPLETIONS, prompt="a").json(401)["error"]["type"] == "authentication_error"


def test_status(server):
    server.complete()
    wait_until(lambda: server.status()["handoffs"])
    status = server.status()
    assert all(status[name] >= 0 for name in [*COUNTERS, "requests", "waiting"])
    assert (status["policy"], status["handoff_failures"]) == ("strict", 0)
    assert sorted(worker["role"] for worker in status["workers"]) == ["decode", "prefill"]
    for worker in status["workers"]:
        assert worker.keys() >= {"id", "pid", "host", "preemptions", *WORKER_GAUGES}
        wanted = {"transport": "tcp", "kernels": "native", "tp": 1, "num_pages": 1000, "draining": False}
        assert worker.items() >= wanted.items()


def test_metrics(server):
    server.complete()
    families = list(text_string_to_metric_families(server.get("/metrics").text))
    kinds = {sample.name: family.type for family in families for sample in family.samples}
    for name in ("first_token", "token_gap", "queue", "transfer"):
        for part in ("bucket", "count", "sum"):
            assert kinds[f"disagg_{name}_seconds_{part}"] == "histogram"
    for name in COUNTERS:
        assert kinds[f"disagg_{name}_total"] == "counter"
    assert kinds["disagg_requests"] == kinds["disagg_waiting"] == "gauge"
    workers = {(name, worker["role"]) for name, worker in server.workers().items()}
    for name in WORKER_GAUGES:
        [family] = [family for family in families if family.name == f"disagg_worker_{name}"]
        assert family.type == "gauge"
        assert {(sample.labels["worker"], sample.labels["role"]) for sample in family.samples} == workers
