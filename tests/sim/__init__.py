"""A deterministic simulator: the real dispatcher, engine and cache on a fake clock, network and model."""
