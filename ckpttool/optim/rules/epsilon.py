"""The ε that keeps a denominator above zero, where the user has not chosen one."""

from ckpttool.backend import Value


def resolution(chosen: float | None, like: Value) -> float:
    """DeepFaceLab's: the decimal resolution of the dtype."""
    return chosen or {"float16": 1e-3, "float64": 1e-15}.get(like.dtype.name, 1e-6)


def tiny(chosen: float | None, like: Value) -> float:
    """1e-8, except in float16, which rounds that to 0."""
    return chosen or (1e-7 if like.dtype.name == "float16" else 1e-8)
