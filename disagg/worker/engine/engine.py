"""One worker's logic. Roles do not appear here: orders say when to stop and export."""

import itertools
from collections import Counter, deque

from cache_manager import CacheEvent, Copies, InvalidHandle, KVCacheManager
from disagg.peer.actions import Action
from disagg.peer.phases import Event, Phase
from disagg.peer.pulls import Pulls
from disagg.protocol import messages as m
from disagg.protocol import wire
from disagg.protocol.costs import Costs
from disagg.protocol.images import Pixels
from disagg.protocol.peers import WorkerInfo
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import SeqInput, SeqOutput, Step
from disagg.worker.engine.batching import Batcher
from disagg.worker.engine.drafting import Drafting
from disagg.worker.engine.embeddings import Embeddings
from disagg.worker.engine.exports import Exports
from disagg.worker.engine.images import SeqImages, objection, text_tokens
from disagg.worker.engine.offers import Offers
from disagg.worker.engine.pixel_pulls import PixelPulls
from disagg.worker.engine.plan import Plan, Roster
from disagg.worker.engine.scheduler import Scheduler
from disagg.worker.engine.sequence import Constrain, Drawn, Sample, Sequence, SharedPrompt

# The most tokens in one `Scored`. With many alternatives, a large chunk's would exceed a message's limit.
_SCORED_AT_ONCE = 256
_EVICTIONS_AT_ONCE = 16384  # evicting a large cache in one go would hold up the heartbeats


