"""Random numbers as a pure function of a seed and a purpose, so that no generator state needs saving."""

import secrets

import numpy as np
import xxhash

SEED_LIMIT = 2**63


def new_seed() -> int:
    return secrets.randbits(31)


def derive(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed of its own for each purpose."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, (seed, *purpose))).encode()) >> 1


def generator(seed: int, *purpose: str | int) -> "np.random.Generator":
    return np.random.default_rng(derive(seed, *purpose))
