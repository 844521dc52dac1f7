"""Tracks which image embeddings the runner keeps, and plans the tower's work.

The records describe the runner as it will be when every launched step has ended. Steps run in order, so a
step may drop embeddings that an earlier step still reads.

A running sequence claims the images that it has yet to compute. An older sequence's claim is stronger, and
within a prompt an earlier image's. Room is made by dropping unclaimed embeddings, the least recently used
first. If a sequence cannot advance without an image, embeddings with weaker claims may be dropped too. So the
oldest sequence always advances, however many image tokens its prompt has.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from disagg.peer.phases import Phase
from disagg.protocol.costs import Costs
from disagg.protocol.images import MAX_BEGUN_IMAGES, Image, TowerInfo, TowerWork
from disagg.protocol.messages import Age
from disagg.protocol.peers import WorkerInfo
from disagg.protocol.tower_costs import TowerCosts
from disagg.worker.engine.images import SeqImages
from disagg.worker.engine.plan import Plan
from disagg.worker.engine.sequence import Sequence

Claim = tuple[Age, int, int]  # the sequence's age and id, and the image's position; the lowest wins
_NO_TOWER = TowerInfo(passes=1, capacity=0)


@dataclass(slots=True)
class _Entry:
    tokens: int
    stages: int = 0  # how many of the tower's stages have been planned


class Embeddings:
    """The images that the runner keeps, finished or begun. `running` is the scheduler's queue."""

    def __init__(self, info: WorkerInfo, costs: Costs, running: list[Sequence]) -> None:
        self.tower = info.tower or _NO_TOWER
        self.costs = TowerCosts.guess(costs, self.tower)
        self.longest_work = 0.0  # the most seconds of tower work that one prompt has had in a step
        self._alignment, self._running = info.chunk_alignment, running
        self._entries: dict[bytes, _Entry] = {}  # by name, the least recently used first
        self._begun: dict[bytes, None] = {}  # the entries with stages left
        self._free = self.tower.capacity

    def __contains__(self, name: bytes) -> bool:
        return name in self._entries

    @property
    def empty(self) -> bool:
        return not self._entries

    def claimants(self) -> Iterator[tuple[Sequence, SeqImages]]:
        """Yields the running sequences that have image tokens left to compute, oldest first."""
        for seq in self._running if self.tower.capacity else ():
            if seq.images and seq.phase is Phase.RUNNING and seq.scheduled < seq.images.end:
                yield seq, seq.images

    def encode(self, plan: Plan, seq: Sequence, end: int, seconds: float, *, insist: bool) -> float:
        """Adds the tower's work on a sequence's next images up to position `end`, and returns its seconds.

        It stops at the first image that lacks pixels, room or time. With `insist`, one stage is added even if
        it takes longer than `seconds`.
        """
        assert seq.images
        spent = 0.0
        for image in seq.images.between(seq.scheduled, end):
            name, entry = image.digest, self._entries.get(image.digest)
            first, last = entry.stages if entry else 0, self.tower.stages(image.count)
            if first == last:
                continue
            stages = max(self._affordable(image.count, first, seconds - spent), int(insist and not spent))
            if not stages:
                break
            pixels = None
            if entry is None:
                if name not in seq.images.pixels or not self._make_room(plan, seq, image):
                    break
                pixels = seq.images.pixels.pop(name)
                entry = self._entries[name] = _Entry(image.count)
                self._begun[name] = None
                self._free -= image.count
            entry.stages += stages
            pieces = list(self.tower.pieces(image.count, first, entry.stages))
            plan.step.tower.append(TowerWork(name, first, entry.stages, pixels, seq.adapter_slot))
            plan.tower_pieces += pieces
            self._use(plan, name)
            spent += self.costs.seconds(pieces)
            if entry.stages < last:
                break
            del self._begun[name]
        self.longest_work = max(self.longest_work, spent)
        return spent

    def _affordable(self, tokens: int, first: int, seconds: float) -> int:
        """Returns how many stages of an image, from `first` on, take at most `seconds`."""
        stages = 0
        for piece in self.tower.pieces(tokens, first):
            whole = self.costs.seconds([piece])
            if whole > seconds:
                band_seconds = self.tower.band * self.costs.token(piece)
                return stages + math.floor(max(0, seconds - self.costs.piece) / band_seconds)
            stages += self.tower.bands(piece.tokens)
            seconds -= whole
        return stages

    def ready_until(self, seq: Sequence, end: int) -> int:
        """Returns the position, up to `end`, of a sequence's first token that lacks its embedding."""
        for image in seq.images.between(seq.scheduled, end) if seq.images else ():
            if image.digest not in self._entries or image.digest in self._begun:
                return max(image.start, seq.scheduled)
        return end

    def read(self, plan: Plan, seq: Sequence, end: int) -> None:
        """Notes that a step computes a sequence's next tokens up to `end`, and so reads their embeddings."""
        assert seq.images
        for image in seq.images.between(seq.scheduled, end):
            self._use(plan, image.digest)
        if end >= seq.images.end:
            seq.images.release()

    def drop_abandoned(self, plan: Plan) -> None:
        """Drops the unfinished images that no sequence claims, since their activations take much memory."""
        if self._begun:
            claims = self._claims()
            for name in [name for name in self._begun if name not in claims and name not in plan.images]:
                self._drop(plan, name)

    def drop_all(self, plan: Plan) -> None:
        for name in list(self._entries):
            self._drop(plan, name)

    def _use(self, plan: Plan, name: bytes) -> None:
        self._entries[name] = self._entries.pop(name)
        plan.images.add(name)

    def _claims(self) -> dict[bytes, Claim]:
        """Returns the strongest claim on each name."""
        claims: dict[bytes, Claim] = {}
        for seq, images in self.claimants():
            for image in images.after(seq.scheduled):
                claim = seq.age, seq.id, image.start
                claims[image.digest] = min(claim, claims.get(image.digest, claim))
        return claims

    def _make_room(self, plan: Plan, seq: Sequence, image: Image) -> bool:
        """Drops entries until an image can be begun, and returns whether it can. If not, none is dropped."""
        crowded = len(self._begun) >= MAX_BEGUN_IMAGES
        if self._free >= image.count and not crowded:
            return True
        victims = self._victims(plan, seq, image)
        unfinished = [name for name in victims if name in self._begun]
        available = self._free + sum(self._entries[name].tokens for name in victims)
        if available < image.count or (crowded and not unfinished):
            return False
        if crowded:
            victims.remove(unfinished[0])
            self._drop(plan, unfinished[0])
        for name in victims:
            if self._free < image.count:
                self._drop(plan, name)
        return True

    def _victims(self, plan: Plan, seq: Sequence, image: Image) -> list[bytes]:
        """Returns the entries that may be dropped for an image, in the order in which they should be."""
        claims = self._claims()
        idle = [name for name in self._entries if name not in plan.images]
        victims = [name for name in idle if name not in claims]
        end_of_smallest_chunk = seq.scheduled - seq.scheduled % self._alignment + self._alignment
        if image.start < end_of_smallest_chunk:
            own = seq.age, seq.id, image.start
            later = [name for name in idle if claims.get(name, own) > own]
            victims += sorted(later, key=claims.__getitem__, reverse=True)
        return victims

    def _drop(self, plan: Plan, name: bytes) -> None:
        self._free += self._entries.pop(name).tokens
        self._begun.pop(name, None)
        plan.step.dropped_images.append(name)

    def check(self) -> None:
        """Asserts that the entries fit the runner's capacity, and agree with `_free` and `_begun`."""
        entries, tower = self._entries, self.tower
        assert self._free >= 0, "the runner keeps more embeddings than fit"
        assert self._free + sum(entry.tokens for entry in entries.values()) == tower.capacity
        for name, entry in entries.items():
            assert 0 < entry.stages <= tower.stages(entry.tokens)
            assert (name in self._begun) == (entry.stages < tower.stages(entry.tokens))
        assert self._begun.keys() <= entries.keys()
        assert len(self._begun) <= MAX_BEGUN_IMAGES, "too many images are begun"
