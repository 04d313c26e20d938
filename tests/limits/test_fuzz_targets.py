"""The fuzzers run by hand. Here their seeds keep them working."""

import pytest

from fuzz.seeds import SEEDS
from fuzz.targets import TARGETS, attempt


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", TARGETS)
def test_the_seeds_reach_the_end_of_their_target(tmp_path, target):
    accepted = [attempt(target, seed, tmp_path) for seed in SEEDS[target]()]
    # A weight file is no data.dat, as which the pickle target reads it last.
    assert accepted == [target != "pickle" or b"options" in seed for seed in SEEDS[target]()]
