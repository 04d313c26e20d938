"""The names and codes on which the reader and the writer agree."""

VERSION = 1
METADATA = "__metadata__"
DOCUMENT = "ckpt"
DISPLACED = "ckpt.foreign"
"""Takes what another program had stored under the key of the document."""
FORMAT, DEFAULT_FORMAT = "format", "pt"
"""Transformers 4 and Accelerate reject a file whose metadata lacks this key."""
ADDED_FORMAT = "added_format"
"""True in the document if the source had no such key, so that reading gives back the source's metadata."""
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
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def tensor_name(part: str, key: str, *, has_one_namespace: bool) -> str:
    name = key.removesuffix(":0")
    return name if has_one_namespace else f"{part}/{name}"
