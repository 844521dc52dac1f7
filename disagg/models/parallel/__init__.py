"""Tensor parallelism: which heads and experts each rank holds, and what the ranks exchange."""
