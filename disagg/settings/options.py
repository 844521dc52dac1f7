"""The settings.

Each `Annotated` field is a flag, with its bounds and its help text, and a key of topology files. The fields
of `EngineOptions` are arguments of `LLM` too.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from disagg.errors import DisaggError
from disagg.protocol.field_types import MAX_INT, NonNegative, Positive
from disagg.protocol.sampling_params import MAX_LOGPROBS, USUAL_LOGPROBS, LogprobsMode
from disagg.protocol.speculation import Additions, Speculation
from disagg.settings.conversions import (
    as_json_text,
    as_lists,
    as_paths,
    as_sizes,
    as_speculation,
    check_fields,
)
from disagg.settings.lora_modules import LoraModule, as_entries, read_modules

Transport = Literal["auto", "shm", "tcp", "ucx", "nccl", "gloo", "loopback"]
Policy = Literal["adaptive", "strict"]
ToolCallParser = Literal[
    "auto",
    "hermes",
    "qwen3_coder",
    "qwen3_xml",
    "llama3_json",
    "kimi_k2",
    "lfm2",
    "openai",
    "gemma4",
    "glm45",
    "glm47",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "minimax_m2",
    "mistral",
]
ReasoningParser = Literal[
    "none",
    "auto",
    "qwen3",
    "nemotron_v3",
    "deepseek_r1",
    "deepseek_v3",
    "kimi_k2",
    "minimax_m2",
    "glm45",
    "glm47",
    "openai_gptoss",
    "gemma4",
    "mistral",
]

_MAX_IMAGES = 256
_HOST = re.compile(r"[\w.-]+|\[?[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*\]?")  # a name, or an IP address

_Duration = Annotated[float, Meta(gt=0, le=MAX_INT)]
_Wait = Annotated[float, Meta(ge=0, le=MAX_INT)]  # a duration that may be 0
_Strings = Annotated[list[str], Meta(description="a list of strings")]


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Where a model's files come from, and what to change in them."""

    download_dir: Annotated[str | None, "The folder in which downloads from Hugging Face are cached."] = None
    tokenizer: Annotated[
        str | None, "Take the tokenizer from this Hugging Face name or folder, not from MODEL."
    ] = None
    tokenizer_revision: Annotated[str | None, "A branch, tag or commit of the tokenizer."] = None
    hf_overrides: Annotated[
        str | None, "A JSON object whose keys override those of the model's config.json."
    ] = None
    generation_config: Annotated[
        str,
        "Where the sampling defaults come from: auto for the model's generation_config.json, vllm to "
        "ignore it, or a folder that has such a file.",
    ] = "auto"
    override_generation_config: Annotated[
        str | None, "A JSON object whose keys override the sampling defaults, such as temperature."
    ] = None
    language_model_only: Annotated[
        bool, "Leave out the model's vision tower, to save its memory. Images then get a 400."
    ] = False
    mm_processor_kwargs: Annotated[
        str | None,
        "A JSON object whose keys override those of the model's preprocessor_config.json, such as "
        "max_pixels. They decide how many tokens an image takes. With this option, a worker loads the vision "
        "tower however little memory that leaves for its cache.",
    ] = None

    def __post_init__(self) -> None:
        as_paths(self, "download_dir", "tokenizer", "generation_config")
        as_json_text(self, "hf_overrides")
        as_json_text(self, "override_generation_config")
        as_json_text(self, "mm_processor_kwargs")
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The settings of a worker."""

    transport: Annotated[
        Transport,
        "The transport that moves the KV cache between workers. auto falls back to one that works; any "
        "other choice fails if it does not work.",
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "native", "triton", "torch"],
        "The kernel set that computes the model. auto falls back to one that works; any other choice "
        "fails if it does not work.",
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        "The dtype of the weights and the KV cache; auto is bfloat16.",
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "fp8", "published"] | None,
        "Quantize the weights to this format as they load. published instead requires a checkpoint that "
        "is already quantized.",
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"],
        "The dtype of the KV cache. auto follows --dtype; fp8 halves the size of the cache's pages and "
        "of each hand-off.",
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"],
        "How the weights are loaded: auto reads the checkpoint, and dummy runs the model's config on "
        "random weights.",
    ] = "auto"
    max_model_len: Annotated[
        Positive | None,
        "Max tokens of a prompt and its answer together; by default the model's context length.",
    ] = None
    page_size: Annotated[Positive, "Tokens in one page of the KV cache (vLLM's block size)."] = 16
    num_pages: Annotated[
        Positive | None, "Pages in each worker's KV cache; by default derived from the memory budget."
    ] = None
    num_state_slots: Annotated[
        Positive | None,
        "Slots for a hybrid model's recurrent state in each worker; by default derived from the memory "
        "budget.",
    ] = None
    kv_cache_memory_bytes: Annotated[
        Positive | None, "The memory budget, in bytes, for each rank's KV pages and state slots."
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), "The fraction of a GPU's memory that the workers on it use together."
    ] = 0.9
    max_num_seqs: Annotated[Positive, "Max sequences in one step."] = 256
    max_num_batched_tokens: Annotated[
        Positive | None,
        "Max prefill tokens in one step; by default 256 on a CPU and 8192 on a GPU. On a GPU, a hybrid "
        "model's step may always take 64. It is raised to hold an image that cannot be split, as in Gemma 4.",
    ] = None
    enable_prefix_caching: Annotated[
        bool, "Reuse the KV pages and recurrent state of earlier requests that have the same prefix."
    ] = True
    enable_expert_parallel: Annotated[
        bool,
        "Give each tensor-parallel rank whole experts of a mixture, in place of a slice of every expert.",
    ] = False
    enforce_eager: Annotated[bool, "Do not replay decode steps as CUDA graphs."] = False
    verify_transfers: Annotated[
        bool, "Verify a checksum of every KV page and state slot that is pulled from a peer."
    ] = False
    speculative_config: Annotated[
        Speculation | Literal["off"] | None,
        "Speculative decoding: off, or a JSON object with vLLM's keys. On a GPU the default is the method "
        "mtp if the checkpoint has a prediction layer that fits, and otherwise ngram. On the native "
        "kernels it is ngram, and on the torch kernels off.",
    ] = None
    enable_lora: Annotated[bool, "Reserve memory for LoRA adapters, so that the server can load them."] = (
        False
    )
    max_loras: Annotated[
        Positive | None,
        "Max adapters in one step. More may be loaded, and then take turns. By default it is 8, or fewer if "
        "they would take more than both 512 MiB and a tenth of the weights' memory.",
    ] = None
    max_lora_rank: Annotated[Positive, "Max rank of an adapter."] = 16

    def __post_init__(self) -> None:
        as_sizes(self)
        as_speculation(self, "speculative_config")
        check_fields(self)

    def speculation(self) -> Speculation | None:
        """Returns `speculative_config`, or None if it is off or was not given."""
        return None if self.speculative_config == "off" else self.speculative_config

    @property
    def additions(self) -> Additions:
        """What a worker with these options loads beside the model."""
        return speculation.additions if (speculation := self.speculation()) else Additions()

    @staticmethod
    def anchor_paths(table: dict[str, Any], folder: Path) -> None:
        """Makes the paths that start with "." in a valid table of these options relative to `folder`."""
        given = table.get("speculative_config", "off")
        if isinstance(given, str):
            given = {} if given == "off" else msgspec.json.decode(given)
        if (given.get("model") or "").startswith("."):
            table["speculative_config"] = given | {"model": str(folder / given["model"])}

    def context_length(self, max_positions: int) -> int:
        """Returns `max_model_len`, or by default the model's `max_positions`, which it may not exceed."""
        if self.max_model_len and self.max_model_len > max_positions:
            raise DisaggError(
                f"max_model_len {self.max_model_len} is above the model's {max_positions} positions"
            )
        return self.max_model_len or max_positions


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    """The settings of a cache store."""

    store_memory: Annotated[
        Positive | None,
        "Keep cached prefixes in a store that has this many bytes of memory. With --store-dir, the "
        "default is 1G.",
    ] = None
    store_dir: Annotated[
        str | None, "Keep the store's prefixes on disk too, in this folder, where they outlive the server."
    ] = None
    store_disk: Annotated[
        Positive | None,
        "Max bytes that --store-dir may hold; by default 16G, or the folder's current size if that is "
        "larger.",
    ] = None

    def __post_init__(self) -> None:
        as_sizes(self)
        as_paths(self, "store_dir")
        check_fields(self)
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
    """The settings of a front end, which serves the HTTP API."""

    host: Annotated[str, "The address on which the API listens."] = "127.0.0.1"
    port: Annotated[NonNegative, "The API's port; 0 takes a free one."] = 8000
    api_server_count: Annotated[Positive, "The number of front-end processes that serve the API's port."] = 1
    served_model_name: Annotated[_Strings | None, "The model's names in the API; MODEL by default."] = None
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"],
        "How a request's `priority` field counts; the lowest is served first. With priority, a negative "
        "value overtakes other requests. With fcfs, a negative value counts as 0, so a request can only "
        "give way.",
    ] = "fcfs"
    max_requests: Annotated[Positive, "Max requests that are running or queued; further ones get a 429."] = (
        2048
    )
    max_body_bytes: Annotated[
        Positive | None,
        "Max size of a request's body, in bytes; by default 4 MiB, or 32 MiB if the model reads images.",
    ] = None
    body_timeout: Annotated[
        _Duration, "Seconds that a client may take to send a request's body, or may pause in reading a reply."
    ] = 60.0
    max_n: Annotated[Positive, "Max samples of one prompt (a request's n)."] = 128
    max_logprobs: Annotated[
        int,
        Meta(ge=-1, le=MAX_LOGPROBS),
        f"Max alternatives that a request may ask for with each token's logprob; -1 means {MAX_LOGPROBS}, "
        "which is the most.",
    ] = USUAL_LOGPROBS
    logprobs_mode: Annotated[
        LogprobsMode,
        "What replies report as logprobs: log-probabilities or logits, either raw from the model, or "
        "processed by the request's penalties, temperature, top-k and the like. A prompt's are always raw.",
    ] = "raw_logprobs"
    max_reply_bytes: Annotated[Positive, "Max size of a reply, in bytes."] = 128 << 20
    worker_wait: Annotated[
        _Wait, "Seconds that a request waits while there is no worker, before it gets a 503."
    ] = 60.0
    shutdown_timeout: Annotated[_Wait, "Seconds that accepted requests get to finish after SIGTERM."] = 60.0
    chat_template: Annotated[
        str | None, "The chat template, as a Jinja file or as its text; by default the model's own."
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None, "Default values of the chat template's variables, as a JSON object."
    ] = None
    tool_call_parser: Annotated[
        ToolCallParser,
        "The format in which the model writes tool calls; auto infers it from the chat template.",
    ] = "auto"
    reasoning_parser: Annotated[
        ReasoningParser, "The parser that splits a chat's reasoning from its answer."
    ] = "none"
    seed: Annotated[
        NonNegative | None,
        "The seed from which requests that have none get theirs, in the order of their arrival.",
    ] = None
    limit_mm_per_prompt: Annotated[
        str | None,
        f'Max images in one request, as a JSON object such as {{"image": 8}}; by default {_MAX_IMAGES}.',
    ] = None
    max_image_bytes: Annotated[Positive, "Max size of an image's file, in bytes."] = 20 << 20
    max_image_pixels: Annotated[Positive, "Max pixels of an image's file, before it is resized."] = 1 << 26
    allowed_media_domains: Annotated[
        _Strings | None, "The hosts from which a request's image URLs may be fetched; by default none."
    ] = None
    allowed_local_media_path: Annotated[
        str | None, "The folder whose files a request may name in file: URLs; by default none."
    ] = None
    mm_processor_cache_gb: Annotated[
        float,
        Meta(ge=0, le=MAX_INT),
        "The GiB in which each front end keeps decoded images, so that it need not decode them again.",
    ] = 4.0
    allowed_origins: Annotated[_Strings | None, "CORS: the origins whose web pages may call the API."] = None
    allowed_methods: Annotated[
        _Strings | None, "CORS: the HTTP methods that web pages may use; all by default."
    ] = None
    allowed_headers: Annotated[
        _Strings | None, "CORS: the headers that web pages may send; all by default."
    ] = None
    allow_credentials: Annotated[bool, "CORS: let web pages send cookies."] = False
    ssl_certfile: Annotated[str | None, "Serve HTTPS with this PEM certificate chain."] = None
    ssl_keyfile: Annotated[
        str | None, "The private key for --ssl-certfile, unless that file holds it too."
    ] = None
    ssl_ca_certs: Annotated[
        str | None, "A file of the certificate authorities that sign clients' certificates."
    ] = None
    ssl_cert_reqs: Annotated[
        int,
        Meta(ge=0, le=2),
        "Whether clients need a TLS certificate: 0 does not ask for one, 1 makes it optional, and 2 "
        "requires it.",
    ] = 0
    ssl_ciphers: Annotated[str | None, "The ciphers to allow for TLS 1.2, as an OpenSSL cipher list."] = None
    otlp_traces_endpoint: Annotated[str | None, "Send OpenTelemetry traces to this OTLP endpoint."] = None
    lora_modules: Annotated[
        _Strings | None,
        "The LoRA adapters to load at the start, each as NAME=PATH. A request's model field names one. "
        "Workers that the same command starts get --enable-lora.",
    ] = None
    weight_transfer_config: Annotated[
        str | None,
        'Serve the routes that replace the weights. It is a JSON object such as {"backend": "nccl"}, and '
        "needs --admin-key.",
    ] = None
    enable_sleep_mode: Annotated[
        bool,
        "Serve /sleep and /wake_up, which free the workers' memory and take it back. It needs --admin-key.",
    ] = False

    def __post_init__(self) -> None:
        as_json_text(self, "default_chat_template_kwargs")
        as_lists(self, "served_model_name", "allowed_origins", "allowed_methods", "allowed_headers")
        as_json_text(self, "limit_mm_per_prompt")
        as_lists(self, "allowed_media_domains")
        object.__setattr__(self, "lora_modules", as_entries(self.lora_modules))
        as_json_text(self, "weight_transfer_config")
        as_paths(self, "allowed_local_media_path")
        check_fields(self)
        read_modules(self.lora_modules or (), self.served_names)
        if self.weight_transfer_config and self.weight_transfer_backend not in ("nccl", "gloo"):
            problem = f"backend must be nccl or gloo, not {self.weight_transfer_backend!r}"
            raise DisaggError(f"weight_transfer_config: {problem}")
        if unknown := msgspec.json.decode(self.weight_transfer_config or "{}").keys() - {"backend"}:
            raise DisaggError(f"weight_transfer_config takes only a backend, not {min(unknown)!r}")
        if type(self.max_images) is not int or self.max_images < 0:
            raise DisaggError(f"limit_mm_per_prompt: image must be a count, not {self.max_images!r}")
        if wrong := [host for host in self.allowed_media_domains or () if not _HOST.fullmatch(host)]:
            raise DisaggError(f"allowed_media_domains takes hosts, such as example.com, not {wrong[0]!r}")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise DisaggError("ssl_cert_reqs must be 0, or else 1 or 2 with ssl_ca_certs")
        if (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_ciphers) and not self.ssl_certfile:
            raise DisaggError("TLS needs ssl_certfile")

    @property
    def max_images(self) -> int:
        """The max images of one request. As in vLLM, the limit is a number, or an object with a `count`."""
        limit = msgspec.json.decode(self.limit_mm_per_prompt or "{}").get("image", _MAX_IMAGES)
        count: int = limit.get("count", _MAX_IMAGES) if isinstance(limit, dict) else limit
        return count

    @property
    def adapters(self) -> list[LoraModule]:
        """The adapters to load at the start."""
        return read_modules(self.lora_modules or ())

    @property
    def weight_transfer_backend(self) -> str:
        """The library over which a trainer broadcasts weights, or "" if the routes for weights are off."""
        config = self.weight_transfer_config
        return msgspec.json.decode(config).get("backend", "nccl") if config else ""

    @property
    def training_flag(self) -> str:
        """The first setting that turns on routes for trainers, such as /pause, or "" if none does."""
        flags = {
            "--weight-transfer-config": self.weight_transfer_config,
            "--enable-sleep-mode": self.enable_sleep_mode,
            "VLLM_SERVER_DEV_MODE=1": os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        }
        return next((flag for flag, given in flags.items() if given), "")

    @property
    def served_names(self) -> list[str]:
        """Returns the model's names in the API. Replies carry the first name."""
        return self.served_model_name or [""]


@dataclass(frozen=True, kw_only=True)
class ServerOptions(FrontEndOptions):
    """The settings of a router, with those of its front ends."""

    control: Annotated[
        str | None,
        "The HOST:PORT at which workers join the router. Any address but loopback needs a cluster key.",
    ] = None
    policy: Annotated[
        Policy,
        "How the router places requests: strict hands every request from a prefill to a decode worker, "
        "and adaptive decides by measured step costs.",
    ] = "adaptive"
    itl_target_ms: Annotated[
        _Duration | None,
        "The target for a running stream's inter-token latency, in ms. Prefill chunks are sized to keep "
        "a step within it. By default it is 1.75 times a decode step.",
    ] = None
    worker_timeout: Annotated[
        float, Meta(ge=1, le=MAX_INT), "Seconds of silence after which a worker or router counts as dead."
    ] = 3.0

    @property
    def itl_target(self) -> float | None:
        return self.itl_target_ms and self.itl_target_ms / 1000
