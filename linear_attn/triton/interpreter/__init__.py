"""Patches for Triton's interpreter, which runs the kernels on a CPU when TRITON_INTERPRET is 1."""

from linear_attn.triton.interpreter import arithmetic, shortcuts


def install() -> None:
    """Patches the interpreter, for every kernel of this process."""
    arithmetic.install()
    shortcuts.install()
