"""A random cluster, random requests and random faults, all from one seed."""

import dataclasses
import functools
import random

from disagg.peer.leases import LEASE_SECONDS
from disagg.protocol.images import TowerInfo
from disagg.protocol.speculation import Speculation
from tests.sim import images
from tests.sim.model import VOCABULARY, Forms, Parts
from tests.sim.operator import Operator
from tests.sim.worker import Shape
from tests.sim.world import World

TROUBLE_SECONDS = 2.5
_SPECULATIONS = [Speculation("ngram"), Speculation("mtp", num_speculative_tokens=5, tune=False)]
_FORMS = [Forms(), Forms(True, 4), Forms(), Forms(True, 3), Forms(), Forms(True, 8)]
_WINDOWS = [(), (), (5,), (), (2, 12)]
_LARGEST_IMAGE = 5


def run(seed):
    """Raises if an invariant breaks. Returns the world at its end."""
    rng = random.Random(seed)
    shapes = _shapes(rng, windows_of(seed))
    hybrid, page_size = bool(shapes[0].num_slots), shapes[0].page_size
    if has_images(seed):
        shapes = _with_towers(shapes, rng, forms_of(seed).alignment if hybrid else 1)
    if has_changes(seed):
        shapes = _with_adapter_slots(shapes, rng)
    world = World(
        shapes,
        seed,
        one_sided=rng.random() < 0.7,
        lend_cores=rng.random() < 0.5,
        policy=rng.choice(["strict", "adaptive"]),
        itl_target_ms=rng.choice([None, None, 15, 40]),
        worker_timeout=1.0,
        forms=forms_of(seed),
        parts=Parts(windows_of(seed), pooled=min(4, page_size) if hybrid and seed % 7 < 4 else 0),
    )
    world.audit = lambda worker: rng.random() < 0.05 and worker.manager.check()
    operator = _start_operator(world, rng) if has_changes(seed) else None
    able = [worker for worker in world.dispatcher.workers if worker.info.adapter_slots or not operator]
    longest = min(max(worker.capacity for worker in able), 48)
    for _ in range(rng.randint(3, 20)):
        delay = rng.choice([0, 1, 1]) * rng.uniform(0, TROUBLE_SECONDS)
        world.after(delay, _request, world, rng, longest, operator)
    if rng.random() < 0.5:
        world.start_frontend()
    calm = rng.random() < 0.15
    if not calm:
        _make_trouble(world, rng)
    world.run_for(TROUBLE_SECONDS)
    world.delays, world.breaks = lambda *_: [0.001], lambda _: False
    world.run_until(
        lambda: len(world.workers) == len(shapes) and not any(w.frozen for w in world.workers.values())
    )
    if operator:
        operator.finish()
    counters = world.finish()
    # Recomputing would hide a hand-off that never works.
    assert not calm or not (counters.handoff_failures or counters.failovers or counters.store_failures), (
        "a failure without a fault"
    )
    errors = [str(client.error) for client in world.clients if client.error and not _is_refused(client)]
    assert all("workers in a row died" in error and not calm for error in errors), errors
    return world


def _is_refused(client):
    """Whether a request has failed before its first token, for a pause or the loss of its adapter."""
    return not client.times and any(each in str(client.error) for each in ("is paused", "has been unloaded"))


def forms_of(seed):
    return _FORMS[seed % len(_FORMS)]


def windows_of(seed):
    return _WINDOWS[seed % len(_WINDOWS)]


def has_images(seed):
    return seed % 11 < 4


def has_changes(seed):
    return seed % 13 < 5


def _with_adapter_slots(shapes, rng):
    """The first worker always has a slot."""
    counts = [rng.choice([1, 1, 2, 3]), *(rng.choice([0, 1, 1, 2, 4]) for _ in shapes[1:])]
    return [dataclasses.replace(shape, adapter_slots=n) for shape, n in zip(shapes, counts, strict=True)]


def _start_operator(world, rng):
    world.start_supervisor()
    world.spares_bundles = True  # nothing can recover from the loss of an update's every copy
    operator = Operator(world, rng)
    operator.load_some()
    for _ in range(rng.choice([0, 2, 4, 8])):
        world.after(rng.uniform(0, TROUBLE_SECONDS), operator.act)
    return operator


def _with_towers(shapes, rng, alignment):
    """The smallest capacity is what one aligned chunk can need."""
    bidirectional = not shapes[0].num_slots and rng.random() < 0.6
    smallest = _LARGEST_IMAGE if alignment == 1 else alignment + 2 * (_LARGEST_IMAGE - 1)
    return [
        dataclasses.replace(
            shape,
            tower=TowerInfo(
                rng.choice([1, 3, 8]),
                smallest + rng.choice([0, 0, 4, 60]),
                bidirectional,
                rng.choice([1, 2, 8]),
            ),
            chunk=max(shape.chunk, _LARGEST_IMAGE * bidirectional),
        )
        for shape in shapes
    ]


