"""The properties of each kernel set. Code outside this package reads these, and never tests a set's name.

This module needs no torch, so the launcher can plan for a set that it does not load.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The properties of one kernel set that the rest of the server depends on."""

    # A token's logits are the same bits in any batch, however its sequence was chunked, moved or recomputed.
    invariant: bool
    # A prompt's tokens take the chunked form and an answer's the step form, and the two round differently.
    two_forms: bool = False
    # With recurrent state, a prompt's chunks end at multiples of this many tokens, or at the prompt's end.
    chunk_alignment: int = 1
    on_cpu: bool = True  # the set runs on a CPU (Triton's interpreter does not count)
    on_gpu: bool = True
    graphs: bool = False  # steps are queued on the device, and replayed as CUDA graphs
    widens_weights: bool = False  # quantized weights are dequantized as they load, so save no memory
    shares_weights: bool = False  # the workers of one host map one copy of the weights
    lends_cores: bool = False  # the number of cores may change between steps, at no cost
    rank_step: int = 1  # a slot for adapters takes the memory of its rank, rounded up to a multiple of this


TRAITS = {
    "native": Traits(invariant=True, on_gpu=False, shares_weights=True, lends_cores=True),
    "triton": Traits(
        invariant=True, two_forms=True, chunk_alignment=64, on_cpu=False, graphs=True, rank_step=16
    ),
    "torch": Traits(invariant=False, widens_weights=True),
}
REFERENCE = "torch"  # the set that runs wherever torch does, and with which the others are compared


def choose(name: str, dtype: str, *, gpu: bool) -> str:
    """Returns the name of the kernel set to use: `name` itself, or for "auto" one by dtype and device."""
    if name != "auto":
        return name
    return "triton" if gpu else "native" if dtype in ("auto", "bfloat16") else REFERENCE


def traits_of(name: str, dtype: str, *, gpu: bool) -> Traits:
    """Returns the traits of the set that `choose` picks."""
    return TRAITS[choose(name, dtype, gpu=gpu)]
