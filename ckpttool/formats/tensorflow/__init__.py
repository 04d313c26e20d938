"""TensorFlow's checkpoints, name-based and object-based, read without TensorFlow.

TensorFlow's own reader takes seconds to import, and holds each tensor in memory whole.

`prefixes.py` finds a checkpoint, `bundle.py` reads its tensors through the index (`table.py`), and `objects.py` tells
weights from optimizer state in an object-based one.
"""

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.format import Files, Format
from ckpttool.formats.tensorflow.bundle import outline_of_bundle, read_bundle
from ckpttool.formats.tensorflow.prefixes import INDEX, SUFFIXES, find_prefixes
from ckpttool.formats.tensorflow.table import is_table


def _read(files: Files) -> Checkpoint:
    index = files.path.with_name(files.path.name + INDEX)
    if not index.is_file():
        cause = "the file is missing, and with it the names and places of the tensors"
        raise DamageError(index, DamageCode.NOT_A_CHECKPOINT, cause, "Copy or download it into the same folder.")
    return read_bundle(files.source(INDEX), files.path)


TENSORFLOW = Format(
    "tensorflow",
    description="a TensorFlow checkpoint",
    endings=(),
    recognises=is_table,
    read=_read,
    suffixes=SUFFIXES,
    locate=find_prefixes,
    outline=lambda files: outline_of_bundle(files.source(INDEX), files.path),
)
