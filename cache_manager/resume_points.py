"""`ResumePoints`: the positions in a sequence at which a later sequence is likely to resume."""

from dataclasses import dataclass


@dataclass(slots=True)
class ResumePoints:
    """The positions that should get a snapshot and keep their windows cached. A 0 stands for none."""

    junction: int = 0  # where the prompt diverges from a cached prompt
    prompt_snapshot: int = 0  # the last position in the prompt at which a snapshot may be taken
    marks: tuple[int, ...] | None = None  # the positions given to `snapshot_at`, if it was called

    @property
    def positions(self) -> tuple[int, ...]:
        return self.junction, self.prompt_snapshot, *(self.marks or ())

    def first_after(self, start: int, end: int) -> int | None:
        """Returns the first position after `start` and up to `end`, or None if there is none."""
        positions = self.positions
        if start >= max(positions):
            return None
        return min((at for at in positions if start < at <= end), default=None)

    def is_junction(self, position: int) -> bool:
        """Returns whether prompts have diverged at this position, or are expected to."""
        return position == self.junction or position in (self.marks or ())

    def inherit(self, parent: "ResumePoints") -> None:
        self.junction, self.prompt_snapshot = parent.junction, parent.prompt_snapshot
        self.marks = parent.marks
