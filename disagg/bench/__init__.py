"""The `disagg bench` commands, one a module."""
