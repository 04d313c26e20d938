"""The engines that compute, TensorFlow and PyTorch, behind one interface. No other code imports either library.

    engine.py      `Engine`: variables, gradients and compilation. Its `operations` implement `nn.ops`
    placement.py   `Placement`: the devices and machines that train a model, and the work that spans them
    cluster.py     the processes that train together, from TF_CONFIG or torchrun's variables
    devices.py     describing a device, and parsing `--device`
    cards.py       finding the machine's graphics cards without an engine
    installing.py  which build of an engine suits those cards, and its install line
    loading.py     whether an engine is installed, and loading it
    status.py      asking an engine which devices it sees
    choice.py      which engine `auto` means
    current.py     the engine that is computing in this thread
    allocator.py   how much freed main memory the C library keeps
    cpu_convolution.py    3 × 3 convolutions as matrix products, which both engines use on a CPU
    tensorflow/, torch/   one implementation of these each
    recording/     a third engine, which computes nothing and records an ONNX graph, for `ckpt export`

Importing this package imports neither library. That takes seconds, and most commands need neither.
"""

from ckpttool.engines.current import current_engine, engine_for_cpu, use_engine
from ckpttool.engines.engine import Engine, TensorFlowOnlyError, Value, Variable
from ckpttool.engines.loading import NAMES, is_installed, load_engine

__all__ = [
    "NAMES",
    "Engine",
    "TensorFlowOnlyError",
    "Value",
    "Variable",
    "current_engine",
    "engine_for_cpu",
    "is_installed",
    "load_engine",
    "use_engine",
]
