"""The official client against real processes, each answer compared with an unsplit server's."""

import contextlib
import http.client
import itertools
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from disagg.kernels.native import instruction_sets
from tests.checkpoints import EOS
from tests.disagg.models.driving import random_tokens
from tests.e2e import cluster

pytestmark = [
    pytest.mark.skipif(not instruction_sets(), reason="only the native kernels are bit-identical"),
    pytest.mark.filterwarnings("ignore:^deprecated$"),  # what the client says of /v1/completions
]

NAME = ("--served-model-name", "tiny")
POOL = ("--num-pages", 1024, "--num-state-slots", 96)
TEXT = "The capital of France is Paris, and the capital of Spain is"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture(scope="module")
def servers(dense_model, hybrid_model):
    """By kind of model: one that hands off every request, and one that is not split."""
    kinds = {"dense": dense_model, "hybrid": hybrid_model}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:

        def start(folder, *flags):
            return stack.enter_context(cluster.serve(folder, *NAME, *POOL, *flags))

        splits = ("--policy", "strict"), ("--prefill", 0)
        started = {kind: [pool.submit(start, kinds[kind], *flags) for flags in splits] for kind in kinds}
        yield {kind: [server.result() for server in pair] for kind, pair in started.items()}


@pytest.fixture
def server(servers):
    servers["hybrid"][0].settled()
    return servers["hybrid"][0]


def connect(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=transport)


@contextlib.contextmanager
def handing_off(server, count):
    before = server.settled()["handoffs"]
    yield
    status = server.settled()
    assert (status["handoffs"] - before, status["handoff_failures"]) == (count, 0)


def test_the_client_completes_streamed_and_not(server):
    fields = {"model": "tiny", "prompt": TEXT, "max_tokens": 20, "seed": 1, "logprobs": 2}
    with connect(server) as client, handing_off(server, 2):
        assert [model.id for model in client.models.list()] == ["tiny"]
        whole = client.completions.create(**fields)
        *chunks, last = client.completions.create(
            **fields, stream=True, stream_options={"include_usage": True}
        )
    (choice,), parts = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert "".join(part.text for part in parts) == choice.text != ""
    assert [part.logprobs.token_logprobs[0] for part in parts] == choice.logprobs.token_logprobs
    assert [part.finish_reason for part in parts] == [None] * 19 + [choice.finish_reason]
    count = server.call("/tokenize", {"prompt": TEXT})["count"]
    assert whole.usage.total_tokens == last.usage.total_tokens == count + 20
    assert last.usage.prompt_tokens_details.cached_tokens == (count - 1) // 16 * 16 > 0


def test_the_client_chats_streamed_and_not(server):
    fields = {"model": "tiny", "messages": MESSAGES, "max_completion_tokens": 20, "seed": 1}
    fields |= {"logprobs": True, "top_logprobs": 2}
    with connect(server) as client, handing_off(server, 2):
        whole = client.chat.completions.create(**fields)
        with client.chat.completions.stream(**fields) as stream:
            streamed = stream.until_done().current_completion_snapshot
    (choice,), (joined,) = whole.choices, streamed.choices
    assert choice.message.role == joined.message.role == "assistant"
    assert choice.message.content == joined.message.content != ""
    assert choice.finish_reason == joined.finish_reason == "length"
    assert choice.logprobs.content == joined.logprobs.content
    assert whole.usage.completion_tokens == len(choice.logprobs.content) == 20


def test_the_client_raises_its_own_errors(server):
    with connect(server) as client:
        with pytest.raises(openai.NotFoundError, match="other"):
            client.completions.create(model="other", prompt=TEXT)
        with pytest.raises(openai.BadRequestError, match="2048") as raised:
            client.completions.create(model="tiny", prompt=TEXT, max_tokens=5000, stream=True)
        assert raised.value.param == "max_tokens"
        with pytest.raises(openai.BadRequestError, match="audio"):
            client.chat.completions.create(
                model="tiny", messages=MESSAGES, audio={"voice": "alloy", "format": "wav"}
            )


