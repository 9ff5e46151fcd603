"""Reading checkpoints straight into packed weights, and writing them back."""
