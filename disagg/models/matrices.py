"""The names and shapes of a model's matrices, which the loader records as layers ask for them."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class MatrixSpec:
    """One matrix of the whole model, or the same matrix of each of a layer's experts."""

    # The module's name in the checkpoint. For experts: the stacked tensor's, or one with `*` as their index.
    name: str
    outputs: int
    inputs: int
    exact: bool = False  # `--quantization` does not apply to the matrix
    embeds: bool = False  # the matrix is a table whose rows are looked up
    head: bool = False  # the matrix is a table that gives the logits; a tied one also `embeds`
    mapped: bool = False  # the table `embeds` from the checkpoint's files, and is never loaded
    count: int = 1  # the number of experts
    chosen: int = 1  # how many of the `count` experts a token chooses
    replicated: bool = False  # every tensor-parallel rank holds and computes all of the matrix
    tower: bool = False  # the matrix is the vision tower's, which no step of text reads

    @property
    def is_table(self) -> bool:
        return self.embeds or self.head

    @property
    def elements(self) -> int:
        """The number of weights, over all experts."""
        return self.count * self.outputs * self.inputs

    def copies(self, ranks: int) -> int:
        """Returns how many times the whole matrix is held by a worker with that many ranks."""
        return ranks if self.replicated else 1

    def share_read(self, tokens: float) -> float:
        """Returns the share of the weights that a step of `tokens` tokens is expected to read.

        Experts are taken to be chosen uniformly. The few rows that an embedding looks up count as none.
        """
        if self.tower or (self.embeds and not self.head):
            return 0.0
        return 1 - math.pow(1 - self.chosen / self.count, tokens)
