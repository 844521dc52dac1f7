"""The front end, which owns HTTP, the tokenizer, the chat templates and each request's tokens."""
