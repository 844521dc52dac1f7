"""A simulated front end: the real session with the router, and clients that check every token."""

from dataclasses import dataclass

from disagg.protocol import wire
from disagg.protocol.frontend import Attach
from disagg.protocol.link import HEARTBEAT
from disagg.protocol.step import Choice
from disagg.router.session import ClientSession, Submission
from tests.sim.images import pictured
from tests.sim.model import function, reference
from tests.sim.operator import overlay_of


@dataclass
class Asked:
    question: object
    answer: object = None


class FrontEnd:
    def __init__(self, world, name, wait):
        self.world, self.name, self.alive = world, name, True
        self.shelf, self._asked = set(), {}
        self.session = ClientSession(Attach(name, None), wait, world.rng, world.now, lambda: name)
        self._tick()

    def _tick(self):
        if self.alive:
            self.pump()
            self.world.after(HEARTBEAT / 4, self._tick)

    def receive(self, frame):
        if self.alive:
            self.session.receive(frame, self.world.now)
            while self.session.answers:
                answer = self.session.answers.pop()
                self._asked[answer.id].answer = answer
            self.shelf.update(filter(self.world.exists, self.session.state.desired.bundles))
            self.pump()

    def pump(self):
        for frame in self.session.frames(self.world.now):
            self.world.to_router(self, frame)

    def ask(self, kind, *arguments):
        number = next(self.session.ids)
        self.session.questions[number] = kind(number, *arguments)
        self._asked[number] = Asked(self.session.questions[number])
        self.pump()
        return self._asked[number]

    def stage(self, bundle):
        self.shelf.add(bundle)
        return bundle


class Client(Submission):
    def __init__(self, frontend, name, items, *request):
        """`items` are the prompt's token ids and pictures."""
        prompt = pictured(items)
        super().__init__(name, prompt.shown(), *request)
        self.items, self.pictured = items, prompt if prompt.images else None
        self.frontend, self.world = frontend, frontend.world
        self.times = []  # of its tokens
        self.error = None
        self.received = {sample: [] for sample in self.outputs}
        self.open = set(self.received)
        self.aborted = False
        self.expect(weights=0)

    def expect(self, weights):
        self.weights = weights
        self.expected, self.overlays = {}, {}
        for sample in self.received:
            self._expect_rest(sample, "")

    def _expect_rest(self, sample, overlay):
        """Expects a sample to go on under these weights. Those of the first token decide the scores."""
        weights = function(self.weights, overlay, self.params.adapter)
        fixed = self.prompt, self.params, sample, self.world
        self.expected[sample], scores = reference(*fixed, weights, self.pictured, self.received[sample])
        self.overlays[sample] = overlay
        if not self.times:
            self.expected_scores = scores

    @property
    def complete(self):
        return self.received == self.expected

    def push(self, sample, choice, reason):
        world, name, received = self.world, self.name, self.received[sample]
        assert sample in self.open, f"{name} got a token after its end"
        if (overlay := overlay_of(self.versions[sample][-1][0])) != self.overlays[sample]:
            self._expect_rest(sample, overlay)
        if not self.times and choice != self.expected[sample][0] and world.has_had_other_weights:
            self.expect(weights=1)  # the first token says which weights the whole answer must come from
        received.append(choice)
        self.times.append(world.now)
        expected = self.expected[sample]
        assert choice == expected[len(received) - 1], f"{name}: token {len(received)} is not the reference's"
        if reason and self.fills_context:
            room = max(worker.engine.info.capacity for worker in world.workers.values())
            del expected[room + 1 - len(self.prompt) :]
        assert bool(reason) == (len(received) == len(expected)), f"{name} ends at the wrong token"
        if self.params.prompt_logprobs is not None:
            scores = [each for block in self.scores for each in wire.decode(block, list[Choice])]
            assert scores == self.expected_scores, f"{name}: its scores are not the reference's"
        if reason:
            self.open.remove(sample)

    def abort(self, samples):
        assert set(samples) == self.open, f"{self.name}: other samples are aborted than are open"
        self.aborted, self.open = True, set()

    def fail(self, error):
        assert self.open, "a request that had ended was failed"
        self.error, self.open = error, set()
