"""The router process: the dispatcher, joined to a socket and a tokenizer. It never imports torch."""
