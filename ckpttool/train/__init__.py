"""Training on from a checkpoint."""
