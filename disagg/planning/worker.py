"""A simulated worker: the real engine, whose steps and pulls only take time.

While nothing happens, a worker's steps are all alike. So one planned step stands for a *run* of up to `grain`
real steps (see `scale.py`), which ends early if a message comes. A stream draws a real token in each real
step, and the engine gets one simulated token for each `grain` of those.
"""

import contextlib
import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from cache_manager import OutOfPages, PageAllocation
from disagg.peer.actions import StartPull
from disagg.peer.phases import Phase
from disagg.planning.pool import ScaledPool
from disagg.planning.scale import ScaledCosts
from disagg.protocol import messages as m
from disagg.protocol.peers import PoolMap, Role
from disagg.protocol.step import Choice, SeqInput, SeqOutput, Step
from disagg.simulation.engines import fake_info, no_grammars
from disagg.simulation.host import SimulatedHost
from disagg.worker.engine.engine import Engine
from disagg.worker.engine.sequence import Sequence

if TYPE_CHECKING:
    from disagg.planning.simulation import Simulation

VOCAB_SIZE = 1 << 30
END_TOKEN = VOCAB_SIZE - 1
_ANY, _END = Choice(0), Choice(END_TOKEN)
# The time that the engine, the router and a front end take from a CPU worker's cores, for each step and for
# each sequence in it.
_HOST_STEP_SECONDS, _HOST_TOKEN_SECONDS = 0.0012, 0.0001
_RUNS_IN_A_PROMPT = 6  # a prompt takes at least this many runs, so that the router sees its progress
# A prompt gets runs of several steps only after it has been the only prompt for this many steps, because the
# batcher lets short prompts in on every other step.
_STEADY_STEPS = 2


@dataclass
class Record:
    """What became of a request, in real tokens and seconds."""

    sent: float
    prompt: int
    wanted: int  # the length of the request's answer
    computed: int = 0  # the prompt's tokens that no cache had
    drawn: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    gaps: list[float] = field(default_factory=list)
    repeats: list[int] = field(default_factory=list)  # how many times each entry of `gaps` occurred

    def draw(self, count: int, last_at: float, step_seconds: float) -> None:
        """Records `count` tokens from consecutive steps, of which the last arrived at `last_at`."""
        if self.drawn:
            self.gaps += last_at - (count - 1) * step_seconds - self.last_at, step_seconds
            self.repeats += 1, count - 1
        else:
            self.first_at = last_at
        self.drawn, self.last_at = self.drawn + count, last_at


class _Engine(Engine):
    """An engine that notes the messages that may change its next step."""

    disturbed = False  # set when a message other than `Renew` arrives

    def handle(self, message: m.ToEngine, now: float) -> None:
        self.disturbed |= not isinstance(message, m.Renew)
        super().handle(message, now)


@dataclass
class _Run:
    """Consecutive real steps that are alike, for which the engine has planned one step."""

    began: float
    steps: int = 1
    step_seconds: float = 0.0
    chunk: float = 0.0  # the simulated prompt tokens of each step; used only if the run has several steps


def _resumes_answer(seq: Sequence, item: SeqInput) -> bool:
    """Returns whether an input decodes a token of an answer, rather than prefills."""
    return len(item.tokens) == 1 and bool(item.requests) and seq.has_output


