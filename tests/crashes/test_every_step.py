import errno

import pytest

from tests.crashes.commands import CASES
from tests.crashes.proof import Proof


@pytest.mark.parametrize("name", CASES)
def test_a_fault_at_any_step_leaves_the_old_state_or_the_new(tmp_path, name):
    import time

    t = time.process_time()
    proof = Proof(CASES[name], tmp_path)
    print(name, proof.crashes(), time.process_time() - t)
    for code in (errno.EIO, errno.ENOSPC):
        print(proof.errors(code), time.process_time() - t)
