"""The layers of `reference` as Triton kernels. No call waits for the device, so CUDA graphs can capture them.

Results have the dtype of the inputs, and matrix products take their operands in that dtype; the state stays
fp32. `starts` begins with 0, and the results of rows from `starts[-1]` on are undefined. Shapes are checked,
but not the values of `starts` and `slots`, which are on the device.

Each layer takes one more argument: `longest`, an upper bound on the rows of any one sequence. `longest=1`
saves the launches that only longer sequences need.

The recurrences have a step form and a chunked form, which `scan.py` describes. By default a sequence with one
row takes the step form. `stepwise`, an int32 for each sequence, overrides that: a sequence with a 1 takes the
step form whatever its length, and the others the chunked form. `chunked=False` then promises that all have a
1, which saves two launches.
"""

from linear_attn.triton.conv import causal_conv, gated_conv
from linear_attn.triton.scan import gated_delta, mamba2

__all__ = ["causal_conv", "gated_conv", "gated_delta", "mamba2"]
