"""What workers and stores share: both ends of the lease handshake, and the session with the router."""
