"""The `disagg bench` commands. Each is a module or a subpackage; the other modules are their helpers."""
