"""Layers and models with DeepFaceLab's weight names, shapes and arithmetic.

Building a model, listing its weights, and `init`, `save` and `load` need no engine. TensorFlow or PyTorch is imported
when something first computes. docs/layers.md is the manual.

    weight.py           `Weight`: a shape and a value, which becomes an engine's variable on first use
    axes.py             `Channels` and `Axes`: what a weight's axes mean, so that a layer can grow
    saveable.py         `Saveable`: init, save and load, for modules and optimizers
    module.py           `Module`: a tree of layers, which names its weights
    layers.py           the layers' base classes, `Dense`, `TLU` and `ScaleAdd`
    convolutions.py     the convolutions and `BlurPool`
    norms.py            the normalisation layers
    initializers.py     the initial values of weights
    ops.py              the operations from which everything that computes is written
    differentiation.py  `gradients`, for a training loop of one's own
    losses.py           loss functions for images
    randomness.py       `Randomness`: reproducible random draws in a training step
    modes.py            tracing shapes, mixed precision and substituted weights
"""

from ckpttool.engines import Value, use_engine
from ckpttool.engines.tensorflow.loading import tf_for_models as tf
from ckpttool.nn import ops
from ckpttool.nn.convolutions import BlurPool, Conv2D, Conv2DTranspose, DepthwiseConv2D, initialize_kernels_with
from ckpttool.nn.differentiation import gradients
from ckpttool.nn.layers import TLU, Dense, ScaleAdd
from ckpttool.nn.module import Module
from ckpttool.nn.norms import AdaIN, BatchNorm2D, DenseNorm, FRNorm2D, InstanceNorm2D
from ckpttool.nn.randomness import Randomness
from ckpttool.nn.saveable import LoadReport, Saveable
from ckpttool.nn.weight import Weight

__all__ = [
    "TLU",
    "AdaIN",
    "BatchNorm2D",
    "BlurPool",
    "Conv2D",
    "Conv2DTranspose",
    "Dense",
    "DenseNorm",
    "DepthwiseConv2D",
    "FRNorm2D",
    "InstanceNorm2D",
    "LoadReport",
    "Module",
    "Randomness",
    "Saveable",
    "ScaleAdd",
    "Value",
    "Weight",
    "gradients",
    "initialize_kernels_with",
    "ops",
    "tf",
    "use_engine",
]
