"""Reading pickles without running their code, and writing ones that Python 3.6 with NumPy 1.19 can load.

`reader` runs the interpreter in `machine`, where `stand_ins` replace the globals that a pickle names. `writer` is a
streaming pickler. Both use `rows` to handle long loss histories in bulk. `objects` is the interpreter for PyTorch's
pickles, which may name any class: it records each call instead of making it.
"""

from ckpttool.formats.pickles.machine import Budget
from ckpttool.formats.pickles.reader import read_pickle
from ckpttool.formats.pickles.writer import write_pickle

__all__ = ["Budget", "read_pickle", "write_pickle"]
