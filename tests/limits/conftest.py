import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="package")
def capped():
    """Calls a function in another process, which has 1 GB of address space."""
    resource = pytest.importorskip("resource")
    cap = {"initializer": resource.setrlimit, "initargs": (resource.RLIMIT_AS, (10**9, 10**9))}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), **cap) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread reserves addresses that it never uses
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
