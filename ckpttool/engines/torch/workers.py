"""Exchanging values between the processes that train together, through `torch.distributed`.

Numbers that the CPU waits for, such as losses and votes, always go through gloo, so that they do not queue behind a
GPU's work. Tensors go through NCCL if every worker has it and a GPU, and otherwise through gloo and main memory.
"""

import atexit
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from ckpttool.engines.cluster import Cluster
from ckpttool.engines.placement import WORKER_TIMEOUT_SECONDS
from ckpttool.engines.torch.operations import listed_rows, sparse_tensor
from ckpttool.engines.torch.variables import HOST, strides_for
from ckpttool.errors import InputError, WorkError
from ckpttool.seeding import derive
from ckpttool.tensor import Array

# Small tensors are sent together, in buckets of up to this size. It is that of PyTorch's DistributedDataParallel.
_BUCKET_BYTES = 25 << 20
# Each tensor starts at a multiple of this many elements in its bucket, because vectorised kernels need aligned memory.
_ALIGNMENT = 16
_TIMEOUT = timedelta(seconds=WORKER_TIMEOUT_SECONDS)


class WorkerLostError(RuntimeError):
    """An exchange failed. gloo reports that as a plain `RuntimeError`, which would look like a fault in the model."""


class Workers:
    """This process's connections to the other workers. All of them must call the same methods in the same order.

    Creating it waits for the others. `device` is this worker's first one.
    """

    def __init__(self, cluster: Cluster, device: torch.device) -> None:
        if not distributed.is_available():
            raise InputError("This build of PyTorch lacks torch.distributed, so it cannot train with other workers.")
        self._count, self._device = cluster.workers, HOST
        self._nccl: Any = None  # as a group, None means the default one, which is gloo's
        with self._exchanging():
            _join()
        if self.gather(np.array(int(device.type == "cuda" and distributed.is_nccl_available()))).all():
            self._nccl, self._device = _nccl_group(), device

    def gather(self, own: Array) -> Array:
        """Return every worker's array, stacked in the order of their ranks. All have the same shape and dtype."""
        return np.stack([each.numpy() for each in self._all_gather(torch.from_numpy(own), None)])

    def mean(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
        """Return the mean of each tensor over the workers, in main memory unless NCCL is used. None stays None.

        The order of each sum depends only on the number of workers and on the tensors' order and sizes. So it is the
        same in every step, and a resumed run is exact.
        """
        present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        self._require_alike(present)
        means = {name: self._sparse_mean(tensor) for name, tensor in present.items() if tensor.is_sparse}
        for bucket in _buckets({name: tensor for name, tensor in present.items() if not tensor.is_sparse}):
            means |= self._dense_means(bucket)
        return {name: means.get(name) for name in tensors}

    def _require_alike(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuse to add tensors that do not correspond. A bucket of the same size would hide that."""
        layout = [(name, tuple(each.shape), str(each.dtype), each.is_sparse) for name, each in tensors.items()]
        if len(set(self.gather(np.array(derive(0, repr(layout)), np.int64)))) > 1:
            raise WorkError(
                "The workers computed gradients or statistics for different weights, so training stopped. "
                "The last save is intact. Which weights a model uses must not depend on its batch."
            )

    def _dense_means(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sizes = [_padded_size(tensor) for tensor in tensors.values()]
        first, *_ = tensors.values()
        bucket = torch.zeros(sum(sizes), dtype=first.dtype, device=self._device)
        # A gradient's own strides depend on the kernel that computed it, and so may differ from worker to worker.
        means = {
            name: piece.as_strided(tensor.shape, strides_for(tensor.shape)).copy_(tensor)
            for (name, tensor), piece in zip(tensors.items(), bucket.split_with_sizes(sizes), strict=True)
        }
        with self._exchanging():
            distributed.all_reduce(bucket, group=self._nccl)
        bucket.div_(self._count, rounding_mode=None if bucket.is_floating_point() else "floor")
        return means

    def _sparse_mean(self, gradient: Tensor) -> Tensor:
        """List the rows of all workers. NCCL cannot reduce sparse tensors."""
        values, rows = listed_rows(gradient)
        counts = self.gather(np.array(len(rows))).tolist()

        def joined(own: Tensor) -> Tensor:
            padded = own.new_zeros((max(counts), *own.shape[1:]), device=self._device)
            padded[: len(own)] = own
            pieces = self._all_gather(padded, self._nccl)
            return torch.cat([piece[:count] for piece, count in zip(pieces, counts, strict=True)])

        return sparse_tensor(joined(values) / self._count, joined(rows), gradient.shape)

    def _all_gather(self, own: Tensor, group: Any) -> list[Tensor]:
        pieces = [torch.empty_like(own) for _ in range(self._count)]
        with self._exchanging():
            distributed.all_gather(pieces, own, group=group)
        return pieces

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self._nccl is not None:  # or `_leave` would wait for its unfinished work
                atexit.register(distributed.distributed_c10d._abort_process_group, self._nccl)
                self._nccl = None
            raise WorkerLostError(str(error)) from error


def _buckets(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Group tensors of one dtype, in order, up to `_BUCKET_BYTES`. A larger tensor gets a bucket of its own."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
        bucket: dict[str, Tensor] = {}
        filled = 0
        for name, tensor in tensors.items():
            if tensor.dtype == dtype:
                if bucket and filled + tensor.nbytes > _BUCKET_BYTES:
                    yield bucket
                    bucket, filled = {}, 0
                bucket[name] = tensor
                filled += tensor.nbytes
        yield bucket


def _padded_size(tensor: Tensor) -> int:
    return int(tensor.numel() + -tensor.numel() % _ALIGNMENT)


@cache  # a process has one default group, which serves each model that it trains
def _join() -> None:
    distributed.init_process_group("gloo", timeout=_TIMEOUT)  # reads torchrun's variables
    atexit.register(_leave)


def _leave() -> None:
    """Stop gloo's threads, which would abort the process if they freed a tensor while Python shuts down."""
    # PyTorch 2.7 holds the GIL while it frees a group, and waits for those threads, which may need it. If the backend
    # outlives the group, it is freed without the GIL.
    backend = distributed.group.WORLD._get_backend(HOST)
    distributed.destroy_process_group()
    del backend


@cache
def _nccl_group() -> Any:
    return distributed.new_group(backend="nccl", timeout=_TIMEOUT)
