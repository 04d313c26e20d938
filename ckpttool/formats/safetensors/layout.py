"""The names and codes on which the reader and the writer agree."""

import ml_dtypes
import numpy as np

from ckpttool.tensor import DType

VERSION = 1
METADATA = "__metadata__"
DOCUMENT = "ckpt"
OWN = "__ckpt__/"
LOSS_HISTORY = OWN + "loss_history"
LOSS_WIDTHS = OWN + "loss_history_widths"

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def tensor_name(part: str, key: str, *, is_lone_part: bool) -> str:
    name = key.removesuffix(":0")
    return name if is_lone_part else f"{part}/{name}"
