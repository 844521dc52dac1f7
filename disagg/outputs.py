"""The results of `LLM`, in the module from which a script for vLLM imports them."""

from disagg.offline.outputs import Completion, Output

CompletionOutput, RequestOutput = Completion, Output

__all__ = ["Completion", "CompletionOutput", "Output", "RequestOutput"]
