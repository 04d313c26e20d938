"""Streaming arithmetic on checkpoints: casts, differences and means."""
