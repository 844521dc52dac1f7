"""`disagg bench chaos`: load on a real server whose workers are killed, frozen and drained."""

from disagg.bench.chaos.cli import command

__all__ = ["command"]
