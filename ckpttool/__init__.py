"""Inspect, convert and resume-train model checkpoints.

The public API is what this module and its `nn`, `optim` and `options` list in `__all__`. All else is private.
"""

import lazy_loader

__version__ = "0.2.0.dev0"

# The names are in __init__.pyi. Each is imported on first use, so a command loads only what it runs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
