"""Adapters and weights for the simulator, and an operator who changes them at random.

A bundle's digest is a number, on which the fake model's outputs depend. A version's name begins with it.
"""

from disagg.protocol import frontend as f
from disagg.protocol.desired import FIRST_VERSION, Adapter, Bundle
from tests.sim.model import WHOLE

INVALID = 13  # the size of a bundle that no worker accepts
NAMES = "abcde"


def bundle(number, nbytes=100):
    return Bundle(str(number), nbytes)


def overlay_of(version):
    """Returns the digest of the weights with this version; empty for the checkpoint's own."""
    return version.partition("-")[0].removeprefix(FIRST_VERSION)


def load(frontend, name, number, *, nbytes=100, replace=False, at_start=False):
    adapter = Adapter(name, frontend.stage(bundle(number, nbytes)), f"/adapters/{name}")
    return frontend.ask(f.LoadAdapter, adapter, frontend.name, replace, at_start)


def update(frontend, number, *, nbytes=100, version=None):
    over = frontend.session.state.desired.weights
    return frontend.ask(f.SetWeights, frontend.stage(bundle(number, nbytes)), over, version, frontend.name)


class Operator:
    """Asks random front ends for random changes, and at the end checks what became of its updates."""

    def __init__(self, world, rng):
        self.world, self.rng = world, rng
        self.updates = {}  # by bundle

    def load_some(self):
        for number in range(1, self.rng.choice([1, 3, 5])):
            self.world.answer(load(self.world.frontends[0], NAMES[number], number))

    def adapter(self, frontend):
        """Returns the digest for a new request to this front end, or none."""
        adapters = frontend.session.state.desired.adapters
        return self.rng.choice(["", *(each.bundle.digest for each in adapters)])

    def act(self):
        world, rng = self.world, self.rng
        frontend, mode = rng.choice(world.frontends), rng.choice(["keep", "keep", "wait", "abort"])
        nbytes = INVALID if rng.random() < 0.15 else 100
        kinds = ["load", "update", "update", "update", "unload", "rename", "pause", "sleep", "reset", "abort"]
        match rng.choice(kinds):
            case "load":
                number = rng.randint(1, 6) + 10 * (nbytes == INVALID)
                load(frontend, rng.choice(NAMES), number, nbytes=nbytes, replace=rng.random() < 0.7)
            case "unload":
                frontend.ask(f.UnloadAdapter, rng.choice(NAMES))
            case "update":
                asked = update(frontend, WHOLE + len(self.updates), nbytes=nbytes)
                self.updates[asked.question.bundle] = asked
            case "rename":
                state = frontend.session.state.desired
                frontend.ask(f.SetWeights, None, state.weights, f"{state.version}-renamed", "")
            case "pause":
                frontend.ask(f.Pause, mode, rng.random() < 0.5)
                world.after(rng.expovariate(4), lambda: rng.choice(world.frontends).ask(f.Resume))
            case "sleep":
                frontend.ask(f.Sleep, rng.choice([0, 1, 1, 2]), mode)
                world.after(rng.expovariate(4), lambda: rng.choice(world.frontends).ask(f.WakeUp))
            case "reset":
                frontend.ask(f.ResetCaches, rng.random() < 0.7)
            case "abort":
                frontend.ask(f.AbortRequests, [client.name for client in world.clients if rng.random() < 0.2])

    def finish(self):
        """Ends any pause. All processes must then agree, on each granted update and no refused one."""
        world = self.world
        world.run_until(world.agrees)
        while world.dispatcher.changes.state.halted:
            world.frontends[0].ask(f.Resume)
            world.frontends[0].ask(f.WakeUp)
            world.run_until(world.agrees)
        history, weights = set(), world.dispatcher.changes.state.weights
        while weights:
            history.add(weights)
            weights = self.updates[weights].question.over
        for weights, asked in self.updates.items():
            if asked.answer:
                assert (weights in history) == (asked.answer.refusal is None), asked.answer
