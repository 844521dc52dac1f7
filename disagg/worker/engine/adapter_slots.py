"""Decides which adapter each of the runner's slots has, and which waiting sequences can get a slot.

A sequence holds its adapter's slot for as long as it holds memory. A slot that no sequence holds keeps its
adapter until another adapter needs a slot, and the least recently used slot is taken first.

While a sequence waits for a slot, no younger sequence is admitted to the slot with the fewest holders, so
that slot becomes free. All other younger sequences go on being admitted.
"""

from collections.abc import Iterator

from disagg.worker.engine.sequence import Sequence


class AdapterSlots:
    def __init__(self, count: int) -> None:
        # The sequences that hold each slot. Slots count from 1, and the least recently used comes first.
        self.holders: dict[int, dict[Sequence, None]] = {slot: {} for slot in range(1, count + 1)}
        self._slots: dict[str, int] = {}  # by the adapter's digest
        self._to_load: dict[int, str] = {}  # the slots whose adapter no step has loaded yet

    @property
    def adapters(self) -> list[str]:
        return list(self._slots)

    def admissible(self, waiting: list[Sequence]) -> Iterator[Sequence]:
        """Yields the waiting sequences that need no slot, or that could get one after every older one has."""
        idle = [slot for slot, holders in self.holders.items() if not holders]
        promised: set[str] = set()
        closed: set[int] = set()  # the slots that an older sequence needs for another adapter
        draining = False
        for seq in waiting:
            adapter = seq.params.adapter
            if adapter and adapter not in promised:
                if (slot := self._slots.get(adapter)) and slot not in closed:
                    idle = [each for each in idle if each != slot]
                elif idle:
                    closed.add(idle.pop(0))
                else:
                    if not draining and (held := [slot for slot, holders in self.holders.items() if holders]):
                        closed.add(fewest := min(held, key=lambda each: (len(self.holders[each]), each)))
                        promised = {each for each in promised if self._slots.get(each) != fewest}
                    draining = True
                    continue
                promised.add(adapter)
            yield seq

    def first_without(self, waiting: list[Sequence]) -> Sequence | None:
        """Returns the oldest waiting sequence whose adapter has no slot, if every slot is held."""
        if not self.holders or not all(self.holders.values()):
            return None
        return next(
            (seq for seq in waiting if seq.params.adapter and seq.params.adapter not in self._slots), None
        )

    def hold(self, seq: Sequence) -> None:
        """Gives an admissible sequence its adapter's slot."""
        if not (adapter := seq.params.adapter):
            return
        if adapter not in self._slots:
            slot = next(slot for slot, holders in self.holders.items() if not holders)
            self._slots = {digest: each for digest, each in self._slots.items() if each != slot}
            self._slots[adapter], self._to_load[slot] = slot, adapter
        seq.adapter_slot = self._slots[adapter]
        self.holders[seq.adapter_slot][seq] = None

    def release(self, seq: Sequence) -> None:
        if not (slot := seq.adapter_slot):
            return
        seq.adapter_slot = 0
        holders = self.holders[slot] = self.holders.pop(slot)
        del holders[seq]
        if not holders and slot in self._to_load:  # the adapter's bundle may be gone by the next step
            del self._slots[self._to_load.pop(slot)]

    def take_loads(self) -> list[tuple[int, str]]:
        """Returns what the next step must load, as (slot, digest)."""
        loads = list(self._to_load.items())
        self._to_load.clear()
        return loads

    def keep_only(self, adapters: set[str]) -> None:
        """Forgets every adapter that is not in `adapters`, and makes its slot the next to be used.

        No sequence may hold such a slot.
        """
        for adapter in [each for each in self._slots if each not in adapters]:
            slot = self._slots.pop(adapter)
            self.holders = {slot: self.holders[slot]} | self.holders

    def check(self, with_memory: list[Sequence]) -> None:
        """Asserts that exactly the sequences with memory and an adapter hold slots, each its adapter's."""
        users = {seq for seq in with_memory if seq.params.adapter}
        assert users == {seq for holders in self.holders.values() for seq in holders}, "a slot has leaked"
        assert len(set(self._slots.values())) == len(self._slots), "two adapters have one slot"
        for seq in users:
            assert seq.adapter_slot == self._slots[seq.params.adapter], (
                "a sequence has another adapter's slot"
            )
            assert seq in self.holders[seq.adapter_slot]
