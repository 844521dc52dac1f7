"""A worker process: the engine, joined to a socket, a model and a transport."""
