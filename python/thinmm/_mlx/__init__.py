"""`accelerate` and `restore` for MLX's modules."""
