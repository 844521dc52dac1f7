"""An LLM server that splits prefill from decode."""
