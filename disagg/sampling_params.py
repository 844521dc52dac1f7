"""The sampling parameters, in the module from which a script for vLLM imports them."""

from disagg.protocol.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
