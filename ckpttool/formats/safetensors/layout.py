"""The names and codes on which the reader and the writer agree."""

VERSION = 1
METADATA = "__metadata__"
DOCUMENT = "ckpt"
OWN = "__ckpt__/"
LOSS_HISTORY = OWN + "loss_history"
LOSS_WIDTHS = OWN + "loss_history_widths"

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def tensor_name(part: str, key: str, *, is_lone_part: bool) -> str:
    name = key.removesuffix(":0")
    return name if is_lone_part else f"{part}/{name}"
