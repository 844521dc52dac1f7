"""A worker: its ranks, and the engine that decides for them."""

import contextlib
import functools
import gc
import logging
import math
import os
import random
import signal
import socket
import time
from collections.abc import Callable

import msgspec

from disagg import memfd
from disagg.peer.actions import Action, PullPixels, StartPull
from disagg.peer.exchange import when_all_end
from disagg.peer.loop import PeerLoop
from disagg.protocol.costs import Costs
from disagg.protocol.desired import DesiredState
from disagg.protocol.images import Pixels
from disagg.protocol.messages import ExpectGrammars
from disagg.protocol.peers import WorkerInfo
from disagg.protocol.step import SeqOutput, Step
from disagg.router.pixels import PixelPuller
from disagg.settings.specs import WorkerSpec
from disagg.text.grammar.constraints import Constraints
from disagg.worker import affinity, watchdog
from disagg.worker.calibrate import calibrate
from disagg.worker.changes import Changes
from disagg.worker.engine.engine import Engine
from disagg.worker.engine.session import WorkerSession
from disagg.worker.files import ModelFiles
from disagg.worker.followers import Follower, Open
from disagg.worker.rank import Rank, Stepper
from disagg.worker.rank_state import RankState
from disagg.worker.sizing import aligned_chunk, pool_size

log = logging.getLogger(__name__)


class _Note(msgspec.Struct):
    """The digest and step costs that a worker leaves with shared weights, so that the next start is quick."""

    weights: str | None = None
    cores: int = 0
    costs: Costs | None = None


def serve(spec: WorkerSpec, fail: Callable[[str], None]) -> None:
    """Runs a worker until it has been drained, which SIGTERM asks for. `fail` must end the process."""
    with contextlib.closing(Worker(spec, fail)) as worker:
        gc.freeze()  # a full collection over torch's objects would stall every stream
        signal.signal(signal.SIGTERM, lambda *_: worker.leave())
        worker.serve()


