"""The checks of shapes and strides that the host makes before it passes a tensor to a kernel."""

import torch
from torch import Tensor


def shaped(name: str, x: Tensor, *shape: int) -> Tensor:
    """Checks x's shape, and returns x or a copy whose rows are each contiguous. Any row stride is fine."""
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(x.shape)}")
    return x if _has_dense_rows(x) and (x.ndim > 1 or x.is_contiguous()) else x.contiguous()


def check_batch(
    state: Tensor,
    shape: tuple[int, ...],
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None,
    stepwise: Tensor | None = None,
) -> None:
    if state.shape[1:] != shape or not _has_dense_rows(state):
        raise ValueError(f"each slot of state must be contiguous, of shape {list(shape)}")
    count = slots.shape[0]
    given = {"starts": starts, "slots": slots, "fresh": fresh, "trial": trial, "stepwise": stepwise}
    for name, x in given.items():
        size = count + (name == "starts")
        if x is not None and (x.dtype != torch.int32 or x.shape != (size,) or not x.is_contiguous()):
            raise ValueError(f"{name} must be {size} contiguous int32 values")


def _has_dense_rows(x: Tensor) -> bool:
    expected = 1
    for size, stride in zip(x.shape[:0:-1], x.stride()[:0:-1], strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
