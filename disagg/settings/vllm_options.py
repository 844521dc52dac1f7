"""Translates vLLM's options into ours, for command lines and `LLM`. Names have underscores here.

An option that has no meaning here is dropped with a warning. An option that we cannot honour is refused.
"""

import json
import logging
import os
from typing import Any

from disagg.errors import DisaggError

log = logging.getLogger(__name__)

SHORT_FLAGS = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}
_RENAMED = {
    "block_size": "page_size",
    "data_parallel_size": "decode",
    "device_memory_utilization": "gpu_memory_utilization",
    "kv_cache_memory": "kv_cache_memory_bytes",
    "max_num_queued_reqs": "max_requests",
    "num_gpu_blocks_override": "num_pages",
}
# vLLM's name: (the JSON option of ours that takes its value, the key within that option).
_KEYS = {
    "rope_scaling": ("hf_overrides", "rope_scaling"),
    "rope_theta": ("hf_overrides", "rope_theta"),
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
}
_PUBLISHED = (
    "auto-round inc awq awq_marlin gptq gptq_marlin moe_wna16 compressed-tensors modelopt modelopt_fp4 "
    "modelopt_mixed mxfp4 gpt_oss_mxfp4"
)
_VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8", "bfloat16": "auto"},
    "load_format": dict.fromkeys(("hf", "safetensors", "fastsafetensors", "runai_streamer"), "auto"),
    "max_model_len": {"-1": None, "auto": None},
    "quantization": dict.fromkeys(_PUBLISHED.split(), "published"),
    "reasoning_parser": {
        "nano_v3": "nemotron_v3",
        "super_v3": "nemotron_v3",
        "minimax_m2_append_think": "none",
    },
}

# These ignored options choose among vLLM's own implementations, tune its logs, or concern video and sound.
_IGNORED_SWITCHES = """
    aggregate_engine_logging allow_deprecated_quantization async_scheduling cudagraph_metrics
    disable_cascade_attn disable_chunked_mm_input disable_custom_all_reduce disable_fastapi_docs
    disable_frontend_multiprocessing disable_hybrid_kv_cache_manager disable_log_requests disable_log_stats
    disable_nccl_for_dp_synchronization disable_sliding_window disable_uvicorn_access_log
    enable_auto_tool_choice enable_chunked_prefill enable_dbo enable_ep_weight_filter enable_eplb
    enable_flashinfer_autotune enable_log_deltas enable_log_outputs enable_log_requests
    enable_mamba_cache_stochastic_rounding enable_mfu_metrics enable_prompt_tokens_details
    enable_mixed_moe_lora_format enable_scale_out fully_sharded_loras
    enable_request_id_headers enable_server_load_tracking enable_tokenizer_info_endpoint kv_cache_metrics
    log_error_stack numa_bind skip_mm_profiling trust_remote_code use_replayssm
    use_tqdm_on_load
"""
_IGNORED = """
    all2all_backend attention_backend attention_config
    chat_template_content_format code_revision collect_detailed_traces compilation_config
    cuda_graph_sizes cudagraph_capture_sizes disable_access_log_for_endpoints
    distributed_timeout_seconds eplb_config gdn_prefill_backend guided_decoding_backend kernel_config
    kv_offloading_backend linear_backend log_level long_prefill_token_threshold
    mamba_backend mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds
    mamba_ssm_cache_dtype mamba_ssu_algorithm max_cudagraph_capture_size max_log_len
    max_parallel_loading_workers max_seq_len_to_capture media_io_kwargs mm_encoder_attn_backend
    mm_encoder_tp_mode mm_processor_cache_type
    model_loader_extra_config moe_backend optimization_level performance_mode prefix_caching_hash_algo
    reasoning_parser_plugin renderer_num_workers safetensors_load_strategy sse_keep_alive_interval
    data_parallel_address data_parallel_rpc_port data_parallel_size_local
    expert_placement_strategy master_addr master_port max_cpu_loras lora_dtype
    stream_interval swap_space tool_parser_plugin uvicorn_log_level video_pruning_rate
"""
_ONE_HOST = "a worker's ranks share one host and divide each layer; more hosts join as more workers"
# Name: (the values that are accepted because they change nothing here, why any other value is refused).
_LIMITED: dict[str, tuple[str, str]] = {
    "config_format": ("auto hf", "only config.json is read"),
    "convert": ("auto none", "it only generates text"),
    "cpu_offload_gb": ("0 0.0", "weights stay on the card; quantize them, or divide them with -tp"),
    "data_parallel_backend": ("mp", "-dp starts workers on this host; docs/deployment.md shows Ray"),
    "decode_context_parallel_size": ("1", _ONE_HOST),
    "distributed_executor_backend": ("mp ray uni", "a worker starts its own ranks, so run one process"),
    "enable_force_include_usage": ("False", "a stream has its usage if stream_options asks for it"),
    "enable_prompt_embeds": ("False", "prompts are text or token ids"),
    "enable_return_routed_experts": ("False", "replies do not name the experts that a token used"),
    "exclude_tools_when_tool_choice_none": ("False", "a prompt shows every tool of its request"),
    "headless": ("False", "`disagg prefill` and `disagg decode` start workers alone"),
    "kv_events_config": ("", "the router follows the workers' caches itself"),
    "kv_transfer_config": ("", "the split is built in; see --prefill, --decode and --transport"),
    "logits_processors": ("", "no code of the user's runs in a worker"),
    "middleware": ("", "no code of the user's runs in a front end; put a proxy before it"),
    "model_impl": ("auto vllm", "only our own implementations run"),
    "nnodes": ("1", _ONE_HOST),
    "node_rank": ("0", _ONE_HOST),
    "pipeline_parallel_size": ("1", _ONE_HOST),
    "prefill_context_parallel_size": ("1", _ONE_HOST),
    "response_role": ("assistant", "every answer is the assistant's"),
    "return_sampling_mask": ("False", "replies do not list the tokens that a draw chose among"),
    "return_tokens_as_token_ids": ("False", "it is a field of each request"),
    "root_path": ("", "have the proxy remove its prefix"),
    "runner": ("auto generate", "it only generates text"),
    "skip_tokenizer_init": ("False", "the tokenizer is always read; requests may still give token ids"),
    "structured_outputs_config": ("", "llguidance enforces every grammar, after any reasoning"),
    "task": ("auto generate", "it only generates text"),
    "tokenizer_mode": (
        "auto hf slow mistral deepseek_v32",
        "only tokenizer.json, tekken.json and Kimi's tiktoken.model are read",
    ),
    "trust_request_chat_template": ("False", "a template is code, so only the operator gives one"),
    "uds": ("", "the API listens on TCP"),
}

