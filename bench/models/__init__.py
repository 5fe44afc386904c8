"""Real work as `compute` steps, beside PyTorch's best graph of the same work."""
