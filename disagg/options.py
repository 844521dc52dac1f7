"""Settings. Each annotated field is a flag and a topology key; the engine's are `LLM` arguments too."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from os import PathLike, fspath
from typing import Annotated, Any, Literal, get_args, get_type_hints

import msgspec

from disagg.errors import DisaggError
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.messages import Role
from disagg.protocol.speculation import Speculation

Transport = Literal["auto", "shm", "tcp", "ucx", "nccl", "gloo", "loopback"]
Policy = Literal["adaptive", "strict"]
ToolCallParser = Literal["auto", "hermes", "qwen3_coder", "qwen3_xml", "llama3_json"]
ReasoningParser = Literal["none", "auto", "qwen3", "nemotron_v3", "deepseek_r1"]

# These integers may be written as 8k or 1G too.
SIZES = {"max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", "store_memory", "store_disk"}

_NOUNS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list[str]: "a list of strings",
}


def _check_types(options: Any, may_be_zero: tuple[str, ...]) -> None:
    for name, hint in get_type_hints(type(options)).items():
        value, kinds = getattr(options, name), get_args(hint) or [hint]
        wanted = _NOUNS.get(kinds[0]) or "one of " + ", ".join(get_args(kinds[0]) or kinds)
        try:
            msgspec.convert(value, hint)
        except msgspec.ValidationError:
            raise DisaggError(f"{name} must be {wanted}, not {value!r}") from None
        zero = name in may_be_zero
        if type(value) in (int, float) and not (0 < value < 2**63 or (zero and value == 0)):
            raise DisaggError(f"{name} must be {wanted} {'from' if zero else 'above'} 0, not {value!r}")


def parse_size(name: str, text: str) -> int:
    """As in vLLM, k, m, g and t are powers of 1,000, and their capitals powers of 1,024."""
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgtKMGT])(i?B)?)?", text.strip())):
        raise DisaggError(f"{name} must be a number such as 4096, 8k or 1.5G, not {text!r}")
    number, unit, suffix = match.groups("")
    base = 1024 if suffix == "iB" or (unit.isupper() and not suffix) else 1000
    return int(Decimal(number) * base ** " kmgt".index(unit.lower() or " "))


def _as_sizes(options: Any) -> None:
    for name in SIZES & vars(options).keys():
        if isinstance(text := getattr(options, name), str):
            object.__setattr__(options, name, parse_size(name, text))


def _as_json_text(options: Any, name: str, wanted: str = "a JSON object") -> None:
    """An option that is a JSON object on a command line may be a table in a file, or a dict in Python."""
    if (value := getattr(options, name)) is not None:
        try:
            text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=fspath).decode()
            msgspec.json.decode(text, type=dict)
        except (msgspec.DecodeError, TypeError) as error:
            raise DisaggError(f"{name} must be {wanted}: {error}") from None
        object.__setattr__(options, name, text)


def _as_lists(options: Any, *names: str) -> None:
    """One text may stand for a list of one, or be the list in JSON."""
    for name in names:
        value = getattr(options, name)
        value = [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value
        if (
            isinstance(value, list)
            and len(value) == 1
            and str(value[0]).startswith(('["', "['", "[]", "[ ", "[*"))
        ):
            try:
                value = msgspec.json.decode(str(value[0]), type=list[str])
            except msgspec.DecodeError as error:
                raise DisaggError(f"{name} is no JSON list of strings: {error}") from None
        object.__setattr__(options, name, value)


def _as_paths(options: Any, *names: str) -> None:
    for name in names:
        if isinstance(path := getattr(options, name), PathLike):
            object.__setattr__(options, name, fspath(path))


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    download_dir: Annotated[str | None, "Where Hugging Face's files are cached."] = None
    tokenizer: Annotated[str | None, "Take the tokenizer from this name or folder."] = None
    tokenizer_revision: Annotated[str | None, "A branch, tag or commit of the tokenizer."] = None
    hf_overrides: Annotated[str | None, "JSON that replaces options of config.json."] = None
    generation_config: Annotated[str, "Sampling defaults: the model's, vllm for none, or a folder's."] = (
        "auto"
    )
    override_generation_config: Annotated[str | None, "JSON that replaces some of them."] = None

    def __post_init__(self) -> None:
        _as_paths(self, "download_dir", "tokenizer", "generation_config")
        _as_json_text(self, "hf_overrides")
        _as_json_text(self, "override_generation_config")
        _check_types(self, may_be_zero=())

    def applied(self) -> "FileOptions":
        """For a process that is given the folder which these options have made."""
        return FileOptions(download_dir=self.download_dir)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    transport: Annotated[Transport, "How pages move. Only auto falls back."] = "auto"
    kernels: Annotated[Literal["auto", "native", "triton", "torch"], "Only auto falls back."] = "auto"
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], "Of weights and pages."] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "fp8", "published"] | None,
        "Quantize the weights as they load; published insists that they are already.",
    ] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], "fp8 halves the pages and each hand-off."] = "auto"
    load_format: Annotated[Literal["auto", "dummy"], "dummy runs the config on random weights."] = "auto"
    max_model_len: Annotated[
        int | None, "Most tokens of a prompt and its answer; the model's by default."
    ] = None
    page_size: Annotated[int, "Tokens in a page."] = 16
    num_pages: Annotated[int | None, "Pages of each worker; from the memory budget by default."] = None
    num_state_slots: Annotated[int | None, "A hybrid model's state slots; from the budget by default."] = None
    kv_cache_memory_bytes: Annotated[int | None, "Budget for the pages and slots of each rank."] = None
    gpu_memory_utilization: Annotated[float, "Share of a GPU's memory that its workers use together."] = 0.9
    max_num_seqs: Annotated[int, "Most sequences in a step."] = 256
    max_num_batched_tokens: Annotated[
        int | None, "Most prefill tokens in a step: 256, or 8192 on a GPU, where a hybrid takes at least 64."
    ] = None
    enable_prefix_caching: Annotated[bool, "Reuse the pages and state of earlier requests."] = True
    enforce_eager: Annotated[bool, "Do not replay decode steps as CUDA graphs."] = False
    verify_transfers: Annotated[bool, "Checksum every block that is pulled."] = False
    speculative_config: Annotated[
        str | None, "off, or JSON with vLLM's keys; ngram by default on the native kernels."
    ] = None

    def __post_init__(self) -> None:
        _as_sizes(self)
        if self.speculative_config != "off":
            _as_json_text(self, "speculative_config", "off or a JSON object")
        _check_types(self, may_be_zero=())
        self.speculation()
        if self.gpu_memory_utilization > 1:
            raise DisaggError(f"gpu_memory_utilization must be at most 1, not {self.gpu_memory_utilization}")

    def speculation(self) -> Speculation | None:
        """The one that was asked for."""
        text = self.speculative_config
        return None if text is None or text == "off" else Speculation.parse(text)

    def context_length(self, max_positions: int) -> int:
        if self.max_model_len and self.max_model_len > max_positions:
            raise DisaggError(
                f"max_model_len {self.max_model_len} is above the model's {max_positions} positions"
            )
        return self.max_model_len or max_positions


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    store_memory: Annotated[
        int | None, "Keep prefixes in a store with this much memory; 1G with a folder."
    ] = None
    store_dir: Annotated[str | None, "Keep them in this folder too, where they outlive the server."] = None
    store_disk: Annotated[int | None, "The most that the folder may take; 16G, or what it has."] = None

    def __post_init__(self) -> None:
        _as_sizes(self)
        _as_paths(self, "store_dir")
        _check_types(self, may_be_zero=())
        if self.store_dir == "" or (self.store_disk and not self.store_dir):
            raise DisaggError(
                "store_dir must name a folder" + ", since store_disk is given" * bool(self.store_disk)
            )

    @property
    def wanted(self) -> bool:
        return bool(self.store_memory or self.store_dir)

    @property
    def memory(self) -> int:
        return self.store_memory or 1 << 30

    def check(self, engines: list[EngineOptions]) -> None:
        if self.wanted and not any(each.enable_prefix_caching for each in engines):
            raise DisaggError("a store keeps what workers have cached, so it needs enable_prefix_caching")


@dataclass(frozen=True, kw_only=True)
class FrontEndOptions:
    host: Annotated[str, "Where the API listens."] = "127.0.0.1"
    port: Annotated[int, "The API's port; 0 takes a free one."] = 8000
    api_server_count: Annotated[int, "Front-end processes on that port."] = 1
    served_model_name: Annotated[list[str] | None, "The model's names in the API; MODEL by default."] = None
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"],
        "priority lets a request overtake others by a negative `priority`; with fcfs it may only give way.",
    ] = "fcfs"
    max_requests: Annotated[int, "Most requests running or queued; more get a 429."] = 2048
    max_body_bytes: Annotated[int, "Largest request body."] = 4 << 20
    body_timeout: Annotated[float, "Seconds that a client has to send a body, or to go on reading."] = 60.0
    max_n: Annotated[int, "Most samples of one prompt."] = 128
    max_reply_bytes: Annotated[int, "Largest reply, in bytes."] = 128 << 20
    worker_wait: Annotated[float, "Seconds that a request waits for any worker before a 503."] = 60.0
    shutdown_timeout: Annotated[float, "Seconds in which SIGTERM lets accepted requests finish."] = 60.0
    chat_template: Annotated[str | None, "A Jinja file, or its text; the model's by default."] = None
    default_chat_template_kwargs: Annotated[str | None, "The template's variables, as JSON."] = None
    tool_call_parser: Annotated[ToolCallParser, "The format of calls; auto goes by the template."] = "auto"
    reasoning_parser: Annotated[ReasoningParser, "Split a chat's reasoning from its answer."] = "none"
    seed: Annotated[int | None, "Requests without a seed get theirs from this one, in order."] = None
    allowed_origins: Annotated[list[str] | None, "Origins whose web pages may call the API."] = None
    allowed_methods: Annotated[list[str] | None, "The methods that they may use; all by default."] = None
    allowed_headers: Annotated[list[str] | None, "The headers that they may send; all by default."] = None
    allow_credentials: Annotated[bool, "Let them send cookies."] = False
    ssl_certfile: Annotated[str | None, "Serve HTTPS with this PEM certificate chain."] = None
    ssl_keyfile: Annotated[str | None, "Its key, unless that is in the same file."] = None
    ssl_ca_certs: Annotated[str | None, "The authorities of clients' certificates."] = None
    ssl_cert_reqs: Annotated[int, "A client's certificate is 0 not asked for, 1 optional, 2 required."] = 0
    ssl_ciphers: Annotated[str | None, "OpenSSL's list of ciphers, for TLS 1.2."] = None
    otlp_traces_endpoint: Annotated[str | None, "Send OpenTelemetry traces there."] = None

    def __post_init__(self) -> None:
        _as_json_text(self, "default_chat_template_kwargs")
        _as_lists(self, "served_model_name", "allowed_origins", "allowed_methods", "allowed_headers")
        _check_types(self, may_be_zero=("port", "worker_wait", "shutdown_timeout", "seed", "ssl_cert_reqs"))
        if self.ssl_cert_reqs > 2 or (self.ssl_cert_reqs and not self.ssl_ca_certs):
            raise DisaggError("ssl_cert_reqs must be 0, or else 1 or 2 with ssl_ca_certs")
        if (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_ciphers) and not self.ssl_certfile:
            raise DisaggError("TLS needs ssl_certfile")

    @property
    def served_names(self) -> list[str]:
        """Replies carry the first."""
        return self.served_model_name or [""]


@dataclass(frozen=True, kw_only=True)
class ServerOptions(FrontEndOptions):
    control: Annotated[str | None, "HOST:PORT where workers join; beyond loopback it needs a key."] = None
    policy: Annotated[Policy, "strict hands off every request; adaptive goes by measured costs."] = "adaptive"
    itl_target_ms: Annotated[float | None, "The token gap that prefill chunks must leave to streams."] = None
    worker_timeout: Annotated[float, "Seconds of silence after which a worker or router counts as dead."] = (
        3.0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.worker_timeout < 1:
            raise DisaggError(f"worker_timeout must be at least 1 second, not {self.worker_timeout}")

    @property
    def itl_target(self) -> float | None:
        return self.itl_target_ms and self.itl_target_ms / 1000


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
    """All that is needed to start a router, but for its listening socket."""

    settings: ServerOptions
    model: ModelIdentity
    folder: str = ""  # where its copy of the weights is, if it has one
    served_weights: str | None = None  # those of the workers of the router before it
    max_model_len: int | None = None
    workers: list[str] = field(default_factory=list)  # the server is not healthy before these have joined
    stores: list[str] = field(default_factory=list)  # nor before these, unless they take too long
    key: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, kw_only=True)
class FrontEndSpec:
    """All that is needed to start a front end, but for its listening socket."""

    options: FrontEndOptions  # with a `served_model_name`
    model: ModelIdentity
    folder: str
    router: str
    key: bytes = field(default=b"", repr=False)
    keys: ApiKeys = field(default_factory=ApiKeys)
    linger: float = 0.0  # seconds after SIGTERM in which it still accepts connections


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
    cores: list[int] = field(default_factory=list)  # empty: one thread, on any core
    core_group: str = ""
    gpus: list[str] = field(default_factory=list)  # one for each rank, as CUDA_VISIBLE_DEVICES names them
    gpu_sharers: int = 1  # how many ranks divide each of those cards
    host_sharers: int = 1  # how many CPU workers divide its host's memory
    host_copies: int = 1  # how many copies of the weights they hold
    host: str = "127.0.0.1"  # where its transfer endpoints listen
    advertise: str | None = None

    @property
    def chunk(self) -> int:
        """The most prefill tokens in a step."""
        return self.options.max_num_batched_tokens or (8192 if self.gpus else 256)