SWITCHES = {
    *_IGNORED_SWITCHES.split(),
    *(name for name, (values, _) in _LIMITED.items() if values == "False"),
}
NAMES = {
    *_RENAMED,
    *_KEYS,
    *_VALUES,
    *SWITCHES,
    *_IGNORED.split(),
    *_LIMITED,
    "hf_token",
    "kv_offloading_size",
}


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the options with vLLM's names and values replaced by ours.

    If an option is given under both names, ours wins. A value may be a command line's text. `hf_token` is put
    into the environment.
    """
    refuse_other_meanings(given)
    ours = {name: value for name, value in given.items() if name not in NAMES}
    for name, value in given.items():
        if name not in NAMES or value is None:
            continue
        if name in _VALUES:
            value = str(value).removeprefix("torch.") if name == "dtype" else value
            ours[name] = _VALUES[name].get(str(value), value)
        elif name in _RENAMED:
            ours.setdefault(_RENAMED[name], value)
        elif name in _KEYS:
            option, key = _KEYS[name]
            value = value if name in ("spec_method", "spec_model") else _parsed(name, value)
            if not isinstance(table := _parsed(option, ours.get(option) or {}), dict):
                raise DisaggError(f"{option} must be a JSON object")
            ours[option] = {key: value} | table
        elif name == "kv_offloading_size":
            ours.setdefault("store_memory", f"{value}G" if _parsed(name, value) else None)
        elif name == "structured_outputs_config" and isinstance(table := _parsed(name, value), dict):
            ours = translate({"reasoning_parser": table.get("reasoning_parser")}) | ours
            _drop(name, sorted(table.keys() - {"backend", "reasoning_parser"}))
        elif name == "hf_token":
            os.environ.update({"HF_TOKEN": value} if isinstance(value, str) else {})
        else:
            _drop(name, value)
    return ours


def refuse_other_meanings(given: dict[str, Any]) -> None:
    """Refuses options that are harmless alone, but together would do something else than in vLLM."""
    replicas = str(given.get("data_parallel_size") or 1)
    if replicas != "1" and given.get("enable_expert_parallel"):
        raise DisaggError(
            f"vLLM's -dp {replicas} with --enable-expert-parallel cannot be honoured: it divides the experts "
            f"among the cards, and here each of {replicas} workers would hold them all. To divide the model, "
            f"give -tp {replicas} in place of -dp, multiplied by any -tp that you gave"
        )
    if (local := given.get("data_parallel_size_local")) is not None and str(local) != replicas:
        raise DisaggError(
            f"vLLM's --data-parallel-size-local {local} cannot be honoured: -dp starts all its workers on "
            "this host; on other hosts, `disagg decode` starts more"
        )
    dtype = str(given.get("dtype") or "auto").removeprefix("torch.")
    if given.get("kv_cache_dtype") == "bfloat16" and dtype not in ("auto", "bfloat16"):
        raise DisaggError(
            f"vLLM's --kv-cache-dtype bfloat16 cannot be honoured: the cache is fp8, or has --dtype ({dtype})"
        )


def _drop(name: str, value: Any) -> None:
    """Warns that an option is ignored, or raises if its value asks for something that we cannot do."""
    flag = "--" + name.replace("_", "-")
    if name in _LIMITED and value not in ("", []) and str(value) not in _LIMITED[name][0].split():
        raise DisaggError(f"vLLM's {flag} cannot be honoured: {_LIMITED[name][1]}")
    log.warning("vLLM's %s has no meaning here, and is ignored", flag)


def _parsed(name: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise DisaggError(f"{name} is not valid JSON: {error}") from None
