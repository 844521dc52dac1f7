"""The kernel set for NVIDIA GPUs. With TRITON_INTERPRET=1 it runs on a CPU too, slowly."""

from disagg.kernels.triton.kernel_set import TritonKernels

__all__ = ["TritonKernels"]
