"""A simulated worker process: the real session and engine around a fake runner and transport."""

import functools
from dataclasses import dataclass

from disagg.errors import GrammarError
from disagg.peer.actions import Grant, PullPixels, Revoke
from disagg.protocol import wire
from disagg.protocol.costs import Costs
from disagg.protocol.desired import DesiredState
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.images import TowerInfo
from disagg.protocol.link import HEARTBEAT
from disagg.protocol.peers import PoolMap, WorkerInfo
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import Step
from disagg.simulation.host import SimulatedHost
from disagg.worker.engine.engine import Engine
from tests.sim.model import RUBBISH, VOCABULARY, WHOLE, Memory, mask_after
from tests.sim.operator import INVALID

COSTS = Costs(step=0.01, token=0.002, sequence=0.0005, context=1e-5, pair=1e-6)
TOWER_SECONDS = 0.001  # of one pass, for each of an image's tokens
MODEL = ModelIdentity("model", None, {"layer_types": "same"}, tokenizer="same", weights="same")
FINGERPRINT = ("weights", "tokenizer", "layer_types", "kv_dtype", "state_dtype", "page_size")


@dataclass(frozen=True)
class Shape:
    role: str
    num_pages: int = 32
    num_slots: int = 0
    page_size: int = 4
    window_pages: int = 0  # of each of the world's windows; by default `num_pages`
    chunk: int = 8
    max_num_seqs: int = 16
    depth: int = 1
    prefix_caching: bool = True
    kernels: str = "hash"
    isa: str = "avx2"
    two_forms: bool = False  # it says so even in a world of one form
    differs_in: str = ""  # a field of the fingerprint
    other: str = "other"  # its value there
    commit: str | None = None
    speculation: Speculation | None = None
    disk_cells: int = 0  # of a store
    tower: TowerInfo | None = None
    adapter_slots: int = 0
    max_bundle: int = 1000  # it refuses a larger one, as a real worker does an adapter of too high a rank

    @property
    def weights(self):
        return int(self.differs_in == "weights")


@dataclass(eq=False)
class Transfer:
    """Copies one block at a time. It cannot be cancelled, so its writes can land arbitrarily late."""

    id: int
    source: "Worker"
    lease: int
    blocks: list  # (remote, local) pairs that are still to be copied
    copied: int = 0

    def __post_init__(self):
        self.targets = {local for _, local in self.blocks}


class Constraint:
    """Each mask is ready at once, or after a while. The grammar "breaks" fails at its third token."""

    def __init__(self, worker, params):
        self.worker, self.params, self.ready_at = worker, params, {}
        self.closed = False

    def is_free(self, count):
        return False

    def mask(self, tokens, start):
        assert not self.closed
        world = self.worker.world
        if len(tokens) not in self.ready_at:
            delay = world.mask_seconds()
            self.ready_at[len(tokens)] = world.now + delay
            world.after(delay, self.worker.post, lambda: None)
        if world.now < self.ready_at[len(tokens)]:
            return None
        if self.params.structured_outputs.grammar == "breaks" and len(tokens) - start == 2:
            raise GrammarError("too many items")
        self.answer = tokens[start:]
        return mask_after(self.answer)

    def masks_after(self, drafts):
        return [mask_after(self.answer + drafts[:count]) for count in range(1, min(len(drafts), 2) + 1)]

    def expect(self, tokens, start, drafts):
        assert not self.closed

    def close(self):
        self.closed = True


