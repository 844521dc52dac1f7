"""The options of servers and workers, and the translation of vLLM's flags into them."""
