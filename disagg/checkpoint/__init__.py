"""Finds a model's files, reads their config, and computes the model's identity. Needs no torch."""
