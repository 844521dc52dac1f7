"""Runs the scheduler's steps on a model."""

from disagg.models.ranks import Ranks
from disagg.runner.runner import Runner

__all__ = ["Ranks", "Runner"]
