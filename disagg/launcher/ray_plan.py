"""Decides which node of a Ray cluster each worker goes to. A worker's ranks stay on one node."""

from collections import Counter
from dataclasses import dataclass, replace

from disagg.errors import DisaggError
from disagg.launcher.plan import Group
from disagg.settings.specs import WorkerSpec


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Assignment:
    """A worker and its node. The spec's cores and GPUs are indices, which the node maps to real ones."""

    spec: WorkerSpec
    node: Node


def plan_cluster(model: str, groups: list[Group], nodes: list[Node]) -> list[Assignment]:
    """Assigns each worker to a node.

    A rank gets one GPU. On a cluster without GPUs, it gets the max number of cores that every rank can have.
    """
    on_gpus = any(node.gpus for node in nodes) and all(group.can_use_gpus for group in groups)
    sizes = {node: node.gpus if on_gpus else node.cpus for node in nodes}
    for share in range(1 if on_gpus else max(sizes.values(), default=0), 0, -1):
        if assignments := _pack(model, groups, sizes, share, on_gpus):
            return assignments
    wanted = " and ".join(f"{g.count} {g.role} workers of {g.tp}" for g in groups if g.count)
    kind = "GPUs" if on_gpus else "cores"
    raise DisaggError(f"{wanted} {kind} each do not fit nodes with {sorted(sizes.values())} {kind}")


def _pack(
    model: str, groups: list[Group], sizes: dict[Node, int], share: int, on_gpus: bool
) -> list[Assignment]:
    """Returns assignments that give each rank `share` GPUs or cores, or [] if the workers do not fit.

    Workers with the most ranks go first, each to the emptiest node, so that a node's death ends the fewest.
    """
    used: Counter[Node] = Counter()
    assignments = []
    for group in sorted(groups, key=lambda each: -each.tp):
        for index in range(group.count):
            node = max(sizes, key=lambda each: sizes[each] - used[each])
            own = list(range(used[node], used[node] + share * group.tp))
            used[node] += len(own)
            if used[node] > sizes[node]:
                return []
            spec = WorkerSpec(
                id=f"{group.role}-{index}",
                role=group.role,
                model=model,
                options=group.options,
                tp=group.tp,
                cores=[] if on_gpus else own,
                gpus=[str(gpu) for gpu in own] if on_gpus else [],
            )
            assignments.append(Assignment(spec, node))
    sharers = Counter(each.node for each in assignments)
    return [
        Assignment(replace(each.spec, host_sharers=sharers[each.node]), each.node) for each in assignments
    ]


def describe_cluster(assignments: list[Assignment]) -> str:
    def share(spec: WorkerSpec) -> str:
        return f"GPUs: {len(spec.gpus)}" if spec.gpus else f"cores: {len(spec.cores)}"

    return "\n".join(
        f"{s.spec.id:<12}node {s.node.id[:8]} ({s.node.address}), {share(s.spec)}" for s in assignments
    )
