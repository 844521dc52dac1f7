"""The choice of an instruction set. AMX is chosen only once csrc/amx_check.c has tried it on this machine."""

import ctypes
import errno
import functools
import logging
import os
from pathlib import Path
from typing import NamedTuple

from linear_attn import runtime

logger = logging.getLogger(__name__)

AMX = "amx_bf16"


class _Fault(NamedTuple):
    """A reason not to use AMX."""

    cause: str
    runs: bool = False  # true if AMX runs but gives wrong results; DISAGG_ISA can then force it


# The keys are what `amx_check` returns: an errno, or one of its `enum verdict`.
_FAULTS = {
    errno.EINVAL: _Fault("this kernel cannot grant it, as Linux 5.16 and later can"),
    errno.EOPNOTSUPP: _Fault("the kernel or the hypervisor has turned it off"),
    errno.ENOSPC: _Fault("a thread of this process has a signal stack that is too small for its registers"),
    -1: _Fault("the processor announces its instructions, and refused to run them"),
    -2: _Fault("its products differ from the reference", runs=True),
    -3: _Fault("its product of a row depends on the batch", runs=True),
}


@functools.cache
def _amx_fault(folder: Path) -> _Fault | None:
    """Checks AMX, once for each process. Returns and logs what is wrong with it, if anything."""
    # A PyDLL's calls hold the GIL, so no two threads are in the check at once.
    answer = ctypes.PyDLL(str(folder / f"lib{AMX}.so")).amx_check()
    if not answer:
        return None
    fault = _FAULTS.get(answer) or _Fault(f"the request for it was refused: {os.strerror(answer)}")
    logger.warning("AMX is not the default here, so long prompts may be slower: %s", fault.cause)
    return fault


def usable_sets(folder: Path) -> list[str]:
    """Returns the instruction sets of the libraries in `folder` that can run here, the best first.

    If DISAGG_ISA names another set, AMX is left out, and none of its instructions is tried.
    """
    sets = runtime.instruction_sets(folder)
    others = [isa for isa in sets if isa != AMX]
    if AMX not in sets or os.environ.get(runtime.ISA_VARIABLE) in others:
        return others
    if fault := _amx_fault(folder):
        return [*others, AMX] if fault.runs else others
    return sets


def choose_set(isa: str | None, folder: Path) -> str | None:
    """Returns `isa`, or else DISAGG_ISA's set, or else the best one, or None if there is none.

    Raises NativeUnavailable if that is AMX, and Linux or the processor refuses it.
    """
    isa = isa or os.environ.get(runtime.ISA_VARIABLE) or next(iter(usable_sets(folder)), None)
    if isa == AMX and AMX in runtime.instruction_sets(folder):
        fault = _amx_fault(folder)
        if fault and not fault.runs:
            raise runtime.NativeUnavailable(f"instruction set {AMX!r} cannot run: {fault.cause}")
    return isa
