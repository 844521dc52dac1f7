"""Runs a worker's real engine without a model or a transport, for `disagg plan`, benchmarks and tests."""
