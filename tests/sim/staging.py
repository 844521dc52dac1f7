"""Small pieces from which scenarios are staged."""

from msgspec.structs import replace

from disagg.protocol import messages as m
from tests.sim.worker import Shape
from tests.sim.world import World


def prompt(length, variant=0):
    return [(variant * 37 + 11 * position) % 600 + 1 for position in range(length)]


def pair(slots, *, num_pages=32, chunk=8, adapter_slots=0, **settings):
    """A world with one prefill and one decode worker, and those two."""
    sizes = {"chunk": chunk, "adapter_slots": adapter_slots}
    world = World([Shape(role, num_pages, slots, **sizes) for role in ("prefill", "decode")], **settings)
    return world, *world.workers.values()


def stream(world, max_tokens=40, **params):
    """Submits a request, and returns its client once it has three tokens."""
    client = world.submit(prompt(9), max_tokens, **params)
    world.run_until(lambda: len(client.times) >= 3)
    return client


def restart_on_exit(world):
    world.on_exit = lambda worker: world.after(0.1, world.start, worker.name, worker.shape)


def cut_off(world, victim):
    """Lose every frame to and from a worker, until the result is called."""
    delays = world.delays
    world.delays = lambda worker, frame: [] if worker is victim else delays(worker, frame)
    return lambda: setattr(world, "delays", delays)


def tamper(world, change):
    """Alter the first handle that the decode worker is given."""
    link = world.dispatcher.workers[-1].link
    send = link.send

    def altered(message):
        if isinstance(message, m.Order) and message.source:
            source = replace(message.source, handle=change(message.source.handle))
            message = replace(message, source=source)
            link.send = send
        send(message)

    link.send = altered