def cases(plain):
    """(fields, hand-offs), given the tokens of a plain request. The last field of each changes the answer."""
    first, second, *_, later = dict.fromkeys(plain[:-1])
    ending = {"logit_bias": {EOS: 100}, "ignore_eos": False}
    repeating = {"logit_bias": {first: 5}}
    either = [
        ({"max_tokens": 1}, 0),
        ({"max_tokens": 2}, 1),
        ({"temperature": 0}, 1),
        ({"temperature": 0.3}, 1),
        ({"top_p": 0.3}, 1),
        ({"top_k": 3}, 1),
        ({"min_p": 0.5}, 1),
        ({"seed": 2}, 1),
        ({"n": 3}, 1),
        ({"logit_bias": {first: -100}}, 1),
        (repeating | {"presence_penalty": 2}, 1),
        (repeating | {"frequency_penalty": 2}, 1),
        (repeating | {"repetition_penalty": 2}, 1),
        (ending, 0),
        (ending | {"min_tokens": 1}, 1),
        (ending | {"min_tokens": 4}, 1),
        ({"logit_bias": {EOS: 100}, "skip_special_tokens": False}, 1),
        ({"stop_token_ids": [first]}, 0),
        ({"stop_token_ids": [second]}, 1),
        ({"stop_token_ids": [later], "include_stop_str_in_output": True}, 1),
        ({"return_token_ids": False}, 1),
    ]
    completion = [
        ({"prompt": random_tokens(300)}, 1),
        ({"n": 2, "prompt": ["One", "Two"]}, 2),
        ({"prompt": [[5], [6, 7]]}, 2),
        ({"logprobs": 0}, 1),
        ({"logprobs": 5}, 1),
        ({"logprobs": 5, "return_tokens_as_token_ids": True}, 1),
        ({"echo": True}, 1),
        ({"logprobs": 2, "echo": True}, 1),
        ({"echo": True, "logprobs": 2, "max_tokens": 0}, 0),
    ]
    chat = [
        ({"max_completion_tokens": 3}, 1),
        ({"logprobs": True}, 1),
        ({"logprobs": True, "top_logprobs": 4}, 1),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]}, 1),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, 1),
        ({"add_generation_prompt": False}, 1),
        ({"add_generation_prompt": False, "continue_final_message": True}, 1),
    ]
    return {"/v1/completions": either + completion, "/v1/chat/completions": either + chat}


def answer(server, path, body):
    """All of a response but its id and time. A stream's chunks are put in the order of their choices."""
    with server.request(path, body) as response:
        parts = [json.loads(line.removeprefix(b"data: ")) for line in response if b"{" in line]
    parts = [part | {"id": None, "created": None} for part in parts]
    return sorted(parts, key=lambda part: [choice["index"] for choice in part["choices"]])


