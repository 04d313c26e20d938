"""Inspect, convert and resume-train model checkpoints."""

__version__ = "0.1.0"
