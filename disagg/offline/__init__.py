"""Generation from Python, without HTTP: `LLM`, its inputs and its outputs."""
