"""Child processes for work whose cost a client chooses. The kernel holds each job to a budget."""
