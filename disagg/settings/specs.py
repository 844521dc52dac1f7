"""The specs from which processes start: their options, and all else that their parent decides."""

from dataclasses import dataclass, field, replace

from disagg.errors import DisaggError
from disagg.protocol.frontend import ServerState
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.peers import Role
from disagg.settings.options import (
    EngineOptions,
    FileOptions,
    FrontEndOptions,
    ServerOptions,
    StoreOptions,
    Transport,
)


@dataclass(frozen=True, repr=False)
class ApiKeys:
    clients: tuple[str, ...] = ()
    admin: str | None = None

    @staticmethod
    def of(clients: list[str] | None, admin: str | None) -> "ApiKeys":
        if admin and admin in (clients or ()):
            raise DisaggError("the admin key must differ from every client's key")
        return ApiKeys(tuple(filter(None, clients or ())), admin)


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """All that is needed to start a router, except its listening socket."""

    settings: ServerOptions
    model: ModelIdentity
    folder: str = ""  # the folder with the router's copy of the weights, if it has one
    # After a restart: the digest of the weights that the previous router's workers served.
    served_weights: str | None = None
    # When the command that runs this router began, in nanoseconds. It identifies the server across restarts
    # of its router, and is copied to `DesiredState.born`.
    born: int = 0
    # After a restart: the `born` of the one earlier server whose desired state the router may take, or 0 for
    # none. None means that this is not decided yet.
    heir_of: int | None = None
    max_model_len: int | None = None
    # The server is not healthy until the workers with these ids have joined.
    workers: list[str] = field(default_factory=list)
    # The server also waits for the stores with these ids, unless they take too long.
    stores: list[str] = field(default_factory=list)
    key: bytes = field(default=b"", repr=False)

    def after_restart(self, last: ServerState) -> "RouterSpec":
        """Returns the spec of the router that replaces this one, whose last report was `last`.

        The new spec has the digests of the weights, says which server's desired state to take, and lists no
        workers or stores to wait for.
        """
        own, served = last.weights
        decided = self.workers or last.workers or last.desired.born
        return replace(
            self,
            model=replace(self.model, weights=own),
            served_weights=served,
            heir_of=last.desired.born if decided else self.heir_of,
            workers=[],
            stores=[],
        )


@dataclass(frozen=True, kw_only=True)
class FrontEndSpec:
    """All that is needed to start a front end, except its listening socket."""

    options: FrontEndOptions  # its `served_model_name` is always set
    model: ModelIdentity
    folder: str
    files: FileOptions = field(default_factory=FileOptions)
    router: str
    key: bytes = field(default=b"", repr=False)
    keys: ApiKeys = field(default_factory=ApiKeys)
    advertise: str | None = None  # the host at which workers reach the front end, for images' pixels
    linger: float = 0.0  # seconds for which the front end still accepts connections after SIGTERM


@dataclass(frozen=True, kw_only=True)
class StoreSpec:
    """All that is needed to start a store."""

    id: str = "store-0"
    model: str
    revision: str | None = None
    files: FileOptions = field(default_factory=FileOptions)
    options: StoreOptions
    transport: Transport = "auto"
    router: str
    key: bytes = field(default=b"", repr=False)
    host: str = "127.0.0.1"
    advertise: str | None = None

    def __post_init__(self) -> None:
        if self.transport in ("loopback", "nccl"):
            raise DisaggError(
                f"a store is a process with no GPU, which the {self.transport} transport cannot reach"
            )


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """All that is needed to start one worker."""

    id: str
    role: Role
    model: str  # a folder, or a name on Hugging Face
    revision: str | None = None
    files: FileOptions = field(default_factory=FileOptions)
    options: EngineOptions
    router: str = ""
    key: bytes = field(default=b"", repr=False)
    tp: int = 1
    cores: list[int] = field(default_factory=list)  # if empty, the worker runs one thread, on any core
    core_group: str = ""
    gpus: list[str] = field(default_factory=list)  # one for each rank, as CUDA_VISIBLE_DEVICES names them
    gpu_sharers: int = 1  # how many ranks share each of the worker's GPUs
    host_sharers: int = 1  # how many CPU workers share the host's memory
    host_copies: int = 1  # how many copies of the weights the host's CPU workers hold
    host: str = "127.0.0.1"  # the address on which the worker's transfer endpoints listen
    advertise: str | None = None

    @property
    def chunk(self) -> int:
        """Returns the max prefill tokens in one step."""
        return self.options.max_num_batched_tokens or (8192 if self.gpus else 256)