class Worker(SimulatedHost):
    def __init__(self, world, name, shape):
        self.world, self.name, self.shape = world, name, shape
        self.address = world.rng.randbytes(8)
        self.alive, self.frozen = True, False
        windows = dict.fromkeys(world.parts.windows, shape.window_pages or shape.num_pages)
        self.number = len(world.by_address)
        own = {field: shape.other if field == shape.differs_in else "same" for field in FINGERPRINT}
        info = self.describe(
            id=name,
            host="sim",
            pid=self.number,
            transport="sim",
            pool=PoolMap([self.address], [100, 500 * bool(shape.num_slots), *[300] * len(windows)]),
            model=ModelIdentity(
                f"model of {name}",
                shape.commit,
                {"layer_types": own["layer_types"]},
                own["tokenizer"],
                own["weights"],
            ),
            fingerprint={field: own[field] for field in ("kv_dtype", "state_dtype", "page_size")},
            page_size=shape.page_size,
            num_pages=shape.num_pages,
            num_slots=shape.num_slots,
            windows=windows,
        )
        self.memory = Memory(
            info.counts, shape.page_size, shape.weights, world.forms, world.parts, shape.tower
        )
        incarnation = world.rng.getrandbits(62)
        self.manager = info.manager(incarnation=incarnation, prefix_caching=shape.prefix_caching)
        super().__init__(self.make_engine(info), world.rng)
        self.depth = shape.depth
        self.transfers = []
        self.granted = {}  # lease: blocks
        self._unrun = []  # the steps in flight
        self._written = set()  # the blocks that they may write
        self.computed = 0  # tokens
        self.pulled_images = 0
        self.pixel_pulls = set()  # the ids of those in flight
        self.state, self.shelf = DesiredState(), set()
        self.adapter_loads = 0
        self._prepared, self._changing = None, False
        self._halted = False  # it is asleep, or its weights are changing
        self._deferred = []
        self._tick()

    @property
    def now(self):
        return self.world.now

    def describe(self, **common):
        world, shape = self.world, self.shape
        alignment = world.forms.alignment if shape.num_slots else 1
        return WorkerInfo(
            **common,
            role=shape.role,
            kernels=shape.kernels,
            isa=shape.isa,
            max_model_len=4096,
            max_num_seqs=shape.max_num_seqs,
            vocab_size=VOCABULARY,
            chunk=max(shape.chunk, alignment),
            cores=[self.number],
            core_group=world.core_group,
            two_forms=world.forms.two or shape.two_forms,
            chunk_alignment=alignment,
            tower=shape.tower,
            adapter_slots=shape.adapter_slots,
        )

    def make_engine(self, info):
        return Engine(
            info, self.manager, COSTS, lambda params: Constraint(self, params), self.shape.speculation
        )

    def _after(self, delay, work):
        self.world.after(delay, self.post, work)

    def post(self, event):
        """Runs one pass of the worker's loop. A frozen worker keeps its events for later."""
        if self.alive and self.frozen:
            self._deferred.append(event)
        elif self.alive:
            super().post(event)

    def run_session(self):
        if self.alive:
            self.world.check(self.engine)
            super().run_session()
            self.world.check(self.engine)
            if self.session.retired or self.session.refusal:
                self.world.kill(self)

    def thaw(self):
        self.frozen = False
        deferred, self._deferred = self._deferred, []
        self.world.rng.shuffle(deferred)
        for work in deferred:
            self.post(work)

    def transmit(self, frame):
        self.world.to_router(self, frame)

    def _tick(self):
        self._after(max(self.session.next_tick - self.world.now, 1e-6), self._tick)

    # Changes of the desired state.

    def prepare(self, state, sources, done):
        assert not self._changing, "two changes overlap"
        self._changing = True

        def end():
            refusal = None
            for bundle in (each for each in state.bundles if each not in self.shelf):
                if not self.world.exists(bundle, sources):
                    refusal = f"no source has bundle {bundle.digest}"
                elif bundle.nbytes == INVALID or bundle.nbytes > self.shape.max_bundle:
                    refusal = f"bundle {bundle.digest} does not fit the model"
                else:
                    self.shelf.add(bundle)
            if state.needs_every_tensor(self.engine.info.model.weights) and int(state.weights.digest) < WHOLE:
                refusal = "the update lacks a tensor"
            self._prepared, self._changing = None if refusal else state, False
            done(refusal)

        self._after(self.world.prepare_seconds(self), end)

    def apply(self, state, done):
        assert not self._changing, "two changes overlap"
        assert state == self._prepared, "a state is applied that was not prepared"
        self._changing = True
        if (state.weights, state.sleep_level) != (self.state.weights, self.state.sleep_level):
            assert not self.steps, "the weights or the pool change under a step"
            assert not self.transfers, "the weights or the pool change under a pull"
            assert not self.granted, "the weights or the pool change under a lease"
            self._halted = True
        if state.sleep_level:
            self.memory.blocks = {block: self.memory.rubbish() for block in self.memory.blocks}
            self.memory.adapters = {0: ""}
        self.shelf &= set(state.bundles)

        def end():
            if self.state.sleep_level and not state.sleep_level:
                self._move_pool()
            self.memory.overlay = state.weights.digest if state.weights else ""
            self.state, self._changing, self._halted = state, False, bool(state.sleep_level)
            done()

        self._after(self.world.apply_seconds(self), end)

    def _move_pool(self):
        self.address = self.world.rng.randbytes(8)
        self.world.by_address[self.address] = self
        self.engine.info.pool = PoolMap([self.address], self.engine.info.pool.block_bytes)

    # The runner.

    def launch(self, step):
        assert not self._halted, "a step runs on a worker that sleeps or changes its weights"
        step = wire.decode(wire.encode(step), Step)  # as another rank gets it
        self._unrun.append(step)
        self._written = self.memory.written_by(self._unrun)
        self._may_write(self._written, "a step")
        super().launch(step)

    def start_step(self, step):
        drafts = sum(map(len, step.streams.drafts.values()))
        seconds = sum(COSTS.parts(step)) + drafts * (COSTS.token + COSTS.sequence)
        seconds += TOWER_SECONDS * self.memory.tower.tokens(step)
        seconds *= self.world.step_slowdown() / len(self.engine.cores)
        self._after(seconds, functools.partial(self._end_step, step, seconds))

    def _end_step(self, step, seconds):
        if self.world.kills(self, step):
            self.world.kill(self)
            return
        for slot, digest in step.adapter_loads:
            assert 1 <= slot <= self.shape.adapter_slots
            assert digest in {each.digest for each in self.shelf}, "a step loads an adapter that is gone"
            self.adapter_loads += 1
        self.computed += sum(end - start for start, end in self.memory.spans(step))
        outputs = self.memory.run(self._unrun.pop(0))
        self._written = self.memory.written_by(self._unrun)
        self.finish_step(outputs, seconds)

    def step_finished(self):
        assert len(self.memory.sequences) <= self.shape.max_num_seqs, "the runner keeps too many sequences"
        self.world.audit(self)

    def _may_write(self, blocks, who):
        for transfer in self.transfers:
            assert not blocks & transfer.targets, f"{self.name}: {who} writes a block that is under transfer"
        for leased in self.granted.values():
            assert not blocks & leased, f"{self.name}: {who} writes a block that is leased"

    # The transport.

    def perform(self, action):
        match action:
            case Grant(lease, by_group):
                blocks = {(group, number) for group, numbers in enumerate(by_group) for number in numbers}
                assert not blocks & self._written, "a step writes an export"
                self.granted.setdefault(lease, set()).update(blocks)
            case Revoke(lease):
                self.granted.pop(lease, None)
            case PullPixels():
                self.pixel_pulls.add(action.id)
                self.world.after(self.world.pixel_seconds(), self._pull_pixels, action)
        super().perform(action)

    def _pull_pixels(self, pull):
        world = self.world
        frontend = next((each for each in world.frontends if each.session.name == pull.source), None)
        result = [frontend.session.pixels.get(digest) for digest in pull.digests] if frontend else []
        if not frontend or None in result or world.breaks(pull):
            result = "the front end did not send them"
        else:
            self.pulled_images += len(result)

        def end():
            self.pixel_pulls.remove(pull.id)
            self.engine.pixels_pulled(pull.id, result, world.now)

        self._after(0 if frontend else 5, end)

    def start_pull(self, pull):
        assert not self._halted, "a pull writes to a worker that sleeps or changes its weights"
        pairs = enumerate(pull.blocks)
        blocks = [((group, remote), (group, local)) for group, each in pairs for remote, local in each]
        transfer = Transfer(pull.id, self.world.by_address[pull.source.addresses[0]], pull.lease, blocks)
        self._may_write(transfer.targets, "a pull")
        assert not transfer.targets & self._written, "a pull meets a step"
        self.transfers.append(transfer)
        self.world.after(self.world.block_seconds(transfer), self._copy, transfer)

    def _copy(self, transfer):
        """A one-sided read goes on whatever either process does, and checks no lease."""
        world, source = self.world, transfer.source
        if not self.alive:
            return
        assert transfer.blocks, "a pull of nothing"
        if world.stalls(transfer) or (source.alive and source.frozen and not world.one_sided):
            world.after(HEARTBEAT, self._copy, transfer)
            return
        remote, local = transfer.blocks.pop(0)
        leased = remote in source.granted.get(transfer.lease, ())
        error = None if leased or world.one_sided else "the lease does not cover it"
        if not source.alive or world.breaks(transfer):
            error = "the link broke"
        # What is no longer leased may have been recycled, so assume that it has.
        sound = leased and not error
        self.memory.blocks[local] = [entry if sound else RUBBISH for entry in source.memory.blocks[remote]]
        transfer.copied += 1
        if transfer.blocks and not error:
            world.after(world.block_seconds(transfer), self._copy, transfer)
        else:
            self.post(functools.partial(self._end_transfer, transfer, error))

    def _end_transfer(self, transfer, error):
        self.transfers.remove(transfer)
        self.finish_pull(transfer.id, error)
        self.world.audit(self)
