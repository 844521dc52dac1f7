"""The phases of a job in the dispatcher, and every event that may happen in each.

A store's save has the phases of a receiver, from PULLING until it is confirmed.
"""

from enum import StrEnum, auto


class Phase(StrEnum):
    QUEUED = auto()
    COMPUTING = auto()  # its worker prefills or decodes it
    MOVING = auto()  # its worker has been told to stop and export
    # On the receiver of a hand-off.
    PREFETCHING = auto()  # the worker pulls the first pages, while the sender's job still owns the samples
    PULLING = auto()  # the lease is final, and this job owns the samples
    CONFIRMING = auto()  # the source is being asked whether the lease was live
    ENDED = auto()


class Event(StrEnum):
    PLACE = auto()
    REPORT = auto()  # the job's worker sends progress, scores, tokens or an export
    MOVE = auto()
    EXTEND = auto()  # the sender has leased more
    FINAL = auto()  # the sender has made its final export
    PULLED = auto()
    CONFIRM = auto()
    PULL_FAILED = auto()
    END = auto()  # the job's last sample has finished, been cancelled or gone to another job


TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    Phase.QUEUED: {Event.PLACE: Phase.COMPUTING, Event.END: Phase.ENDED},
    Phase.COMPUTING: {Event.REPORT: Phase.COMPUTING, Event.MOVE: Phase.MOVING, Event.END: Phase.ENDED},
    Phase.MOVING: {Event.REPORT: Phase.MOVING, Event.END: Phase.ENDED},
    Phase.PREFETCHING: {
        Event.EXTEND: Phase.PREFETCHING,
        Event.FINAL: Phase.PULLING,
        Event.PULL_FAILED: Phase.PREFETCHING,
        Event.END: Phase.ENDED,
    },
    Phase.PULLING: {Event.PULLED: Phase.CONFIRMING, Event.PULL_FAILED: Phase.PULLING, Event.END: Phase.ENDED},
    Phase.CONFIRMING: {
        Event.CONFIRM: Phase.COMPUTING,
        Event.PULL_FAILED: Phase.CONFIRMING,
        Event.END: Phase.ENDED,
    },
    Phase.ENDED: {},
}