@pytest.mark.parametrize(
    ("path", "prompt"),
    [("/v1/completions", {"prompt": TEXT}), ("/v1/chat/completions", {"messages": MESSAGES})],
)
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_every_field_gives_the_same_response_with_a_hand_off(servers, kind, path, prompt):
    split, unsplit = servers[kind]
    base = prompt | {"max_tokens": 12, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    salts = (f"{path} {number}" for number in itertools.count())

    def compare(fields, handoffs):
        body = {"cache_salt": next(salts)} | base | fields
        with handing_off(split, handoffs):
            response = answer(split, path, body)
        assert response == answer(unsplit, path, body), fields
        return response

    plain = compare({}, 1)[0]["choices"][0]
    for fields, handoffs in cases(plain["token_ids"])[path]:
        without = base | dict(list(fields.items())[:-1]) | {"cache_salt": next(salts)}
        assert compare(fields, handoffs) != answer(unsplit, path, without), f"{fields} changed nothing"

    usage = {"include_usage": True, "continuous_usage_stats": True}
    assert len(compare({"stream": True, "stream_options": usage}, 1)) == 13
    salted = [compare({"cache_salt": path}, 1)[0]["usage"]["prompt_tokens_details"] for _ in range(2)]
    assert salted[0]["cached_tokens"] == 0 < salted[1]["cached_tokens"]
    # The prefill worker's token begins this stop string, and the decode worker's completes it.
    words = split.call("/tokenize", {"prompt": "at"})["tokens"]
    forced = {"logit_bias": dict.fromkeys(words, 100), "stop": ["never", "ta"]}
    for stream in (False, True):
        choices = [part["choices"][0] for part in compare(forced | {"stream": stream}, 1)]
        assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", "ta")


def mixed_requests(count):
    rng, system = random.Random(0), random_tokens(48)
    for number in range(count):
        tokens = random_tokens(rng.choice([1, 3, 15, 16, 17, 40, 90, 300]), seed=number % 400)
        body = {"seed": number, "max_tokens": rng.choice([1, 2, 6, 24]), "ignore_eos": True}
        body["return_token_ids"] = True
        body |= rng.choice([{}, {"temperature": 0}, {"top_p": 0.8}, {"frequency_penalty": 1}, {"n": 2}])
        if number % 4:
            yield "/v1/completions", body | {"prompt": rng.choice([[], system]) + tokens, "logprobs": 1}
        else:
            yield "/v1/chat/completions", body | {"messages": [{"role": "user", "content": str(tokens[:40])}]}


def send(server, path, body):
    """A connection on which the request has been sent, and nothing read."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=cluster.PATIENCE)
    connection.request("POST", path, json.dumps(body))
    return contextlib.closing(connection)


def test_four_workers_serve_many_clients_of_which_some_leave(servers, hybrid_model):
    def choices(server, number):
        path, body = requests[number]
        return [part["choices"] for part in answer(server, path, body | {"stream": number % 3 == 0})]

    def client(number):
        if number % 5:
            return choices(router, number)
        path, body = requests[number]
        with send(router, path, body | {"stream": True, "max_tokens": 1000}) as connection:
            # At once, or during the hand-off, or while decoding.
            if lines := (0, 1, 8)[number % 3]:
                assert len(list(itertools.islice(connection.getresponse(), lines))) == lines
        return None

    requests = list(mixed_requests(500))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(64) as clients:
        router = stack.enter_context(cluster.router(hybrid_model, *NAME, "--policy", "strict"))
        for role in ("decode", "prefill") * 2:
            stack.enter_context(cluster.worker(role, hybrid_model, router.control, *POOL))
        expected = list(
            clients.map(lambda n: choices(servers["hybrid"][1], n) if n % 5 else None, range(500))
        )
        router.workers(4)
        assert list(clients.map(client, range(500))) == expected
        status = router.settled()
    stayed = [body for number, (_, body) in enumerate(requests) if number % 5]
    assert status["handoffs"] >= sum(body["max_tokens"] > 1 for body in stayed)
    assert (status["handoff_failures"], status["failovers"], len(status["workers"])) == (0, 0, 4)
    assert status["generated_tokens"] < 50_000, "the requests of clients that left ran on"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_memory_everywhere(server, stream):
    before = server.status()
    body = {"prompt": random_tokens(100), "n": 32, "max_tokens": 1900, "ignore_eos": True, "stream": stream}
    with send(server, "/v1/completions", body):
        cluster.wait_for(lambda: server.status()["workers"][1]["slots_in_use"] >= 32, "the samples to run")
    assert server.settled()["generated_tokens"] - before["generated_tokens"] < 32 * 1900


def test_a_client_that_does_not_read_stalls_nobody(server):
    expected, before = server.tokens(TEXT), server.status()["generated_tokens"]
    # Some 10 MB, which no socket's buffers hold.
    body = {"messages": MESSAGES, "n": 16, "max_tokens": 400, "ignore_eos": True, "stream": True}
    with send(server, "/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 20}) as slow:
        slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        cluster.wait_for(lambda: server.status()["generated_tokens"] == before + 16 * 400, "its last token")
        server.settled()
        assert server.tokens(TEXT) == expected
        assert slow.getresponse().read().count(b"data: {") == 16 * 400


def test_a_huge_prompt_is_refused_while_others_are_served(server):
    expected = server.tokens(TEXT)
    with send(server, "/v1/completions", {"prompt": "word " * 200_000}) as huge:
        assert server.tokens(TEXT) == expected
        response = huge.getresponse()
        assert (response.status, json.load(response)["error"]["param"]) == (400, "prompt")


def test_metrics_and_the_status_command_tell_the_same(server):
    def scrape():
        with server.request("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {sample.name.removeprefix("disagg_"): sample.value for f in families for sample in f.samples}

    before = scrape()
    server.tokens(random_tokens(40), 5, cache_salt="metrics")
    status, after = server.settled(), scrape()
    grown = {
        "first_token_seconds_count": 1,
        "token_gap_seconds_count": 4,
        "queue_seconds_count": 1,
        "transfer_seconds_count": 1,
        "handoffs_total": 1,
        "prompt_tokens_total": 40,
        "generated_tokens_total": 5,
    }
    assert {name: after[name] - before[name] for name in grown} == grown
    assert before["bytes_transferred_total"] < after["bytes_transferred_total"] == status["bytes_transferred"]
    assert (after["worker_num_pages"], after["worker_pages_in_use"]) == (1024, 0)

    def printed():
        return json.loads(cluster.succeed("status", "--url", server.url, "--json").stdout)

    # The costs of the last steps reach the router with a later heartbeat, which may come between two reads.
    cluster.wait_for(lambda: printed() == server.status(), lambda: f"{printed()} to be {server.status()}")
    table = " ".join(cluster.succeed("status", "--url", server.url).stdout.split())
    for worker in status["workers"]:
        assert f"{worker['id']} {worker['role']} {worker['pid']} native shm 0 0 0/1024 0/96 0" in table
    assert "France" not in server.output
