"""Decides which cores and GPUs each worker on this host gets."""

import dataclasses
import secrets
from collections import Counter
from dataclasses import dataclass, field

from disagg.errors import DisaggError
from disagg.kernels.traits import traits_of
from disagg.launcher.hardware import Hardware
from disagg.protocol.peers import Role
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec


@dataclass(frozen=True)
class Group:
    """The workers of one role."""

    role: Role
    count: int = 1
    tp: int = 1
    options: EngineOptions = field(default_factory=EngineOptions)

    def __post_init__(self) -> None:
        min_count = int(self.role == "decode")
        if type(self.count) is not int or self.count < min_count:
            raise DisaggError(
                f"the number of {self.role} workers must be {min_count} or more, not {self.count!r}"
            )
        if type(self.tp) is not int or self.tp < 1:
            raise DisaggError(f"{self.role}_tp must be 1 or more, not {self.tp!r}")

    @property
    def can_use_gpus(self) -> bool:
        return traits_of(self.options.kernels, self.options.dtype, gpu=True).on_gpu


def plan(model: str, groups: list[Group], hardware: Hardware) -> list[WorkerSpec]:
    """Returns a spec for each worker of these groups.

    Ranks divide the cores evenly and take the GPUs in order. If there are too few of either, ranks share.
    """
    workers = [(group, index) for group in groups for index in range(group.count)]
    ranks = sum(group.tp for group, _ in workers)
    cores, core_group = hardware.cores, secrets.token_hex(8)
    specs, rank, next_gpu = [], 0, 0
    for group, index in workers:
        first, last = rank * len(cores) // ranks, (rank + group.tp) * len(cores) // ranks
        if ranks > len(cores):
            own = [cores[(rank + i) % len(cores)] for i in range(min(group.tp, len(cores)))]
        else:
            own = cores[first:last]
        rank += group.tp
        cards = hardware.gpus if group.can_use_gpus else []
        if cards and group.tp > len(cards):
            raise DisaggError(f"{group.role}_tp {group.tp} needs as many GPUs, and {len(cards)} are visible")
        gpus = [cards[(next_gpu + i) % len(cards)] for i in range(group.tp)] if cards else []
        next_gpu += len(gpus)
        specs.append(
            WorkerSpec(
                id=f"{group.role}-{index}",
                role=group.role,
                model=model,
                options=group.options,
                tp=group.tp,
                cores=own,
                core_group="" if gpus else core_group,
                gpus=gpus,
            )
        )
    users = Counter(gpu for spec in specs for gpu in spec.gpus)
    on_host = max(1, sum(not spec.gpus for spec in specs))
    copies = len({_weights_of(spec) for spec in specs if not spec.gpus}) or 1
    return [
        dataclasses.replace(
            s,
            gpu_sharers=max((users[gpu] for gpu in s.gpus), default=1),
            host_sharers=on_host,
            host_copies=copies,
        )
        for s in specs
    ]


def _weights_of(spec: WorkerSpec) -> object:
    """Returns a key for a CPU worker's copy of the weights.

    Workers with equal keys share one copy. To share, they must shard and quantize the weights alike.
    """
    options = spec.options
    shares = traits_of(options.kernels, options.dtype, gpu=False).shares_weights
    whole_experts = options.enable_expert_parallel and spec.tp > 1
    return (spec.tp, whole_experts, options.quantization) if shares else spec.id


def fit_default(groups: list[Group], hardware: Hardware) -> tuple[list[Group], str]:
    """Returns the groups without the default prefill worker if it would share a GPU, and the reason.

    If the worker stays, the reason is empty.
    """
    prefill, decode = groups
    needed = prefill.tp + decode.count * decode.tp
    if not 0 < len(hardware.gpus) < needed or not (prefill.can_use_gpus and decode.can_use_gpus):
        return groups, ""
    return [dataclasses.replace(prefill, count=0), decode], (
        "No GPU is left for a prefill worker, so there is no split: it would hold the weights again, "
        f"and take turns with a decode worker. With {needed} GPUs, long prompts would not slow running "
        "streams, and a worker's death would not pause the server. --prefill 1 splits them all the same."
    )


def idle_gpus(specs: list[WorkerSpec], hardware: Hardware) -> str:
    """Returns a line that names the GPUs that the plan leaves unused, or ""."""
    used = {gpu for spec in specs for gpu in spec.gpus}
    idle = [gpu for gpu in hardware.gpus if used and gpu not in used]
    return f"GPU {','.join(idle)} unused: --prefill and --decode add workers." if idle else ""


def describe(specs: list[WorkerSpec]) -> str:
    """Returns the plan as text, with a line for each worker."""
    users = Counter(core for spec in specs for core in spec.cores)
    lines = []
    for spec in specs:
        parts = [f"tp {spec.tp}"] if spec.tp > 1 else []
        if spec.gpus:
            parts.append(f"GPU {','.join(spec.gpus)}" + " (shared)" * (spec.gpu_sharers > 1))
        if spec.cores:
            shared = any(users[core] > 1 for core in spec.cores)
            parts.append(f"cores {','.join(map(str, spec.cores))}" + " (shared)" * shared)
        lines.append(f"{spec.id:<12}{', '.join(parts)}")
    return "\n".join(lines)
