"""The phases of a sequence on a worker, and every event that may happen in each.

A prefix that a store saves passes through the same phases, from WAITING_TO_PULL on.
"""

from enum import StrEnum, auto


class Phase(StrEnum):
    # Without memory.
    WAITING = auto()
    WAITING_TO_PULL = auto()
    # With memory for a peer's prefix. Nothing in that memory counts until the lease is confirmed.
    RECEIVING = auto()  # between transfers
    PULLING = auto()  # a transfer is writing, so the memory cannot be taken
    # The whole prefix has arrived, and the source is being asked whether the lease was live.
    CONFIRMING = auto()
    # With a cache of its own.
    RUNNING = auto()
    LEAVING = auto()  # the sequence gets no further step, and is exported when its last step has ended
    # Ended as far as the router knows, but with memory that is not yet free.
    ABANDONED = auto()  # a transfer is still writing
    ENDING = auto()  # a step may still be writing
    ENDED = auto()


class Event(StrEnum):
    ADMIT = auto()
    PREEMPT = auto()  # an older sequence takes its memory
    EXTEND = auto()  # the source has leased more of the prefix
    START_PULL = auto()
    PULL_ENDED = auto()
    ALL_PULLED = auto()
    CONFIRM = auto()
    STOP = auto()
    END = auto()  # the sequence has finished, failed, forked, been exported or been cancelled
    RELEASE = auto()


TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    Phase.WAITING: {Event.ADMIT: Phase.RUNNING, Event.END: Phase.ENDED},
    Phase.WAITING_TO_PULL: {
        Event.ADMIT: Phase.RECEIVING,
        Event.EXTEND: Phase.WAITING_TO_PULL,
        Event.END: Phase.ENDED,
    },
    Phase.RECEIVING: {
        Event.EXTEND: Phase.RECEIVING,
        Event.START_PULL: Phase.PULLING,
        Event.ALL_PULLED: Phase.CONFIRMING,
        Event.PREEMPT: Phase.WAITING_TO_PULL,
        Event.END: Phase.ENDING,
    },
    Phase.PULLING: {
        Event.EXTEND: Phase.PULLING,
        Event.PULL_ENDED: Phase.RECEIVING,
        Event.END: Phase.ABANDONED,
    },
    Phase.CONFIRMING: {Event.CONFIRM: Phase.RUNNING, Event.END: Phase.ENDING},
    Phase.RUNNING: {Event.PREEMPT: Phase.WAITING, Event.STOP: Phase.LEAVING, Event.END: Phase.ENDING},
    Phase.LEAVING: {Event.STOP: Phase.LEAVING, Event.END: Phase.ENDING},
    Phase.ABANDONED: {Event.PULL_ENDED: Phase.ENDING},
    Phase.ENDING: {Event.RELEASE: Phase.ENDED},
    Phase.ENDED: {},
}
