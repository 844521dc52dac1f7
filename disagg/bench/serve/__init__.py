"""`disagg bench serve`: measures and compares OpenAI servers from the client's side."""

from disagg.bench.serve.cli import command

__all__ = ["command"]
