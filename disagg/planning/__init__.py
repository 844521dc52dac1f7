"""`disagg plan`: the real engine and dispatcher in simulated time, on workers whose step costs are known."""
