"""What the router and the workers say to each other, and how it is framed. No I/O."""
