"""An LLM server that splits prefill from decode."""

from typing import TYPE_CHECKING

from disagg.errors import DisaggError, InvalidRequestError
from disagg.inputs import TextPrompt, TokensPrompt
from disagg.protocol.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from disagg.bundles.sender import WeightSender
    from disagg.offline.adapters import LoRARequest
    from disagg.offline.llm import LLM
    from disagg.offline.outputs import Completion, Output, UnfinishedError

    CompletionOutput, RequestOutput = Completion, Output

__all__ = [
    "LLM",
    "Completion",
    "CompletionOutput",
    "DisaggError",
    "InvalidRequestError",
    "LoRARequest",
    "Output",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnfinishedError",
    "WeightSender",
]

_VLLM_NAMES = {"CompletionOutput": "Completion", "RequestOutput": "Output"}


def __getattr__(name: str) -> object:
    """Imports `LLM`, its classes and `WeightSender` on first use. Most processes need none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'disagg' has no attribute {name!r}")
    import importlib

    module = "disagg.bundles.sender" if name == "WeightSender" else "disagg.offline.llm"
    return getattr(importlib.import_module(module), _VLLM_NAMES.get(name, name))
