"""What the engine asks of a sample's grammar, banned words and budget for reasoning."""

from typing import Protocol


class Constraint(Protocol):
    """The source of the masks for one sample's draws.

    A constraint's state follows from the sample's tokens, so each worker that gets the sample builds its own.
    An empty mask allows every token.
    """

    def is_free(self, count: int) -> bool:
        """Returns whether any token may follow an answer of up to `count` tokens, whatever those are."""

    def mask(self, tokens: list[int], start: int) -> bytes | None:
        """Returns the mask of the tokens that may follow the answer `tokens[start:]`.

        It returns None while the mask is not ready, and raises `GrammarError` if the grammar fails.
        """

    def masks_after(self, drafts: list[int]) -> list[bytes]:
        """Returns the mask after each draft. Call `mask` first.

        The list ends before the first draft that the constraint rules out, and may end sooner.
        """

    def expect(self, tokens: list[int], start: int, drafts: list[int]) -> None:
        """Announces the next calls of `mask` and `masks_after`, so that a step's masks are made together."""

    def close(self) -> None:
        """Stops the work on masks, once the sequence has ended."""
