"""What all training data shares: the `BatchSource` class, prefetching, sample order, and the recipes for faces."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, pairwise
from typing import TypeAlias

import numpy as np

from ckpttool import seeding
from ckpttool.tensor import Array

Batch: TypeAlias = dict[str, Array]
PendingBatch: TypeAlias = Callable[[], Batch]
"""A batch that is being prepared, as the function that waits for it. The function raises the batch's error, if any."""

# Each thread holds the GIL for part of a sample. More threads would only queue for it, with the one that trains.
_MAX_THREADS = 16


class BatchSource(ABC):
    """Supplies the training loop with batches. An iteration's batch never depends on what was requested before."""

    @abstractmethod
    def submit(self, iteration: int, pool: Executor) -> PendingBatch:
        """Start preparing the batch for `iteration`. Only work that may run in any order goes to `pool`."""

    def batch(self, iteration: int) -> Batch:
        """Prepare the batch for `iteration`, and return it."""
        with _sample_pool() as pool:
            return self.submit(iteration, pool)()


@contextmanager
def prefetch(source: BatchSource, start: int) -> Iterator[Iterator[Batch]]:
    """Provide an iterator over the batches from iteration `start` on, with the next two prepared in the background.

    One thread submits the batches and waits for them, both in order. It submits a batch before it waits for the
    previous one, so that no core idles while a batch's last samples are finished.

    An error in preparing a batch is raised when that batch is due. Leaving the block waits only for the samples in
    progress.
    """
    pool, coordinator = _sample_pool(), ThreadPoolExecutor(1, "prefetch")
    submitted = (coordinator.submit(source.submit, iteration, pool) for iteration in count(start))
    finished = (coordinator.submit(_wait, current) for current, _ in pairwise(submitted))

    def batches(upcoming: Future[Batch]) -> Iterator[Batch]:
        for following in finished:
            yield upcoming.result()
            upcoming = following

    try:
        yield batches(next(finished))
    finally:
        for executor in (pool, coordinator):
            executor.shutdown(cancel_futures=True)


def _wait(submitted: Future[PendingBatch]) -> Batch:
    return submitted.result()()


def sample_count(batch: Batch) -> int:
    """Return the number of samples in a batch."""
    return len(next(iter(batch.values())))


def filled_by(samples: Sequence[Future[None]], batch: Batch) -> PendingBatch:
    """Return `batch` as pending until each of `samples` has written its slot. The first one's error is raised."""

    def wait() -> Batch:
        for sample in samples:
            sample.result()
        return batch

    return wait


def _sample_pool() -> ThreadPoolExecutor:
    """Return a thread for each core that this process may use. OpenCV and NumPy release the GIL while they compute."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return ThreadPoolExecutor(min(cores or 1, _MAX_THREADS), "samples")


@dataclass(frozen=True)
class Sampling:
    """Which samples each iteration gets.

    The samples form one endless sequence of passes over the data, and each pass is shuffled by its own random
    generator. So any position in the sequence can be looked up directly, and a resumed run needs neither saved state
    nor a replay.

    Attributes:
        seed: The model's seed.
        batch_size: The size of the whole batch, over all workers.
        in_order_from: If set, nothing is shuffled, and this iteration gets the first samples.
        worker: This worker's number. Each worker gets its own consecutive share of every batch.
        workers: The number of workers.
    """

    seed: int
    batch_size: int
    in_order_from: int | None = None
    worker: int = 0
    workers: int = 1

    @property
    def slots(self) -> range:
        """This worker's positions in the whole batch."""
        share = self.batch_size // self.workers
        return range(self.worker * share, (self.worker + 1) * share)

    def indices(self, count: int, iteration: int, stream: str) -> Array:
        """Return this worker's indices into `count` samples. Each `stream` is shuffled independently."""
        if self.in_order_from is not None:
            return self._positions(iteration - self.in_order_from) % count
        return self._shuffled(count, self._positions(iteration), stream)

    def balanced_indices(self, groups: Sequence[Array], iteration: int, stream: str) -> Array:
        """Like `indices`, but draw equally often from each of `groups`, which partition the samples."""
        if self.in_order_from is not None:
            return self.indices(sum(map(len, groups)), iteration, stream)
        positions = self._positions(iteration)
        chosen = self._shuffled(len(groups), positions, stream, "groups")
        # Each pass visits a group once, so the number of the pass is the position in that group's own sequence.
        visits = positions // len(groups)
        indices = np.empty_like(positions)
        for group in np.unique(chosen).tolist():
            members, slots = groups[group], chosen == group
            indices[slots] = members[self._shuffled(len(members), visits[slots], stream, "group", group)]
        return indices

    def _positions(self, iteration: int) -> Array:
        return iteration * self.batch_size + np.array(self.slots, np.int64)

    def _shuffled(self, count: int, positions: Array, *purpose: str | int) -> Array:
        """Return the entries at `positions` of an endless sequence of shuffled passes over `range(count)`."""
        passes, offsets = np.divmod(positions, count)
        indices = np.empty_like(positions)
        for number in np.unique(passes).tolist():
            order = seeding.generator(self.seed, "order", *purpose, number).permutation(count)
            indices[passes == number] = order[offsets[passes == number]]
        return indices


@dataclass(frozen=True)
class Augmentation:
    """The random changes that are applied to the faces of one side, src or dst.

    Attributes:
        warp: Whether the input is distorted. The target never is.
        flip: Whether some faces are mirrored.
        scale: Faces are zoomed in or out by a factor of up to 1 + scale.
        uniform_yaw: Whether all head directions are drawn equally often.
        color_transfer: How colours are matched to a face of the other side: none, rct, lct, mkl, idt or sot.
        hsv_power: The strength of the random shifts in the input's hue, saturation and value.
    """

    warp: bool
    flip: bool
    scale: float = 0.15
    uniform_yaw: bool = False
    color_transfer: str = "none"
    hsv_power: float = 0.0


@dataclass(frozen=True)
class FaceRecipe:
    """How to prepare the faces for a face-swapping model.

    Attributes:
        resolution: The side of a sample, in pixels.
        face_type: How much of the head is cropped: h, mf, f, wf, head or custom.
        src: The augmentation of the source faces.
        dst: The augmentation of the destination faces.
        one_faceset: Whether both sides are drawn from the same faces, as in pretraining.
        priorities: If set, the eyes_mouth masks are made as in DeepFaceLab-MVE, and these two flags say whether they
            cover the eyes and the mouth.
        uses_eyes_mouth: Whether the model reads the eyes_mouth masks. If not, they are left at 0, which saves time.
    """

    resolution: int
    face_type: str
    src: Augmentation
    dst: Augmentation
    one_faceset: bool = False
    priorities: tuple[bool, bool] | None = None
    uses_eyes_mouth: bool = True


@dataclass(frozen=True)
class MaskRecipe:
    """How to prepare the faces for XSeg. `pretrain` uses unlabelled faces, with the grey picture as the target."""

    resolution: int
    face_type: str
    pretrain: bool