class Engine:
    """Turns the router's messages and the results of steps and pulls into steps, actions and replies.

    The caller sends what is in `outbox`, performs what is in `actions`, and empties both.
    """

    def __init__(
        self,
        info: WorkerInfo,
        manager: KVCacheManager,
        costs: Costs,
        constrain: Constrain,
        speculation: Speculation | None = None,
    ) -> None:
        self.info = info
        self._constrain = constrain
        self.manager = manager
        self.costs = costs
        self.cores = info.cores
        self.outbox: list[m.FromPeer] = []
        self.actions: list[Action] = []
        self._exports = Exports(manager, self.outbox, self.actions)
        self._pulls = Pulls[Sequence](info, self.outbox, self.actions)
        self._offers = Offers(manager, self._exports, self.outbox)
        self._scheduler = Scheduler(manager, self._exports, self._offers, self.outbox, info)
        self.slots = self._scheduler.slots
        self.clearing = False  # true from a call of `clear` until the new state has been applied
        self.evicting = False  # `clear` waits only for the eviction of the remaining cached prefixes
        self._drafting = Drafting(speculation, self._scheduler)
        self.embeddings = Embeddings(info, costs, self._scheduler.running)
        self._pixel_pulls = PixelPulls(self._scheduler, self.embeddings, self.outbox, self.actions)
        self._batcher = Batcher(self._scheduler, info, self._drafting, self.embeddings)
        self._roster = Roster(info.max_num_seqs, histories=speculation is not None)
        self._budget = m.PrefillBudget(enabled=False, target=None)
        self._launched: deque[tuple[Plan, Copies]] = deque()
        self._ids = itertools.count()
        self._capacity = info.capacity
        self._stale_messages = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._launched)

    @property
    def oldest_step(self) -> Plan:
        """The plan of the step that `finish` ends next."""
        return self._launched[0][0]

    def usage(self) -> m.Usage:
        scheduler, (pages, slots, *windows) = self._scheduler, self.manager.blocks_in_use
        memory = pages, slots, self.manager.num_leases
        queues = len(scheduler.running), len(scheduler.waiting)
        drafts = self._drafting.drafted, self._drafting.accepted
        counts = scheduler.preemptions, self._stale_messages, *drafts, self._offers.unsaved
        return m.Usage(*memory, *queues, *counts, sum(windows))

    def take_events(self) -> list[CacheEvent]:
        return self.manager.take_events()

    def retire(self) -> None:
        """Begins to offer every cached prefix to the stores, before the worker exits."""
        self._offers.add_all()

    # Changes of the desired state.

    def clear(self) -> bool:
        """Drops every sequence, lease, cached prefix and embedding. Returns whether nothing is left.

        Call it again until then, since steps and pulls must end first.
        """
        self.clearing = True
        for seq in (*self._scheduler.running, *self._scheduler.waiting):
            self._scheduler.end(seq)
        for lease in list(self._exports.finished):
            self._exports.revoke(lease)
        if self._launched or self._pulls.open or self._roster.kept or not self.embeddings.empty:
            return False
        self.evicting = self.manager.evict(_EVICTIONS_AT_ONCE) == _EVICTIONS_AT_ONCE
        return not self.evicting

    def keep_adapters(self, adapters: set[str]) -> bool:
        """Forgets every adapter whose digest is not in `adapters`, and returns True.

        Returns False and forgets none if a step or a pull that uses one has yet to end. The router has
        already withdrawn the jobs of those adapters.
        """
        used = {seq.params.adapter for holders in self.slots.holders.values() for seq in holders}
        used.update(adapter for plan, _ in self._launched for _, adapter in plan.step.adapter_loads)
        if used <= adapters:
            self.slots.keep_only(adapters)
        return used <= adapters

    # Messages from the router.

    def handle(self, message: m.ToEngine, now: float) -> None:
        match message:
            case m.Order():
                self._accept(message, now)
            case m.Acknowledge():
                self._exports.acknowledge(message)
            case m.Renew(leases):
                self._exports.renew(leases, now)
            case m.PeerGone(addresses):
                self._pulls.forget(addresses)
            case m.ExpectGrammars():
                self.actions.append(message)
            case m.PrefillBudget():
                self._budget = message
            case m.UseCores(cores):
                self.cores = cores or self.info.cores
            case m.UseStores(enabled):
                self._offers.enable(enabled)
            case _:
                sequences = self._scheduler.find(message.ticket)
                # The router sent the message before it learned that the sequence had ended.
                self._stale_messages += not sequences
                for seq in sequences:
                    self._direct(seq, message, now)

    def _accept(self, order: m.Order, now: float) -> None:
        """Queues an order's sequence. An order that would crash a whole step is failed here instead."""
        images = order.images.images if order.images else []
        text = text_tokens(order.prompt, images) if images else order.prompt
        tokens = [each for each in (text, *order.outputs.values()) if each]
        length = len(order.prompt) + max(map(len, order.outputs.values()))
        if text is None:
            self.outbox.append(m.OrderFailed(order.ticket, "its images do not lie on their tokens"))
        elif any(min(each) < 0 or max(each) >= self.info.vocab_size for each in tokens):
            self.outbox.append(m.OrderFailed(order.ticket, "it has a token outside the vocabulary"))
        elif length > self._capacity and order.stop != "now":
            self.outbox.append(m.OrderFailed(order.ticket, f"its {length} tokens do not fit"))
        elif order.params.adapter and not self.info.adapter_slots:
            self.outbox.append(m.OrderFailed(order.ticket, "it has an adapter, and the worker has no slots"))
        elif images and order.stop != "now" and (reason := objection(images, self.info)):
            self.outbox.append(m.OrderFailed(order.ticket, reason, invalid=True))
        else:
            kind = SharedPrompt if len(order.outputs) > 1 else Sample
            seq = kind(next(self._ids), order, self._constrain, self.info)
            if order.images and images:
                # Like prefixes, embeddings are shared only under one cache salt, and only with prefix
                # caching.
                scope = order.params.cache_salt if self.manager.prefix_caching else seq.id
                seq.images = SeqImages.named(order.images, wire.encode(scope))
            self._scheduler.add(seq)
            if order.stop == "now":
                self._export(seq, now)

    def _direct(self, seq: Sequence, message: m.ToSequence, now: float) -> None:
        match message:
            case m.ExtendSource():
                self._extend(seq, message)
            case m.LeaseStatus(live=True):
                self._confirm(seq)
            case m.LeaseStatus():
                self._scheduler.fail_pull(seq, "the lease had ended")
            case m.StopAndExport() if seq.phase is Phase.WAITING:
                self._export(seq, now)
            case m.StopAndExport():
                seq.on(Event.STOP)
            case m.Cancel(_, samples):
                seq.samples = [sample for sample in seq.samples if sample not in samples]
                if not seq.samples:
                    self._scheduler.end(seq)

    def _extend(self, seq: Sequence, message: m.ExtendSource) -> None:
        seq.on(Event.EXTEND)
        assert seq.inbound
        source = seq.inbound.source
        source.handle = handle = m.extend_handle(source.handle, message.increment)
        source.final = message.outputs is not None
        if message.outputs is not None:
            seq.set_outputs(message.outputs)
        try:
            if seq.phase is not Phase.WAITING_TO_PULL:
                seq.allocation.follow(handle)
        except InvalidHandle as error:
            self._scheduler.fail_pull(seq, str(error))

    def _confirm(self, seq: Sequence) -> None:
        seq.confirm()
        seq.allocation.publish(snapshot=False)
        self._scheduler.start(seq)
        self._after_prefill(seq, drew=False)

    # Other events.

    def pull_ended(self, pull: int, error: str | None, now: float, transport: str = "") -> None:
        seq = self._pulls.ended(pull, transport, now)
        if seq.phase is Phase.RECEIVING and error is not None:
            self._scheduler.fail_pull(seq, error)
        self._scheduler.release_if_at_rest(seq)

    def pixels_pulled(self, pull: int, result: list[Pixels] | str, now: float) -> None:
        """Takes the result of a `PullPixels`: the pixels in the order of its digests, or why it failed."""
        self._pixel_pulls.ended(pull, result, now)

    def tick(self, now: float) -> None:
        self._exports.expire(now)
        self._offers.tick()
        for seq in list(self._scheduler.running):
            if seq.overdue(now):
                self._scheduler.fail_pull(seq, "the transfer timed out")

    def reset(self) -> None:
        """Drops every request and lease when a session with the router ends. The prefix cache stays.

        All peers are forgotten too, since the router will no longer say which of them have died.
        """
        self._offers.enable(False)
        self._pulls.forget()
        for seq in (*self._scheduler.running, *self._scheduler.waiting):
            self._scheduler.end(seq)
        self._exports.free_all()
        self._scheduler.preemptions = self._stale_messages = 0
        self._drafting.drafted = self._drafting.accepted = 0
        self.cores = self.info.cores
        self.outbox.clear()

    # Steps.

    def advance(self, now: float, *, launch: bool) -> Step | None:
        """Starts the exports, offers and pulls that have become possible.

        With `launch`, it also plans the next step and returns it, if there is one.
        """
        scheduler = self._scheduler
        if self.clearing:
            return None if self._launched else self._plan_clearing()
        for seq in self._in_phase(Phase.LEAVING):
            if not seq.steps_in_flight and seq.allocation.settled:
                self._export(seq, now)
        self._offers.advance(now)  # first, or an admission could evict a prefix that has just been freed
        # Only a sequence with no step in flight can be preempted. So when one needs memory, the launched
        # steps must end before the next is planned.
        must_rest = scheduler.blocked or scheduler.wants_a_slot
        waits = not launch or (self._launched and (must_rest or self._batcher.all_need_masks()))
        step = None if waits else self._plan()
        while scheduler.admit(Phase.WAITING_TO_PULL):
            pass
        for seq in self._in_phase(Phase.RECEIVING):
            self._pulls.advance(seq, now)
        self._pixel_pulls.advance(now)
        return step

    def _in_phase(self, phase: Phase) -> list[Sequence]:
        return [seq for seq in self._scheduler.running if seq.phase is phase]

    def _plan(self) -> Step | None:
        scheduler = self._scheduler
        speed = len(self.cores) / len(self.info.cores) if self.info.cores else 1.0
        while True:
            plan = self._batcher.plan(self.costs, self._budget, speed)
            copies = self.manager.take_copies(hold=True)
            if plan or copies or plan.step.tower or plan.step.dropped_images:
                return self._launch(plan, copies)
            if self._launched or not (
                scheduler.blocked and scheduler.evict_for(scheduler.blocked, leases=True)
            ):
                return None

    def _plan_clearing(self) -> Step | None:
        """Returns a step that makes the runner forget its sequences and images, if it has any."""
        if self._pulls.open or (self.embeddings.empty and not self._roster.kept):
            return None
        self.embeddings.drop_all(plan := Plan(1.0))
        return self._launch(plan, self.manager.take_copies(hold=True))

    def _launch(self, plan: Plan, copies: Copies) -> Step:
        self._launched.append((plan, copies))
        self._roster.update(plan, self._scheduler.freed)
        self._scheduler.freed.clear()
        plan.step.copies = copies.by_group if copies else []
        plan.step.adapter_loads = self.slots.take_loads()
        return plan.step

    def finish(self, outputs: list[SeqOutput], seconds: float | None, now: float) -> None:
        """Takes the results of the oldest launched step. Only here do tokens count as computed.

        `seconds` is the step's time, or None if that says nothing about later steps.
        """
        plan, copies = self._launched.popleft()
        copies.release()
        step, scheduler, capacity, ending = plan.step, self._scheduler, self._capacity, Phase.ENDING
        self._drafting.take(plan, outputs)
        seconds = None if step.adapter_loads else seconds
        if step.tower and seconds is not None:
            embeddings, rows = self.embeddings, sum(self.costs.parts(step)) if plan else 0.0
            embeddings.costs = embeddings.costs.updated(plan.tower_pieces, rows, seconds * plan.speed)
        elif plan and seconds is not None:
            self.costs = self.costs.updated(step, self._drafting.learn(plan, outputs, self.costs, seconds))
        for seq, item, output in zip(plan.inputs, step.inputs, outputs[len(plan.streams) :], strict=True):
            self._record(seq, item, output, now)
        drawn: Drawn = []
        for seq, output in zip(plan.streams + plan.inputs, outputs, strict=True):
            seq.steps_in_flight -= 1
            seq.computed = output.computed
            if not seq.steps_in_flight:
                seq.scheduled = output.computed
            seq.take(output.drawn, drawn)
            if seq.phase is ending:
                scheduler.release_if_at_rest(seq)
            elif not seq.samples:
                scheduler.end(seq)
            elif len(seq.tokens) > capacity:
                seq.on(Event.STOP)  # the sequence has outgrown this worker
            elif seq.hands_off or type(seq) is SharedPrompt:
                self._after_prefill(seq, drew=bool(output.drawn))
            elif seq.constraint:
                seq.constraint.expect(seq.tokens, seq.num_prompt, output.drafts)
        if drawn:
            self.outbox.append(m.Tokens(drawn))

    def _record(self, seq: Sequence, item: SeqInput, output: SeqOutput, now: float) -> None:
        """Marks an input's tokens as computed, and offers them to the prefix cache and to a receiver."""
        allocation, page_size, computed = seq.allocation, self.info.page_size, output.computed
        snapshot = computed == allocation.next_snapshot
        allocation.mark_computed(computed)
        filled_a_page = computed // page_size > item.start // page_size
        if snapshot or filled_a_page:
            allocation.publish(snapshot=snapshot)
        if snapshot:
            self._offers.add(seq.tokens, computed, seq.params.cache_salt)
        elif filled_a_page and self.info.windows and not self.info.num_slots:
            # A store gets only the window at a prefix's end. So each prefix that is likely to be resumed is
            # offered by itself, before its window's pages can be evicted.
            for end in allocation.resume_points:
                if item.start < end <= computed:
                    self._offers.add(seq.tokens, end, seq.params.cache_salt)
        # After a stream's last input, release the pages that its sliding windows have left. Otherwise it
        # would hold them until it next needs a page.
        if seq.streaming and self.info.windows:
            allocation.slide_windows(computed)
        if output.scored and seq.samples:
            for first in range(0, len(output.scored), _SCORED_AT_ONCE):
                choices = wire.encode(output.scored[first : first + _SCORED_AT_ONCE])
                self.outbox.append(m.Scored(seq.ticket, item.start + first, choices))
        if (remaining := len(seq.tokens) - computed) > 0 and seq.samples:
            self.outbox.append(m.Progress(seq.ticket, computed, remaining))
            if seq.hands_off and filled_a_page and seq.phase is Phase.RUNNING:
                self._exports.export(seq, allocation, now, final=False)

    def _after_prefill(self, seq: Sequence, *, drew: bool) -> None:
        """Hands off a sequence that could now decode, if its order says so, or else forks a shared prompt."""
        shared = isinstance(seq, SharedPrompt) and seq.allocation.num_computed == len(seq.tokens)
        if seq.hands_off and (drew or shared):
            seq.on(Event.STOP)
        elif shared and seq.phase is Phase.RUNNING:
            assert isinstance(seq, SharedPrompt)
            for sample in seq.samples:
                self._scheduler.add(fork := seq.fork(next(self._ids), sample, self._constrain, self.info))
                self.slots.hold(fork)
                if len(fork.tokens) > self._capacity:
                    fork.on(Event.STOP)
            self._scheduler.end(seq)

    def _export(self, seq: Sequence, now: float) -> None:
        self._exports.export_all(seq, now)
        seq.exported = True
        self._scheduler.end(seq)

    def check(self) -> None:
        """Asserts the invariants. They hold between any two calls of the other methods."""
        scheduler = self._scheduler
        launched = Counter(seq for plan, _ in self._launched for seq in (*plan.streams, *plan.inputs))
        pulled = [seq for seq, _ in self._pulls.open.values()]
        known = {*scheduler.waiting, *scheduler.running, *launched, *pulled}
        for queue in (scheduler.waiting, scheduler.running):
            assert all(a.age <= b.age for a, b in itertools.pairwise(queue)), "a queue is out of order"
        for seq in known:
            waits = seq.phase in (Phase.WAITING, Phase.WAITING_TO_PULL)
            ended = seq.phase in (Phase.ABANDONED, Phase.ENDING)
            assert (seq in scheduler.waiting, seq in scheduler.running) == (waits, not (waits or ended))
            assert bool(seq.samples) != ended, "only a live sequence has samples"
            assert hasattr(seq, "allocation") != waits, "only a waiting sequence lacks memory"
            assert (seq in pulled) == (seq.phase in (Phase.PULLING, Phase.ABANDONED))
            assert seq.steps_in_flight == launched[seq]
            if seq.phase in (Phase.RUNNING, Phase.LEAVING):
                cached = seq.allocation.tokens
                assert seq.inbound is None, "it runs on pages that were never confirmed"
                assert cached == seq.tokens[: len(cached)], "its cache is of other tokens"
                assert seq.allocation.num_computed <= seq.computed <= seq.scheduled <= self._capacity
                assert seq.scheduled <= max(len(seq.tokens), seq.room), "a step writes beyond its pages"
                assert (seq.computed < seq.scheduled) == (seq.steps_in_flight > 0)
            elif not ended:
                assert not seq.steps_in_flight
        growing = sum(seq.outbound is not None for seq in known)
        assert self.manager.num_leases <= len(self._exports.finished) + growing, "nobody will free a lease"
        kept = self._roster.kept.keys() - scheduler.freed
        assert kept == {seq.id for seq in known if seq.resident}, "the runner keeps other sequences"
        if self.info.adapter_slots:
            self.slots.check([seq for seq in known if hasattr(seq, "allocation")])
        self.embeddings.check()
        self._pixel_pulls.check(known)
