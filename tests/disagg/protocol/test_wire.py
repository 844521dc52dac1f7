import cProfile
import random

import pytest
from msgspec import msgpack

from cache_manager import KVCacheManager
from disagg.errors import InvalidRequestError
from disagg.protocol import frontend as f
from disagg.protocol import messages as m
from disagg.protocol import wire
from disagg.protocol.costs import Costs
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.link import Link, Unreadable
from disagg.protocol.peers import PoolMap
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Choice
from disagg.router.dispatch.dispatcher import Dispatcher
from disagg.settings.options import ServerOptions
from disagg.settings.specs import RouterSpec
from disagg.simulation.engines import fake_engine

POOL = PoolMap([b"address"], [64, 0], [0, 640])
MODEL = ModelIdentity("model", None, {"vocab_size": "8"}, None, "a")
INFO = fake_engine("decode", MODEL, 8, 0.1).info
PARAMS = SamplingParams(seed=0, max_tokens=4)
ODD_VALUES = [None, True, -1, 0, 1, 2**63, 0.5, float("nan"), "", "Cancel", b"", [], [[]], {}, {1: 2}]


def every_kind():
    with KVCacheManager(num_pages=8, page_size=4).acquire([1, 2, 3, 4, 5]) as allocation:
        allocation.mark_computed(5)
        handle = allocation.export()
    params = SamplingParams(seed=1, logit_bias={3: 1.5}, stop=["x"], max_tokens=4)
    source = m.Source(POOL, handle, True, (0, 0, 0))
    return [
        m.Hello(INFO, Costs(0.1, 0.1, 0.1, 0.1, 0.1)),
        m.Order(1, (0, 0, 0), [1, 2], {0: [7]}, params, "prefill", source),
        m.Started(1, 0, 0, 2),
        m.Progress(1, 1, 1),
        m.Tokens([(1, 0, Choice(5, -0.25, [(5, -0.25)]))]),
        m.Exported(1, [0], handle, True, (0, 0, 0)),
        m.Pulled(1, 2, 128, 0.01, "shm"),
        m.LeaseStatus(1, True),
        m.PrefillBudget(True, None),
        m.Usage(1, 2, 3),
        m.Leaving(),
    ]


@pytest.mark.parametrize("bias", [float("nan"), float("inf"), -100.5, True])
def test_one_bad_bias_among_plain_ones_is_refused(bias):
    with pytest.raises(InvalidRequestError, match="logit_bias"):
        SamplingParams(logit_bias={1: 0.5, 2: bias, 3: 0.5})


def test_parameters_that_arrive_are_checked_without_a_call_for_each_entry():
    ids = list(range(5000))
    data = wire.encode(SamplingParams(logit_bias=dict.fromkeys(ids, 1), allowed_token_ids=ids))
    with cProfile.Profile() as profile:
        wire.decode(data, SamplingParams)
    assert sum(entry.callcount for entry in profile.getstats()) < 1000


def mutated(value, rng):
    if isinstance(value, list) and value and rng.random() < 0.9:
        index = rng.randrange(len(value))
        middle = [mutated(value[index], rng)] * rng.choices([1, 0, 2], [20, 1, 1])[0]
        return value[:index] + middle + value[index + 1 :]
    return rng.choice(ODD_VALUES)


def test_messages_come_back_equal():
    sender, receiver = Link(1, None, 0), Link(2, m.ToWorker | m.FromPeer, 0)
    messages = every_kind()
    for message in messages:
        sender.send(message)
    (frame,) = sender.frames(0)
    assert receiver.receive(wire.unpack(wire.pack(frame)), 0) == messages


def test_a_later_release_may_add_a_last_field():
    assert wire.decode(msgpack.encode(["Cancel", 1, [2], "new"]), m.Cancel) == m.Cancel(1, [2])
    assert wire.decode(msgpack.encode(["PrefillBudget", True, None]), m.PrefillBudget).expecting is False


def test_another_version_is_named():
    with pytest.raises(wire.VersionError, match=f"version 99, and we speak {wire.VERSION}"):
        wire.unpack(msgpack.encode([99, []]))


def test_fuzzed_frames_are_refused_or_leave_the_router_running():
    rng, refused, joined = random.Random(0), 0, 0
    hello, *rest = every_kind()
    for number in range(6000):
        link, messages = Link(1, m.ToWorker, 0), msgpack.decode(wire.encode([hello, rng.choice(rest)]))
        for message in [
            mutated(each, rng) if number % 3 and rng.random() < 0.7 else each for each in messages
        ]:
            link.send(message)
        data = wire.pack(*link.frames(0))
        if not number % 3:
            at = rng.randrange(len(data))
            data = data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.choice([1, 1, 1, 999]) :]
        try:
            frame = wire.unpack(data)
        except wire.MalformedError:
            refused += 1
            continue
        refused += any(isinstance(each, Unreadable) for each in Link(2, m.FromPeer, 0).receive(frame, 0))
        dispatcher = Dispatcher(RouterSpec(settings=ServerOptions(), model=MODEL), rng, 1)
        frontend = Link(7, f.ToFrontEnd, 0)
        frontend.send(f.Attach("front", MODEL))
        frontend.send(f.Submit(0, "a", [1, 2, 3], PARAMS, {0: []}, False, 0, None, False))
        frames = {each.sender: each for each in (*frontend.frames(0), frame)}
        for now in (0, 1):
            for each in frames.values():
                dispatcher.receive(each, now)
            dispatcher.tick(now)
            for answer in dispatcher.frames(now):
                wire.pack(answer)
                frames[answer.receiver].receiver = answer.sender
        assert len(dispatcher.requests) == 1
        joined += len(dispatcher.workers)
    assert refused > 1000
    assert joined > 100
