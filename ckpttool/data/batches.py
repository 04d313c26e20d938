"""What the training loop asks of its data, and a way to have it ready in time."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, islice
from typing import Protocol, TypeAlias

from ckpttool.tensor import Array

Batch: TypeAlias = dict[str, Array]

LOOK_AHEAD = 2


class BatchSource(Protocol):
    def batch(self, iteration: int) -> Batch:
        """The same arrays for the same iteration, whatever was asked before."""


@contextmanager
def prefetch(source: BatchSource, start: int) -> Iterator[Iterator[Batch]]:
    """The batches from iteration `start` on, prepared in a background thread.

    A batch's error is raised when that batch is due. Leaving waits only for the batch in progress.
    """
    worker = ThreadPoolExecutor(1, "prefetch")
    requests = (worker.submit(source.batch, iteration) for iteration in count(start))
    pending = deque(islice(requests, LOOK_AHEAD))

    def batches() -> Iterator[Batch]:
        for request in requests:
            pending.append(request)
            yield pending.popleft().result()

    try:
        yield batches()
    finally:
        worker.shutdown(cancel_futures=True)
