"""The real front end and router, on threads, with a worker whose real engine runs a scripted model."""

import asyncio
import contextlib
import dataclasses
import http.client
import json
import math
import threading
import time
from concurrent.futures import Future

from disagg import net
from disagg.api.server import HttpServer
from disagg.checkpoint.identity import identify
from disagg.checkpoint.vision import find_vision
from disagg.launcher.server import router_spec
from disagg.peer.actions import PullPixels
from disagg.protocol.images import TowerInfo
from disagg.protocol.step import Choice
from disagg.router.loop import RouterLoop
from disagg.router.pixels import PixelPuller
from disagg.settings.options import ServerOptions
from disagg.settings.specs import ApiKeys, FrontEndSpec
from disagg.simulation.engines import fake_engine
from disagg.simulation.worker import FakeWorker
from disagg.text.grammar.constraints import Constraints


class ScriptedWorker(FakeWorker):
    """Answers everything with `answer`, over and over. Tests replace `before_token`."""

    def __init__(self, checkpoint, answer, **fields):
        fields |= {"id": "decode-0", "pid": 7, "page_size": 1, "num_pages": 1 << 19}
        if find_vision(checkpoint.config()):
            fields["tower"] = TowerInfo(passes=1, capacity=1 << 16)
        vocabulary = checkpoint.config().size("vocab_size")
        self.constraints = constraints = Constraints(
            checkpoint, vocabulary, lambda: self.inbox.post(lambda: None)
        )
        super().__init__(
            fake_engine("decode", identify(checkpoint, "dummy"), vocabulary, 1e-6, constraints, **fields)
        )
        self.answer, self.before_token, self._setups = answer, lambda count: None, {}

    def serve(self, router, key):
        self._puller = PixelPuller(router, key)
        super().serve(router, key)

    def perform(self, action):
        def pulled(result):
            self.inbox.post(lambda: self.engine.pixels_pulled(action.id, result, self.now))

        if isinstance(action, PullPixels):
            self._puller.start(action.source, action.digests, pulled)
        super().perform(action)

    def compute(self, step):
        for item in step.inputs:
            if item.setup and isinstance(sibling := item.setup.params, int):
                item.setup.params = self._setups[sibling].params
            self._setups[item.sequence] = item.setup or self._setups[item.sequence]
        outputs = super().compute(step)
        for item, output in zip(step.inputs, outputs[len(step.streams.sequences) :], strict=True):
            given = [request.token for request in item.requests if request.token is not None]
            output.scored = [Choice(token, -1.0, [(token, -1.0)]) for token in given]
        return outputs

    def draw(self, sequence, position):
        setup = self._setups[sequence]
        count, logprobs = position - setup.num_prompt + 1, setup.params.logprobs
        self.before_token(count)
        top = [(40, -0.25), (41, -math.inf)][: logprobs or 0]
        return Choice(self.answer[(count - 1) % len(self.answer)], None if logprobs is None else -0.5, top)


class Served:
    """`submitted` has the prompt and parameters of each request that the router took."""

    def __init__(
        self, checkpoint, api_key=None, admin_key=None, host="127.0.0.1", max_model_len=2048, **settings
    ):
        slots = settings.pop("adapter_slots", 0)
        sock, started = net.bind(host, 0), Future()
        self.port = sock.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.submitted = []
        options = ServerOptions(**{"served_model_name": "tiny"} | settings)
        listener, address = net.bind_control("127.0.0.1:0")
        spec = router_spec(checkpoint, options, b"", max_model_len, [])
        self._router = RouterLoop(dataclasses.replace(spec, folder="/nonexistent"))
        self.dispatcher = self._router.dispatcher
        threading.Thread(target=self._router.run, args=(listener.detach(),), daemon=True).start()
        self._loop = asyncio.new_event_loop()

        async def serve():
            folder, keys = str(checkpoint.folder), ApiKeys.of(api_key and api_key.split(), admin_key)
            server = HttpServer(
                FrontEndSpec(options=options, model=spec.model, folder=folder, router=address, keys=keys)
            )
            started.set_result(server)
            await server.serve(sock)

        self.thread = threading.Thread(target=self._loop.run_until_complete, args=(serve(),), daemon=True)
        self.thread.start()
        self.http = started.result(30)
        self.frontend = frontend = self.http.frontend
        submit = frontend.submit

        def record(name, prompts):
            generations = submit(name, prompts)
            self.submitted += prompts
            return generations

        frontend.submit = record
        self.worker = ScriptedWorker(
            checkpoint, frontend.tokenizer.encode("Hello 🦩 world"), adapter_slots=slots
        )
        threading.Thread(target=self.worker.serve, args=(address, b""), daemon=True).start()
        until(lambda: frontend.healthy and hasattr(self.http, "acceptor"))

    @property
    def live(self):
        """How many prompts the router holds."""
        return len(self.dispatcher.requests)

    def until_nothing_is_held(self):
        until(lambda: not self.live and self.worker.engine.manager.empty())

    def stop(self):
        self._loop.call_soon_threadsafe(self.http.finish)

    def close(self):
        self._loop.call_soon_threadsafe(self.http.end)
        self.thread.join(30)
        self.frontend.close()
        self._router.stop()
        self.worker.stop()
        self.worker.constraints.close()
        self._loop.close()

    def send(self, path, body=None, headers=None):
        """The connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        """The status and the body: JSON, a list of events, or text."""
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            kind, text = response.getheader("content-type", ""), response.read().decode()
        if "event-stream" in kind:
            *events, done, end = text.split("\n\n")
            assert (done, end) == ("data: [DONE]", "")
            return response.status, [json.loads(event.removeprefix("data: ")) for event in events]
        return response.status, json.loads(text) if "json" in kind else text


def lose_the_worker_at(server, position):
    def before_token(count):
        if count == position:
            until(lambda: server.dispatcher.counters.generated_tokens >= position - 1)
            server.worker.stop()
            until(lambda: not server.dispatcher.workers)

    server.worker.before_token = before_token


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
