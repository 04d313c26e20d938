"""Inspect, convert, repair and resume training from model checkpoints.

Start with `open_checkpoint` to read a checkpoint, `Session` to train, or `Family` to define a model of your own. Most
commands of `ckpt` are also a function of the same name, such as `convert`, `verify` and `repair`.

The public API is what this package and its modules `nn`, `optim` and `options` list in `__all__`. Everything else is
private.
"""

import lazy_loader

__version__ = "0.2.0"

# The public names are listed in __init__.pyi. Each is imported on first use, to keep start-up fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
