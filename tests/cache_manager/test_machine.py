"""Every operation, in any order, on two managers with real tensors, against plain lists."""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from cache_manager import (
    CacheError,
    Groups,
    InvalidHandle,
    LeaseLost,
    OutOfPages,
    page_digests,
    window_digest,
)
from tests.cache_manager.engine import Engine, reference

# Few distinct prefixes, so that hits, duplicates and divergence are common.
STEMS = [[0] * 12, [0] * 4 + [1] * 8, [1] * 12]
SALTS = ["", "", "", "other"]


@dataclass(eq=False)
class Sequence:
    side: int
    allocation: object
    tokens: list
    salt: str
    computed: int
    reserved: int = 0
    lease: object = None  # until the commit
    handle: object = None
    received: int = 0  # the number of tokens that it was received with


@dataclass(eq=False)
class Lease:
    side: int
    source: Sequence
    handles: list
    deadline: float
    live: bool = True


@dataclass
class Side:
    engine: Engine
    held: list = field(default_factory=list)
    announced: Counter = field(default_factory=Counter)


class Model:
    """Each operation draws its arguments from `rng`, and is skipped if it has nothing to act on."""

    def __init__(self, rng, kind, seen):
        hybrid = "hybrid" in kind
        self.windows = rng.choice([[1], [3], [4], [2, 5]]) if "windows" in kind else []
        self.anywhere = kind == "dense"  # any cached page can be resumed from
        self.hybrid, self.seen, self.size = hybrid, seen, rng.choice([1, 2, 4, 4])
        packed = self.size > 1 and rng.random() < 0.5
        self.sides = []
        for _ in range(2):
            pages, slots = rng.choice([12, 40, 64, 64]) // self.size, hybrid * rng.choice([1, 4, 8, 8])
            budget = rng.choice([None, None, 1])
            options = {"packed": packed, "max_snapshots": budget, "record_events": True}
            if self.windows:
                options["max_chunk"] = chunk = rng.choice([2, 5, 12])
                fewest = {each: Groups(self.size).peak_pages(each, chunk) for each in self.windows}
                options["windows"] = {each: count * rng.choice([1, 3, 8]) for each, count in fewest.items()}
            engine = Engine(pages, self.size, slots, **options)
            self.sides.append(Side(engine))
        self.sequences, self.leases, self.now = [], [], 0

    def engine(self, item):
        return self.sides[item.side].engine

    @contextmanager
    def all_or_nothing(self, side, length=0):
        manager = self.sides[side].engine.manager

        def everything():
            mine = [s.allocation for s in self.sequences if s.side == side]
            cache = [manager.match(stem) for stem in STEMS]
            return manager.blocks_in_use, cache, [(a.pages, a.slot, a.windows_between(0, 99)) for a in mine]

        before = everything()
        try:
            yield
        except OutOfPages:
            self.seen["refusal"] += 1
            assert everything() == before
            # With nothing else held, only a sequence that is larger than the pool may be refused.
            assert not manager.empty() or length > manager.num_pages * self.size

    def step(self, name, rng):
        sequences = [s for s in self.sequences if (s.lease is not None) == (name in PULLS)]
        if name in ON_SEQUENCES or name in PULLS:
            subjects = self.sequences if name in ("release", "extend") else sequences
        else:
            subjects = self.leases[-2:] if name in ON_LEASES else [0, 0, 1]
        if subjects:
            getattr(self, name)(rng.choice(subjects), rng)
        if rng.random() < 0.2:
            self.hold_copies(rng.randint(0, 1), rng)
        # Left to chance, the pools would stay full, and little but refusals would be tested.
        live = [lease for lease in self.leases if lease.live]
        if len(live) > 2:
            self.acknowledge(live[0], rng)
        if len(self.sequences) > 4:
            self.release(rng.choice(self.sequences), rng)

    def acquire(self, side, rng):
        tokens = rng.choice(STEMS)[: rng.choice([0, 2, 4, 5, 7, 8, 9, 10])] + [
            rng.randint(0, 2)
        ] * rng.randint(0, 2)
        salt, reuse, logits = rng.choice(SALTS), rng.random() < 0.8, rng.random() < 0.7
        manager = self.sides[side].engine.manager
        hit = manager.match(tokens, salt=salt, need_logits=logits) * reuse
        assert hit <= max(0, len(tokens) - logits)
        with self.all_or_nothing(side):
            allocation = manager.acquire(tokens, salt=salt, reuse=reuse, need_logits=logits)
            self.sequences.append(Sequence(side, allocation, tokens, salt, hit))
            self.seen["hit"] += hit > 0
            if len(tokens) % 3 == 0:
                allocation.snapshot_at([len(tokens) // 2] * (len(tokens) % 2))
            if rng.random() < 0.7:
                self.compute(self.sequences[-1], rng)

    def compute(self, s, rng):
        stops = [
            len(s.tokens),
            s.allocation.next_snapshot or s.computed,
            rng.randint(s.computed, len(s.tokens)),
        ]
        end = rng.choice(stops)
        with self.all_or_nothing(s.side):
            s.allocation.slide_windows(end)
            s.computed = end
        self.engine(s).compute(s.allocation, s.computed)
        if rng.random() < 0.5:
            self.publish(s, rng)

    def publish(self, s, rng):
        s.allocation.publish(snapshot=rng.random() < 0.8)
        if self.anywhere:
            found = self.engine(s).manager.match(s.tokens, salt=s.salt, need_logits=False)
            assert found >= s.computed // self.size * self.size

    def extend(self, s, rng):
        tokens = [rng.randint(0, 1)] * rng.randint(0, 3)
        before = s.allocation.pages, s.allocation.slot
        with self.all_or_nothing(s.side):
            s.allocation.extend(tokens)
            s.tokens = s.tokens + tokens
        if len(tokens) <= s.reserved:
            assert (s.allocation.pages, s.allocation.slot) == before
            assert s.allocation.tokens[len(s.tokens) - len(tokens) :] == tokens
        s.reserved = max(0, s.reserved - len(tokens))

    def reserve(self, s, rng):
        n = rng.randint(0, 3)
        with self.all_or_nothing(s.side):
            s.allocation.reserve(n)
            s.reserved = max(s.reserved, n)

    def computed_after_cut(self, s, end):
        groups = self.engine(s).manager.groups
        held = s.allocation.windows_between(0, end)
        left = any(
            len(pages) < len(groups.window_pages(w, end)) for w, pages in zip(self.windows, held, strict=True)
        )
        left |= bool(self.windows) and not end
        if (self.hybrid or left) and end < s.computed:
            found = self.engine(s).manager.match(s.tokens[:end], salt=s.salt, need_logits=False)
            self.seen["fallback"] += found > 0
            return found
        return min(end, s.computed)

    def pop(self, s, rng):
        end = max(0, len(s.tokens) - rng.randint(0, 5))
        computed = self.computed_after_cut(s, end)
        with self.all_or_nothing(s.side):
            s.allocation.pop_n(len(s.tokens) - end)
            s.tokens, s.computed, s.reserved = s.tokens[:end], computed, 0

    def fork(self, s, rng):
        end = rng.choice([len(s.tokens), rng.randint(0, len(s.tokens))])
        computed = self.computed_after_cut(s, end)
        with self.all_or_nothing(s.side):
            self.sequences.append(Sequence(s.side, s.allocation.fork(end), s.tokens[:end], s.salt, computed))

    def release(self, s, rng):
        s.allocation.release()
        s.allocation.release()
        self.sequences.remove(s)

    def export(self, s, rng):
        partial, deadline = rng.random() < 0.5, self.now + rng.randint(1, 3)
        with self.all_or_nothing(s.side):
            handle = s.allocation.export(partial=partial, deadline=deadline)
            assert list(handle.tokens) == s.tokens[: s.computed - partial * (s.computed % self.size)]
            self.leases.append(Lease(s.side, s, [handle], deadline))
        if partial and self.leases and rng.random() < 0.5:
            self.receive(self.leases[-1], rng)
            self.export_more(self.leases[-1], rng)

    def export_more(self, lease, rng):
        s, last = lease.source, lease.handles[-1]
        if s not in self.sequences:
            return
        if rng.random() < 0.7:
            self.compute(s, rng)
        partial = rng.random() < 0.4
        with self.all_or_nothing(s.side):
            try:
                handle = s.allocation.export(partial=partial, extending=rng.choice(lease.handles))
            except LeaseLost:
                assert not lease.live
            except InvalidHandle:
                kept = s.allocation.pages[: s.computed // self.size][: len(last.pages)]
                assert not last.can_grow or tuple(kept) != last.pages
            else:
                assert lease.live
                assert handle.lease == last.lease
                lease.handles.append(handle)

    def receive(self, lease, rng):
        side, handle = 1 - lease.side, rng.choice(lease.handles)
        tokens = list(handle.tokens)
        if lease.source.tokens[: len(tokens)] == tokens and rng.random() < 0.8:
            tokens = lease.source.tokens
        with self.all_or_nothing(side, len(tokens)):
            allocation = self.sides[side].engine.manager.receive(handle, tokens)
            s = Sequence(
                side, allocation, tokens, handle.salt, allocation.num_computed, 0, lease, handle, len(tokens)
            )
            self.sequences.append(s)
            self.seen["skip"] += len(allocation.page_map) < len(handle.pages)
            self.transfer(s)

    def transfer(self, s):
        self.sync(s.lease.side)
        self.engine(s).pull(self.engine(s.lease), s.allocation)

    def follow(self, s, rng):
        handle = s.lease.handles[-1]
        try:
            s.allocation.follow(handle)
        except InvalidHandle:
            ends_early = not self.anywhere and len(handle.tokens) < len(s.tokens) - 1
            ends_late = self.windows and len(handle.tokens) > s.received
            assert ends_early or ends_late or s.tokens[: len(handle.tokens)] != list(handle.tokens)
        else:
            self.seen["follow"] += handle != s.handle
            s.handle = handle
            self.transfer(s)

    def commit(self, s, rng):
        self.follow(s, rng)
        if (self.hybrid and s.handle.slot is None) or (self.windows and not s.handle.window_pages):
            with pytest.raises(CacheError, match="state"):
                s.allocation.commit()
        elif self.acknowledge(s.lease, rng):
            s.allocation.commit()
            s.computed, s.lease = max(s.computed, len(s.handle.tokens)), None
            self.seen["commit"] += 1
        else:
            self.release(s, rng)

    def acknowledge(self, lease, rng):
        handle, live = rng.choice(lease.handles), lease.live
        assert not self.sides[1 - lease.side].engine.manager.acknowledge(handle)
        assert self.engine(lease).manager.acknowledge(rng.choice([handle, handle.lease])) == live
        lease.live = False
        return live

    def renew(self, lease, rng):
        lease.deadline = self.now + 3
        assert self.engine(lease).manager.renew(lease.handles[0], lease.deadline) == lease.live

    def expire(self, side, rng):
        self.now += 1
        due = [x for x in self.leases if x.side == side and x.live and x.deadline <= self.now]
        assert self.sides[side].engine.manager.expire(self.now) == [x.handles[0].lease for x in due]
        for lease in due:
            lease.live = False

    def hold_copies(self, side, rng):
        engine = self.sides[side].engine
        copies = engine.manager.take_copies(hold=True)
        engine.pool.copy(*copies.by_group)
        if copies:
            self.sides[side].held.append(copies)
            self.seen["held"] += 1

    def release_copies(self, side, rng):
        if self.sides[side].held:
            rng.choice(self.sides[side].held[-2:]).release()

    def sync(self, side, rng=None):
        """Apply the copies, after which everything on this side must read back."""
        engine = self.sides[side].engine
        engine.apply_copies()
        for s in self.sequences:
            if s.side == side:
                engine.assert_right(s.allocation)
        for lease in self.leases:
            if lease.side == side and lease.live:
                h = lease.handles[-1]
                assert engine.read(h.pages, h.slot, len(h.tokens), h.window_pages) == reference(h.tokens)

    def verify(self):
        for s in self.sequences:
            assert (s.allocation.tokens, s.allocation.num_computed) == (s.tokens, s.computed)
            if s.allocation.settled:
                self.engine(s).assert_right(s.allocation)
        for side in self.sides:
            manager = side.engine.manager
            manager.check()
            for event in manager.take_events():
                side.announced[event.digest, event.snapshot] += 1 if event.stored else -1
                assert side.announced[event.digest, event.snapshot] >= 0
            for stem in STEMS:
                hit = manager.match(stem, need_logits=False) // self.size
                digests = page_digests(stem, self.size)
                pages = sum(side.announced[digest, False] for digest in digests)
                assert pages == hit if self.anywhere else pages >= hit
                if not self.hybrid:

                    def has_page(window, number, side=side, digests=digests):
                        return side.announced[window_digest(digests[number], window), False]

                    assert manager.groups.usable_prefix(pages, None, has_page) == hit * self.size
                assert not (self.hybrid and hit) or side.announced[digests[hit - 1], True]

    def finish(self, rng):
        endings = [s.allocation.release for s in self.sequences]
        endings += [copies.release for side in self.sides for copies in side.held]
        endings += [lambda x=x: self.acknowledge(x, rng) for x in self.leases]
        rng.shuffle(endings)
        self.sequences = []
        for ending in endings:
            ending()
        self.verify()
        for side in self.sides:
            manager = side.engine.manager
            assert manager.empty()
            assert not manager.take_copies()
            # Whatever is cached is right, and leaves room for a sequence that fills the pool.
            tokens = rng.choice(STEMS)[: rng.randint(1, 12)]
            side.engine.serve(tokens, [2] * (manager.num_pages * self.size - len(tokens)))


ON_SEQUENCES = ["compute"] * 4 + ["publish", "reserve"] + ["extend", "pop", "fork", "export"] * 2
ON_SEQUENCES += ["release"] * 2
ON_LEASES = ["export_more", "export_more", "receive", "receive", "acknowledge", "renew"]
PULLS = ["follow", "commit", "commit"]
OPERATIONS = ON_SEQUENCES + ON_LEASES + PULLS
OPERATIONS += ["acquire"] * 3 + ["expire", "release_copies", "release_copies", "sync"]
SEEDS = st.integers(0, 2**32)
each_kind = pytest.mark.parametrize("kind", ["dense", "hybrid", "windows", "hybrid with windows"])


@each_kind
def test_state_machine(kind):
    class Machine(RuleBasedStateMachine):
        model = None

        @initialize(seed=SEEDS)
        def start(self, seed):
            self.rng = random.Random(seed)
            self.model = Model(self.rng, kind, Counter())

        @rule(operation=st.sampled_from(OPERATIONS), seed=SEEDS)
        def operate(self, operation, seed):
            self.model.step(operation, random.Random(seed))

        @invariant()
        def agrees_with_the_lists(self):
            self.model.verify()

        def teardown(self):
            if self.model:
                self.model.finish(self.rng)

    options = {"deadline": None, "derandomize": True, "database": None, "suppress_health_check": HealthCheck}
    run_state_machine_as_test(Machine, settings=settings(max_examples=20, stateful_step_count=80, **options))


@each_kind
def test_long_random_walks(kind):
    """Hypothesis favours short, repetitive runs, which seldom complete a streamed hand-off."""
    seen = Counter()
    for seed in range(20):
        rng = random.Random(seed)
        model = Model(rng, kind, seen)
        for _ in range(250):
            model.step(rng.choice(OPERATIONS), rng)
            model.verify()
        model.finish(rng)
    for event in ["refusal", "hit", "skip", "follow", "commit", "held"] + ["fallback"] * (kind != "dense"):
        assert seen[event] >= 10, seen
