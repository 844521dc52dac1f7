"""The messages between the router and its peers, and how they are framed. This package does no I/O."""
