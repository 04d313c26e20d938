"""Layers and models that know their names and shapes without TensorFlow, and load it only to compute."""

from ckpttool.nn.convolutions import Conv2D, Conv2DTranspose
from ckpttool.nn.dense import Dense
from ckpttool.nn.module import Module
from ckpttool.nn.saveable import LoadReport, Saveable
from ckpttool.nn.weight import Weight

__all__ = ["Conv2D", "Conv2DTranspose", "Dense", "LoadReport", "Module", "Saveable", "Weight"]