def _shapes(rng, windows):
    page_size, hybrid = rng.choice([1, 2, 4, 4, 8]), rng.random() < 0.6
    roles = ["prefill"] * rng.choice([0, 1, 1, 1, 2]) + ["decode"] * rng.choice([1, 1, 2])
    roles += ["store"] * rng.choice([0, 0, 1, 1, 2])
    return [
        Shape(
            role,
            num_pages=-(-rng.choice([16, 32, 48, 96, 256]) // page_size),
            num_slots=rng.choice([1, 2, 3, 6, 16]) * hybrid,
            page_size=page_size,
            window_pages=-(-rng.choice([16, 24, 32, 64, 256]) // page_size) if windows else 0,
            chunk=rng.choice([1, 3, 8, 8, 32]),
            max_num_seqs=rng.choice([1, 3, 16, 16]),
            depth=rng.choice([1, 2]),
            prefix_caching=rng.random() < 0.9 or role == "store",
            disk_cells=rng.choice([0, 5, 40, 400]),
            speculation=rng.choice([None, *_SPECULATIONS]),
        )
        for role in roles
    ]


def _request(world, rng, longest, operator):
    """Often an earlier conversation, cut somewhere or continued."""
    earlier = rng.choice([*world.clients, None, None])
    prompt = earlier.items + [choice.token for choice in earlier.expected[0]] if earlier else []
    if rng.random() < 0.5:
        del prompt[rng.randint(0, len(prompt)) :]
    pictures = rng.choice([0, 0.2, 0.7]) if any(w.shape.tower for w in world.by_address.values()) else 0
    prompt += [_item(rng, pictures) for _ in range(rng.choice([0, 1, 3, rng.randint(1, longest)]))]
    while images.length(prompt) >= longest:
        prompt.pop()
    prompt = prompt or [1]
    client = world.submit(
        prompt,
        rng.randint(1, min(20, longest + 1 - images.length(prompt))),
        frontend=(frontend := rng.choice(world.frontends)),
        adapter=operator.adapter(frontend) if operator else "",
        place=rng.choice([0, 0, 0, 5]),
        n=rng.choice([1, 1, 1, 2, 3]),
        seed=rng.randrange(3),
        stop_token_ids=list(range(40)) if rng.random() < 0.3 else [],
        presence_penalty=rng.choice([0, 0, 0, 1]),
        prompt_logprobs=rng.choice([None] * 7 + [0]),
        cache_salt=rng.choice(["", "", "", "other"]),
        structured_outputs=rng.choice([None, None, None, {"grammar": "any"}]),
        marks=sorted(rng.randrange(len(prompt)) for _ in range(rng.choice([0, 0, 1, 3]))),
        priority=rng.choice([0, 0, 0, -1, 1]),
    )
    if rng.random() < 0.2:
        world.after(rng.expovariate(6), world.cancel, client, rng.choice([None, 0]))
    if rng.random() < 0.1:
        world.after(rng.expovariate(6), world.pause, client, rng.expovariate(6))


def _item(rng, pictures):
    """A token or, with the chance `pictures`, one of so few pictures that they recur."""
    if pictures and rng.random() < pictures:
        return images.picture(rng.randrange(3), rng.randint(1, _LARGEST_IMAGE))
    return rng.randrange(VOCABULARY)


def _make_trouble(world, rng):
    lost, twice, late = (rng.choice([0, 0, 0.03, 0.2]) for _ in range(3))

    def delays(*_):
        copies = (rng.random() >= lost) + (rng.random() < twice)
        return [rng.expovariate(4 if rng.random() < late else 500) for _ in range(copies)]

    slow, broken = rng.choice([0.001, 0.02, 0.1]), rng.choice([0, 0.03, 0.1])
    expiring = rng.choice([0, 0.05])

    def block_seconds(transfer):
        if rng.random() < expiring:  # as if the source's clock had jumped
            source = transfer.source
            world.after(0, source.post, lambda: source.engine.tick(world.now + LEASE_SECONDS + 1))
        return rng.expovariate(1 / slow) * (50 if rng.random() < 0.005 else 1)

    world.delays, world.block_seconds = delays, block_seconds
    world.pixel_seconds = lambda: rng.expovariate(1 / slow)
    world.prepare_seconds = world.apply_seconds = lambda _: rng.expovariate(0.3 / slow)
    world.breaks = lambda _: rng.random() < broken
    world.step_slowdown = lambda: 100 if rng.random() < 0.002 else rng.uniform(0.5, 2)
    world.disk_seconds = lambda: rng.expovariate(1 / slow) * (50 if rng.random() < 0.02 else 1)
    world.disk_is_full = lambda _: rng.random() < broken / 10
    world.on_exit = lambda worker: world.after(rng.expovariate(2), _restart, world, worker)
    for _ in range(rng.choice([0, 2, 3, 5, 8])):
        world.after(rng.uniform(0, TROUBLE_SECONDS), functools.partial(_strike, world, rng))


def _restart(world, worker):
    """Once an update is in force, the trainer has saved into the folder from which the worker starts."""
    shape = worker.shape
    if shape.role != "store" and world.supervisor and world.supervisor.session.state.desired.weights:
        shape = dataclasses.replace(shape, differs_in="weights", other=f"saved at {world.now}")
    world.start(worker.name, shape)


def _strike(world, rng):
    if not world.workers:
        return
    worker = rng.choice(list(world.workers.values()))
    joined = world.member(worker)
    kinds = ["kill", "freeze", "drain", "router"] * 2 + ["vanish", "term", "role", "slow router", "front end"]
    for platter in world.platters.values():  # a torn write, or flipped bits
        platter.cells.pop(rng.randrange(40), None)
    match rng.choice(kinds):
        case "kill":
            world.kill(worker)
        case "vanish":
            world.kill(worker, noticed_after=1000)
        case "freeze":
            worker.frozen = True
            world.after(rng.choice([0.3, 0.9, 1.5, 3, 12]), worker.thaw)
        case "drain" if joined:
            world.drain(worker.name)
        case "term":
            worker.post(worker.session.leave)
        case "role" if joined:
            world.set_role(worker.name, rng.choice(["prefill", "decode"]))
        case "router":
            world.freeze_router()
            world.after(rng.choice([0, 0.4, 3]), world.restart_router)
        case "slow router":
            world.freeze_router()
            world.after(rng.choice([0.3, 1.5, 4, 12]), world.thaw_router)
        case "front end":
            world.kill_frontend(rng.choice(world.frontends), noticed_after=rng.choice([0.01, 1000]))
            world.start_frontend()
