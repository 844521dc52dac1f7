"""Where a script for vLLM looks for these."""

from disagg.protocol.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