class Worker(PeerLoop):
    """A worker's rank 0. Making one loads the model, starts the other ranks and calibrates the costs."""

    def __init__(self, spec: WorkerSpec, fail: Callable[[str], None]) -> None:
        super().__init__()
        with contextlib.ExitStack() as stack:
            stack.callback(self.inbox.close)
            store = memfd.create("disagg ranks")  # a memfd, so that no writable folder is needed
            stack.callback(os.close, store)
            files = ModelFiles(spec)
            self._spec = spec = files.spec
            self._followers = [
                stack.enter_context(contextlib.closing(Follower(spec, index, store, fail)))
                for index in range(1, spec.tp)
            ]
            self._rank = Rank(spec, 0, store)
            shared = self._rank.runner.reloader.packed.shared
            note = msgspec.json.decode((shared and shared.note) or b"{}", type=_Note)
            info = self._open(files, note.weights)
            stack.callback(lambda: self._rank.exchange.endpoint.close())
            own = RankState(spec, self._rank)
            self._changes = Changes(spec, info.model.weights, own, self._followers, self._crashed)
            stack.callback(self._changes.shelf.close)
            self.depth = self._rank.runner.depth
            self._costs: Callable[[], Costs | None] = lambda: None
            self._watchdog = watchdog.Watchdog(self._patience, self._a_rank_is_frozen, fail)
            self._watchdog.start()
            stack.callback(self._watchdog.close)  # closes after the stepper, whose `close` waits for its step
            self._stepper = Stepper(self._rank, self._step_done, self._crashed)
            stack.callback(self._stepper.close)
            manager = info.manager(prefix_caching=spec.options.enable_prefix_caching)
            self._finish: Callable[[list[SeqOutput], float, bool], None]
            constraints = Constraints(
                files.checkpoint, info.vocab_size, lambda: self.inbox.post(lambda: None)
            )
            stack.callback(constraints.close)
            self._constraints = constraints
            costs = note.costs if note.cores == len(info.cores) else None
            costs = costs or calibrate(info, functools.partial(self._time_step, info.cores))
            if shared:
                shared.note = msgspec.json.encode(_Note(info.model.weights, len(info.cores), costs))
            self.engine = Engine(info, manager, costs, constraints, self._rank.runner.speculation)
            self._finish = self._finish_step
            self._costs = lambda: self.engine.costs
            self.close = stack.pop_all().close

    def _open(self, files: ModelFiles, digest: str | None) -> WorkerInfo:
        """Allocates every rank's pool, and returns the description of this worker for the router."""
        spec, rank, runner = self._spec, self._rank, self._rank.runner
        num_pages, num_slots, *window_pages = counts = pool_size(spec, runner, files.config)
        for follower in self._followers:
            follower.send(Open(counts))
        rank.open(*counts)
        pool = rank.exchange.pool
        addresses = pool.addresses + [follower.addresses.get() for follower in self._followers]
        traits = runner.kernels.traits
        has_state = bool(runner.layout.states)  # without state, a chunk may end anywhere
        lends = traits.lends_cores and spec.tp == 1
        return WorkerInfo(
            id=spec.id,
            role=spec.role,
            host=socket.gethostname(),
            pid=os.getpid(),
            kernels=runner.kernels.name,
            isa=runner.kernels.isa,
            transport=rank.exchange.endpoint.transports[0],
            pool=msgspec.structs.replace(pool, addresses=addresses),
            model=files.identity(digest),
            fingerprint=runner.fingerprint | files.fingerprint(),
            runs=[[*runs] for runs in runner.runs],
            base_runs=[[*runs] for runs in runner.base_runs],
            verifies=spec.options.verify_transfers,
            vocab_size=runner.model.vocab_size,
            page_size=spec.options.page_size,
            num_pages=num_pages,
            num_slots=num_slots,
            windows=dict(zip(runner.layout.groups.windows, window_pages, strict=True)),
            max_model_len=runner.max_model_len,
            max_num_seqs=spec.options.max_num_seqs,
            chunk=aligned_chunk(spec) if has_state else spec.chunk,
            cores=affinity.rank_cores(spec, 0),
            core_group=spec.core_group if lends else "",
            invariant=traits.invariant,
            two_forms=traits.two_forms,
            chunk_alignment=traits.chunk_alignment if has_state else 1,
            tower=runner.tower_info,
            adapter_slots=runner.adapter_slots,
            max_lora_rank=spec.options.max_lora_rank,
            dtype=str(runner.kernels.dtype).removeprefix("torch."),
        )

    def serve(self) -> None:
        info, spec = self.engine.info, self._spec
        log.info(
            "ready on %s kernels, with a cache of %s; joining %s", info.kernels, info.cache_size, spec.router
        )
        if not info.invariant:
            log.info(
                "on %s kernels, a request's tokens can change with its batch or a failover", info.kernels
            )
        self.run(WorkerSession(self.engine, self, random.Random(), time.monotonic()), spec.router, spec.key)

    def launch(self, step: Step, cores: list[int] | None = None) -> None:
        self._watchdog.step_began(step)
        for follower in self._followers:
            follower.send(step)
        self._stepper.submit(step, self.engine.cores if cores is None else cores)

    def perform(self, action: Action) -> None:
        if isinstance(action, ExpectGrammars):
            self._constraints.sandbox.start()
            return
        if isinstance(action, PullPixels):
            puller = PixelPuller(self._spec.router, self._spec.key)
            puller.start(action.source, action.digests, functools.partial(self._pixels_pulled, action.id))
            return
        started = self._rank.exchange.perform(action)
        for follower in self._followers:
            started += follower.send(action)
        if isinstance(action, StartPull):
            when_all_end(started, functools.partial(self._pull_ended, action))

    def prepare(self, state: DesiredState, sources: list[str], done: Callable[[str | None], None]) -> None:
        self._changes.prepare(state, sources, lambda refusal: self.inbox.post(lambda: done(refusal)))

    def apply(self, state: DesiredState, done: Callable[[], None]) -> None:
        def applied(addresses: list[bytes]) -> None:
            info = self.engine.info
            info.pool = msgspec.structs.replace(info.pool, addresses=addresses)
            done()

        self._changes.apply(state, lambda addresses: self.inbox.post(lambda: applied(addresses)))

    def bundle_address(self) -> str:
        return self._changes.shelf.address()

    def transmit(self, frame: bytes) -> None:
        # No step can end while a rank is frozen. Send nothing, so the router takes the worker for frozen.
        if not self._a_rank_is_frozen():
            super().transmit(frame)

    def _finish_step(self, outputs: list[SeqOutput], seconds: float, warming_up: bool) -> None:
        # While another step runs, the next must be launched before that one ends, with its masks or without.
        self._constraints.limit_wait(seconds / 2 if self.engine.steps_in_flight > 1 else math.inf)
        self.engine.finish(outputs, None if warming_up else seconds, time.monotonic())

    def _time_step(self, cores: list[int], step: Step) -> float:
        times: list[float] = []
        self._finish = lambda _, seconds, __: times.append(seconds)
        self.launch(step, cores)
        self.inbox.run_next()
        return times[0]

    # Other threads call the methods below.

    def _a_rank_is_frozen(self) -> bool:
        return any(follower.silent for follower in self._followers)

    def _patience(self, step: Step) -> float:
        tower = self.engine.embeddings.longest_work if step.tower else 0.0
        return watchdog.patience(step, self._costs(), on_gpu=bool(self._spec.gpus), tower_seconds=tower)

    def _pixels_pulled(self, pull: int, result: list[Pixels] | str) -> None:
        self.inbox.post(lambda: self.engine.pixels_pulled(pull, result, time.monotonic()))

    def _step_done(self, outputs: list[SeqOutput], seconds: float, warming_up: bool) -> None:
        for follower in self._followers:
            follower.steps_done.acquire()
        self._watchdog.step_ended()
        self.inbox.post(lambda: self._finish(outputs, seconds, warming_up))

    def _crashed(self, error: BaseException) -> None:
        def raise_it() -> None:
            raise error

        self.inbox.post(raise_it)

    def _pull_ended(self, pull: StartPull, error: str | None) -> None:
        transport = "" if error else self._rank.exchange.transport_from(pull.source)
        self.inbox.post(lambda: self.engine.pull_ended(pull.id, error, time.monotonic(), transport))
