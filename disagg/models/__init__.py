"""The models: weight loading, the shared layers, and one file for each family."""
