"""A real server on a tiny random Qwen3.5, whose answers a test dictates.

Only the choice of each token is rigged. A relay in front of the server writes an answer's tokens to a file,
and names that file in the request's `seed`. The workers compute every step, and then draw the file's token.
"""

import contextlib
import dataclasses
import functools
import http.client
import http.server
import itertools
import json
import threading

from tokenizers import AddedToken, Tokenizer

from disagg.runner.sampling.host import Distribution
from disagg.runner.sampling.rules import Rules
from tests.checkpoints import EOS, make_checkpoint
from tests.e2e.cluster import router
from tests.e2e.failing import ROLES, Cluster

PORT = 8000  # as in the manual. It is free, since the network namespace is the test's own
CONTEXT = 131072
_TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]


def make_model(folder, tokenizer_file, template):
    """Writes the model. It has a real vocabulary, to which Qwen's tags are added as Qwen adds them."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "num_attention_heads": 1, "num_key_value_heads": 1}
    make_checkpoint("qwen3_5", folder, max_position_embeddings=CONTEXT, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": template}))
    return folder


def _dictate(folder):
    """Makes this worker draw the tokens in `folder`. A grammar that forbids one has its way."""

    @functools.cache
    def answer(seed):
        return json.loads((folder / f"{seed}.json").read_text()) if seed else []

    def set_up(rules, setup, vocab_size, set_up=Rules.__init__):
        set_up(rules, setup, vocab_size)
        rules.dictated = dict(enumerate(answer(rules.seed), setup.num_prompt))

    def draw(distribution, pick, draw=Distribution._draw):
        token = pick.rules.dictated.get(pick.position, EOS)
        if pick.mask and not pick.mask[token >> 3] >> (token & 7) & 1:
            return draw(distribution, pick)
        return token

    Rules.__init__, Distribution._draw = set_up, draw


@dataclasses.dataclass
class Exchange:
    """A request as the agent sent it, and the server's reply."""

    path: str
    body: dict
    status: int = 0
    reply: str = ""

    def usage(self):
        """Returns how many tokens the prompt had, and how many of them were cached."""
        events = [json.loads(line[6:]) for line in self.reply.splitlines() if line.startswith("data: {")]
        *_, usage = filter(None, (event.get("response", event).get("usage") for event in events))
        if self.path == "/v1/messages":
            cached = usage["cache_read_input_tokens"]
            return usage["input_tokens"] + (usage.get("cache_creation_input_tokens") or 0) + cached, cached
        name = "input_tokens" if self.path == "/v1/responses" else "prompt_tokens"
        return usage[name], usage[f"{name}_details"]["cached_tokens"]


class Relay(http.server.ThreadingHTTPServer):
    """Passes requests to the server, and records them. Tests set `answer`, which maps a body to a text."""

    def __init__(self, server, tokenizer, folder):
        super().__init__(("127.0.0.1", PORT), _Handler)
        self.server, self.exchanges, self.answer = server, [], None
        self._tokenizer, self._folder, self._seeds = tokenizer, folder, itertools.count(1)

    def seed_for(self, body):
        seed, tokens = next(self._seeds), self._tokenizer.encode(self.answer(body)).ids
        (self._folder / f"{seed}.json").write_text(json.dumps(tokens))
        return seed


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        relay, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        exchange = Exchange(self.path.partition("?")[0], body)
        relay.exchanges.append(exchange)
        if not exchange.path.endswith("/count_tokens"):
            body = body | {"seed": relay.seed_for(body)}
        del self.headers["Content-Length"]
        with contextlib.closing(http.client.HTTPConnection(relay.server.url.removeprefix("http://"))) as far:
            far.request("POST", self.path, json.dumps(body), dict(self.headers))
            response = far.getresponse()
            exchange.status = response.status
            self.send_response(response.status)
            self.send_header("Content-Type", response.getheader("Content-Type"))
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # an agent may leave before the stream's last line
                for line in response:
                    exchange.reply += line.decode()
                    self.wfile.write(line)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def scripted_server(model, policy, folder):
    """Yields the relay of a front end and router, with a prefill and a decode worker."""
    flags = "--served-model-name", "qwen", "--max-model-len", CONTEXT, "--reasoning-parser", "auto"
    sizes = {"num_pages": CONTEXT // 16, "num_state_slots": 64, "max_num_batched_tokens": 2048}
    with router(model, *flags, "--policy", policy) as server:
        prepare = [functools.partial(_dictate, folder)]
        cluster = Cluster(server, model, folder / "trigger", "shm", prepare=prepare, **sizes)
        try:
            for role in ROLES:
                cluster.start(role)
            with Relay(server, Tokenizer.from_file(str(model / "tokenizer.json")), folder) as relay:
                threading.Thread(target=relay.serve_forever, daemon=True).start()
                try:
                    yield relay
                finally:
                    relay.shutdown()
        finally:
            cluster.stop()
