"""The host's record of each sequence that a runner keeps, and a step's changes to those records."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from cache_manager import Groups
from disagg.protocol.images import FIRST_IMAGE_TOKEN, Image
from disagg.protocol.step import Growth, SeqInput, SeqOutput, Step
from disagg.runner.sampling.rules import Rules


@dataclass(slots=True, eq=False)
class Resident:
    """A runner's record of a sequence, from its set-up until its release."""

    sequence: int
    index: int  # the sequence's row in the runner's tables
    rules: Rules
    salt: str
    num_prompt: int
    prompt: list[int]  # from the setup's history, so perhaps empty; a request's samples share the list
    # The next two fields stay current only in a runner that calls `take` for every output.
    output: list[int]
    length: int = 0  # how many tokens the cache covers
    slot: int = 0
    sample: int = 0  # the sample that the latest input drew for, and that a stream draws for
    room: int = 0  # how many positions the sequence's page table covers
    images: list[Image] = field(default_factory=list)  # of the prompt
    adapter: int = 0  # the slot of the sequence's adapter; 0 for none

    def take(self, output: SeqOutput) -> None:
        """Records what a step computed and drew."""
        self.length = output.computed
        for choice in output.drawn:
            self.output.append(choice.token)


class Changes(NamedTuple):
    """What a step changes in a runner's tables, before any row runs."""

    ended: list[Resident]  # released, or replaced by a second set-up
    started: list[Resident]  # these may have the indices of `ended`
    page_writes: NDArray[np.int32]  # [2, changes]: places in the flat page tables, and their new pages


class Residents(dict[int, Resident]):
    """A runner's sequences, by id."""

    def __init__(
        self, groups: Groups, vocab_size: int, max_num_seqs: int, max_model_len: int, placeholder: int = 0
    ) -> None:
        """Makes empty records, in which `placeholder` will take the place of each token of an image."""
        super().__init__()
        self._placeholder = placeholder
        self._page_size, self._vocab_size, self._max_model_len = groups.page_size, vocab_size, max_model_len
        self.table_shape = 1 + len(groups.windows), max_num_seqs, groups.pages_for(max_model_len)
        self._free = list(reversed(range(max_num_seqs)))

    def apply(self, step: Step) -> Changes:
        """Releases and sets up a step's sequences, and records their new pages and slots."""
        replaced = [item.sequence for item in step.inputs if item.setup and item.sequence in self]
        ended = [self.pop(sequence) for sequence in dict.fromkeys(step.released + replaced)]
        self._free += [resident.index for resident in ended]
        started = [self._set_up(item) for item in step.inputs if item.setup]
        places: list[int] = []
        pages: list[int] = []
        for growth in step.growth:
            self._grow(growth, places, pages)
        for item in step.inputs:
            self._grow(item, places, pages)
            if item.requests:
                self[item.sequence].sample = item.requests[-1].sample
        return Changes(ended, started, np.array([places, pages], np.int32))

    def in_vocabulary(self, tokens: list[int]) -> list[int]:
        """Returns `tokens` with the placeholder for each token of an image."""
        return [token if token < FIRST_IMAGE_TOKEN else self._placeholder for token in tokens]

    def _set_up(self, item: SeqInput) -> Resident:
        setup = item.setup
        assert setup
        if not self._free:
            raise ValueError(f"a step has more than the {len(self)} sequences that were loaded for")
        if isinstance(setup.params, int):
            sibling, output = self[setup.params], setup.history[:]
            rules, salt, prompt = sibling.rules.for_sibling(output), sibling.salt, sibling.prompt
            images = sibling.images
        else:
            salt, images = setup.params.cache_salt, setup.images
            if images:
                setup = structs.replace(setup, history=self.in_vocabulary(setup.history))
            prompt, output = setup.history[: setup.num_prompt], setup.history[setup.num_prompt :]
            rules = Rules(setup, self._vocab_size)
        resident = Resident(item.sequence, self._free.pop(), rules, salt, setup.num_prompt, prompt, output)
        resident.images, resident.adapter = images, setup.adapter
        self[item.sequence] = resident
        return resident

    def _grow(self, item: SeqInput | Growth, places: list[int], pages: list[int]) -> None:
        """Records a sequence's slot, and adds the changes to its page tables to `places` and `pages`."""
        resident, end, size = self[item.sequence], item.end, self._page_size
        tables, height, width = self.table_shape
        needed = -(-end // size)
        if end > self._max_model_len:
            raise ValueError(
                f"a sequence is longer than the {self._max_model_len} tokens that were loaded for"
            )
        if not 0 <= (needed - len(item.pages)) * size <= resident.room:
            raise ValueError(
                f"{end} tokens do not fit {resident.room // size} pages and {len(item.pages)} more"
            )
        if len(item.windows) != tables - 1:
            raise ValueError(f"a sequence lists {len(item.windows)} windows, and the model has {tables - 1}")
        resident.room, resident.slot = needed * size, item.slot or 0
        last = resident.index * width + needed
        for listed in (item.pages, *item.windows):
            places += range(last - len(listed), last)
            pages += listed
            last += height * width
