"""The layers of `reference` as Triton kernels. No call waits for the device, so a CUDA graph can hold it.

Results have the dtype of the inputs, and matrix products take their factors in that dtype; the state stays
fp32. `starts` begins with 0, and the results of rows from `starts[-1]` on are undefined. Shapes are checked,
but not the values of `starts` and `slots`, which are on the device.

Each layer takes one more argument: `longest`, a bound on the rows of any one sequence. At 1 it saves the
launches that only longer sequences need.

The recurrences have a step form and a chunked form, which `scan.py` describes. By default a sequence with one
row takes the step form. With `stepwise`, an int32 for each sequence, those that have a 1 take it, whatever
their length. `chunked=False` then says that all do, which saves two launches.
"""

from linear_attn.triton.conv import causal_conv
from linear_attn.triton.scan import gated_delta, mamba2

__all__ = ["causal_conv", "gated_delta", "mamba2"]
