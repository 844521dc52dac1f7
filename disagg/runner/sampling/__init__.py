"""Chooses tokens from logits: one set of rules, and a sampler each for the host and the device."""
