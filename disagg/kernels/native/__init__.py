"""The C kernels for bf16 models on CPUs. Their results do not depend on batching, chunking or threads."""

from disagg.kernels.native.kernel_set import NativeKernels, instruction_sets

__all__ = ["NativeKernels", "instruction_sets"]
