"""Looks up state transitions, for the phases of a sequence in the engine and of a job in the dispatcher."""

from enum import StrEnum
from typing import TypeVar

Phase = TypeVar("Phase", bound=StrEnum)
Event = TypeVar("Event", bound=StrEnum)


class ImpossibleEvent(AssertionError):
    """An event that its phase does not allow: a bug, here or in a peer.

    A message that is merely late is dropped before it gets this far.
    """


def transition(table: dict[Phase, dict[Event, Phase]], phase: Phase, event: Event) -> Phase:
    try:
        return table[phase][event]
    except KeyError:
        raise ImpossibleEvent(f"{event.name} cannot happen in phase {phase.name}") from None