class Worker(SimulatedHost):
    """A host that turns its engine's steps and pulls into events in simulated time."""

    engine: _Engine

    def __init__(self, world: "Simulation", number: int, role: Role, pool: ScaledPool) -> None:
        cluster, profile, scale = world.cluster, world.cluster.profile, world.scale
        own = profile.cores
        self._world, self._real_costs = world, profile.prefill if role == "prefill" else profile.decode
        self.costs: ScaledCosts = scale.costs(self._real_costs)
        self.info = info = fake_info(
            role,
            world.model,
            VOCAB_SIZE,
            id=f"{role}-{number}",
            pool=PoolMap([number.to_bytes(4)], pool.block_bytes),
            page_size=scale.page_size,
            num_pages=pool.num_pages,
            num_slots=profile.num_slots,
            windows=pool.windows,
            chunk=scale.tokens(profile.chunk),
            max_num_seqs=profile.max_num_seqs,
            cores=[*range(number * own, (number + 1) * own)],
            core_group="host" * (0 < own * (cluster.prefill + cluster.decode) <= profile.host_cores),
        )
        manager = info.manager(prefix_caching=profile.prefix_caching)
        super().__init__(_Engine(info, manager, self.costs, no_grammars), world.rng)
        self._pulls: deque[StartPull] = deque()
        self._run: _Run | None = None
        self._prompts: list[int] = []  # the sequences that the last step prefilled
        self._steady = 0  # how many steps in a row have repeated `_prompts`, with no message in between

    @property
    def now(self) -> float:
        return self._world.clock

    def remember(self, tokens: list[int], marks: list[int], *, snapshots: bool) -> None:
        """Leaves in the cache what an earlier request with this prompt would have left."""
        manager = self.engine.manager
        with contextlib.suppress(OutOfPages), manager.acquire(tokens) as allocation:
            allocation.snapshot_at(marks)
            while snapshots and (end := allocation.next_snapshot):
                self._slide_to(allocation, end)
                allocation.mark_computed(end)
                allocation.publish()
            self._slide_to(allocation, len(tokens))
            allocation.mark_computed(len(tokens))
            allocation.publish(snapshot=False)
            manager.take_copies()

    def _slide_to(self, allocation: PageAllocation, end: int) -> None:
        """Moves a sequence's windows on, a chunk at a time, until they can be written up to `end`."""
        while self.info.windows:
            allocation.slide_windows(reach := min(end, allocation.num_computed + self.info.chunk))
            if reach == end:
                return
            allocation.mark_computed(reach)
            allocation.publish(snapshot=False)

    def transmit(self, frame: bytes) -> None:
        self._world.to_router(self.receive, frame)

    def receive(self, frame: bytes) -> None:
        self.session.receive(frame, self.now)
        if self.engine.disturbed:
            self.engine.disturbed, self._steady = False, 0
            self._cut_run()
        self.run_session()

    # Steps.

    def start_step(self, step: Step) -> None:
        """Decides how many real steps the planned step stands for, and schedules the end of that run."""
        world, engine, costs = self._world, self.engine, self._real_costs
        grain, plan, prompts = world.scale.grain, engine.oldest_step, []
        streams = [world.record_of(seq.params) for seq in plan.streams]
        for seq, item in zip(plan.inputs, step.inputs, strict=True):
            if _resumes_answer(seq, item):
                streams.append(world.record_of(seq.params))
            else:
                prompts.append((seq, item))
        prefilled = [seq.id for seq, _ in prompts]
        self._steady, self._prompts = self._steady + 1 if prefilled == self._prompts else 0, prefilled

        steps = min([grain, *(record.wanted - record.drawn for record in streams)]) if plan else 1
        if prompts:
            alone = len(prompts) == 1 and self._steady >= _STEADY_STEPS
            steps = min(steps, self._like_chunks(*prompts[0])) if alone else 1
        self._run = run = _Run(world.now, max(1, steps))

        context = sum(record.prompt + record.drawn for record in streams) + len(streams) * (run.steps // 2)
        seconds = costs.decode(len(streams), context) if plan else 0.0
        for _, item in prompts:
            count = len(item.tokens)
            first, middle = (item.start + count / 2) * grain, (item.start + run.steps * count / 2) * grain
            if count < self.info.chunk:  # a paced chunk keeps its time, and shrinks as the context grows
                position, run.chunk = first, count * costs.prefill_token(first) / costs.prefill_token(middle)
            else:
                position, run.chunk = middle, count
            seconds += costs.sequence + costs.context * (position + count * grain / 2)
            seconds += count * grain * costs.prefill_token(position)
        if engine.cores:
            seconds *= len(self.info.cores) / len(engine.cores)
            seconds += _HOST_STEP_SECONDS + _HOST_TOKEN_SECONDS * len(plan)
        run.step_seconds = seconds
        world.after(run.steps * seconds, partial(self._finish, run))

    @staticmethod
    def _like_chunks(seq: Sequence, item: SeqInput) -> int:
        """Returns the max number of chunks like `item` that one run may prefill.

        A run goes at most halfway to the next snapshot or the prompt's end, and covers at most `1 /
        _RUNS_IN_A_PROMPT` of the prompt.
        """
        left = (seq.allocation.next_snapshot or len(seq.tokens)) - item.start
        return min(left // 2, len(seq.tokens) // _RUNS_IN_A_PROMPT) // len(item.tokens)

    def _cut_run(self) -> None:
        """Shortens the current run, so that it ends with the real step that is under way."""
        if (run := self._run) is None or run.steps == 1:
            return
        steps = math.floor((self._world.now - run.began) / run.step_seconds) + 1
        if steps < run.steps:
            run.steps = steps
            end = run.began + steps * run.step_seconds
            self._world.after(max(0.0, end - self._world.now), partial(self._finish, run))

    def _finish(self, run: _Run) -> None:
        if run is not self._run:  # the run was cut short, and has ended already
            return
        self._run = None
        plan = self.engine.oldest_step
        outputs = [self._decoded(seq, run) for seq in plan.streams]
        for seq, item in zip(plan.inputs, plan.step.inputs, strict=True):
            if _resumes_answer(seq, item):
                outputs.append(SeqOutput(item.end, [self._draw(seq, run)]))
            else:
                outputs.append(self._prefilled(seq, item, run))
        self.finish_step(outputs, 0.0)
        self.run_session()

    def _prefilled(self, seq: Sequence, item: SeqInput, run: _Run) -> SeqOutput:
        """Records a prompt's progress in a run, and returns its output, which may go beyond its input."""
        count = max(len(item.tokens), round(run.steps * run.chunk) if run.steps > 1 else 0)
        if count > len(item.tokens):
            try:
                self._slide_to(seq.allocation, item.start + count)
            except OutOfPages:  # the real steps would have had to wait for a window's page too
                count = max(len(item.tokens), seq.allocation.num_computed - item.start)
        self._world.record_of(seq.params).computed += count * self._world.scale.grain
        return SeqOutput(item.end, [self._draw(seq, run)]) if item.requests else SeqOutput(item.start + count)

    def _decoded(self, seq: Sequence, run: _Run) -> SeqOutput:
        """Returns a stream's output: empty if its real tokens do not yet make another simulated token."""
        choice, drawn = self._draw(seq, run), self._world.record_of(seq.params).drawn
        if choice is _ANY and (len(seq.tokens) - seq.num_prompt) * self._world.scale.grain >= drawn:
            return SeqOutput(seq.computed)
        return SeqOutput(seq.scheduled, [choice])

    def _draw(self, seq: Sequence, run: _Run) -> Choice:
        """Delivers the real tokens that a sequence drew in a run, and returns a token for the engine."""
        if seq.phase is Phase.ENDING:
            return _ANY
        record = self._world.record_of(seq.params)
        if record.drawn < record.wanted:
            self._world.deliver(record, run.steps, run.step_seconds)
        return _END if record.drawn == record.wanted else _ANY

    # Pulls.

    def start_pull(self, pull: StartPull) -> None:
        """Queues a pull for the link, which carries one at a time."""
        self._pulls.append(pull)
        if len(self._pulls) == 1:
            self._carry_pull()

    @property
    def pulling(self) -> bool:
        return bool(self._pulls)

    def _carry_pull(self) -> None:
        pull = self._pulls[0]
        nbytes = self.info.pool.nbytes(map(len, pull.blocks))
        self._world.after(nbytes / self._world.cluster.link, self._end_pull)

    def _end_pull(self) -> None:
        self.finish_pull(self._pulls.popleft().id, transport="simulated")
        if self._pulls:
            self._carry_pull()
        self.run_session()
