"""Pulls the pixels of the images that running sequences must compute next, and have no embeddings for."""

import itertools

from disagg.peer.actions import Action, PullPixels
from disagg.peer.phases import Phase
from disagg.protocol.images import Image, Pixels
from disagg.protocol.messages import AwaitingPixels, FromPeer
from disagg.worker.engine.embeddings import Embeddings
from disagg.worker.engine.images import SeqImages
from disagg.worker.engine.scheduler import Scheduler
from disagg.worker.engine.sequence import Sequence

# An order fails once its pulls have failed for this long. By then the router has cancelled the requests of a
# front end that is dead or frozen.
PIXELS_PATIENCE = 15.0
_RETRY_SECONDS = 0.2
_SLOW_SECONDS = 0.5  # the router is told of a wait for pixels that lasts this long
# A pull ends with the image that brings it to this many tokens, so that the tower can begin.
_PULL_TOKENS = 256


class PixelPulls:
    """A worker's pulls of pixels.

    Each sequence has its own pulls, one at a time, so a dead front end delays no other front end's requests.
    """

    def __init__(
        self, scheduler: Scheduler, embeddings: Embeddings, outbox: list[FromPeer], actions: list[Action]
    ) -> None:
        self._scheduler, self._embeddings = scheduler, embeddings
        self._outbox, self._actions = outbox, actions
        self._ids = itertools.count()
        # By the pull's id: its sequence, and the images' names.
        self.open: dict[int, tuple[Sequence, list[bytes]]] = {}

    def advance(self, now: float) -> None:
        """Starts the pulls that have become necessary, and drops the pixels that no longer are."""
        for seq, images in self._embeddings.claimants():
            missing = self._missing(images.after(seq.scheduled))
            images.pixels = {name: pixels for name, pixels in images.pixels.items() if name in missing}
            wanted = {name: count for name, count in missing.items() if name not in images.pixels}
            if not wanted:
                images.wanted_since = None
                continue
            if images.wanted_since is None:
                images.wanted_since = now
            if not images.pulling and now >= images.retry_at:
                self._start(seq, images, wanted)
            stalled = now - images.wanted_since > _SLOW_SECONDS and not images.pixels
            if stalled and images.reported_at != seq.computed:
                images.reported_at = seq.computed
                self._outbox.append(AwaitingPixels(seq.ticket))

    def _missing(self, ahead: list[Image]) -> dict[bytes, int]:
        """Returns the number of tokens of each image in `ahead` that lacks embeddings, by name.

        Only the first images count: as many as the runner could keep at once.
        """
        counts: dict[bytes, int] = {}
        room = self._embeddings.tower.capacity
        for image in ahead:
            if image.digest not in counts:
                if (room := room - image.count) < 0:
                    break
                counts[image.digest] = image.count
        return {name: count for name, count in counts.items() if name not in self._embeddings}

    def _start(self, seq: Sequence, images: SeqImages, wanted: dict[bytes, int]) -> None:
        before = itertools.accumulate(wanted.values(), initial=0)
        names = [name for name, tokens in zip(wanted, before, strict=False) if tokens < _PULL_TOKENS]
        pull = PullPixels(next(self._ids), images.source, [images.digests[name] for name in names])
        self.open[pull.id], images.pulling = (seq, names), True
        self._actions.append(pull)

    def ended(self, pull: int, result: list[Pixels] | str, now: float) -> None:
        """Takes a pull's pixels, or the reason why it failed."""
        seq, names = self.open.pop(pull)
        images = seq.images
        assert images
        images.pulling = False
        if seq.phase is not Phase.RUNNING or seq.scheduled >= images.end:
            return
        if not isinstance(result, str):
            images.pixels.update(zip(names, result, strict=True))
            images.wanted_since = None
            return
        images.retry_at = now + _RETRY_SECONDS
        if images.wanted_since is not None and now - images.wanted_since >= PIXELS_PATIENCE:
            self._scheduler.refuse(seq, f"its images cannot be pulled: {result}", invalid=False)

    def check(self, known: set[Sequence]) -> None:
        """Asserts the invariants of the pulls, and of the pixels that the `known` sequences hold."""
        pulling = [seq for seq, _ in self.open.values()]
        for seq in {*known, *pulling}:
            if images := seq.images:
                assert pulling.count(seq) == images.pulling, "a sequence waits for a pull that will never end"
                needs = hasattr(seq, "allocation") and seq.scheduled < images.end
                assert needs or not images.pixels, "a sequence holds pixels that it will not use"
                held = {image.digest: image.count for image in images.images if image.digest in images.pixels}
                assert sum(held.values()) <= self._embeddings.tower.capacity, (
                    "pixels are pulled too far ahead"
                )
