"""Training on PyTorch's devices, with several machines started by torchrun.

A worker's variables are on its first device. Each further replica computes with its own copies of the weights, and its
gradients are brought to the first device. There they are averaged with those of the other workers, and applied.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckpttool.engines.cluster import torch_cluster
from ckpttool.engines.current import use_engine
from ckpttool.engines.devices import Device, DeviceRequest
from ckpttool.engines.engine import Engine, Value
from ckpttool.engines.placement import Placement
from ckpttool.engines.torch import compiling, failures
from ckpttool.engines.torch.devices import claim_devices
from ckpttool.engines.torch.fused_objectives import FusedObjective
from ckpttool.engines.torch.operations import listed_rows, sparse_tensor
from ckpttool.engines.torch.transfers import Download, upload_batch
from ckpttool.engines.torch.variables import HOST, Variable, current_scope, scope_with, to_device
from ckpttool.engines.torch.workers import WorkerLostError, Workers
from ckpttool.errors import InputError, WorkError
from ckpttool.tensor import Array


class _PerReplica(list[Any]):
    """One value for each replica of this process."""


class TorchPlacement(Placement):
    def __init__(self, engine: Engine, request: DeviceRequest) -> None:
        super().__init__(engine, request, torch_cluster())
        if self.cluster.local_workers > 1 and request.kind == "gpu" and request.numbers != (0,):
            raise InputError(
                "torchrun has started several workers on this machine, and each takes the GPU of its LOCAL_RANK. "
                "Give --device gpu, and choose the GPUs with the variable CUDA_VISIBLE_DEVICES."
            )
        first = self.cluster.rank * self.local_replicas
        self._replica_numbers = range(first, first + self.local_replicas)
        self._gpu_failure: str | None = None

    @cached_property
    def _claimed(self) -> list[tuple[torch.device, Device]]:
        request = self._request
        if self.cluster.local_rank and request.numbers == (0,) and request.kind != "cpu" and self.engine.gpus():
            request = replace(request, numbers=(self.cluster.local_rank,))
        claimed = claim_devices(request)
        if claimed[0][0].type == "cuda":
            torch.backends.cudnn.benchmark = True  # the shapes never change, so timing each convolution once pays
        return claimed

    @cached_property
    def _workers(self) -> Workers:
        return Workers(self.cluster, self._torch_devices[0])

    @property
    def _torch_devices(self) -> list[torch.device]:
        return [device for device, _ in self._claimed]

    @property
    def devices(self) -> Sequence[Device]:
        return [described for _, described in self._claimed]

    @property
    def _can_compile(self) -> bool:
        return compiling.is_available(self._torch_devices[0])

    @property
    def fuses_objectives(self) -> bool:
        return self._compiles == "all" and self._can_compile

    def fuse_objective(self, function: Callable[..., Sequence[Value]]) -> Callable[..., Sequence[Value]]:
        return FusedObjective(function)

    def replicating_variables(self) -> AbstractContextManager[Any]:
        return self.on_first_device()

    def on_first_device(self) -> AbstractContextManager[Any]:
        return _computing_on(self._torch_devices[0])

    def copy_to_replicas(self, variables: Iterable[Variable]) -> None:
        # A copy between GPUs waits for all the work that is queued on its source. If a replica fetched each weight as
        # it needed it, it could not start before the first replica had finished.
        others = list(zip(self._replica_numbers, self._torch_devices, strict=True))[1:]
        for variable in variables if others else ():
            for replica, device in others:
                if variable.tensor.ndim and replica not in variable.by_replica:  # scalars stay in main memory
                    variable.by_replica[replica] = variable.tensor.to(device, copy=True)

    def distribute(self, shares: Sequence[Mapping[str, Array]]) -> Any:
        return _PerReplica(upload_batch(*pair) for pair in zip(shares, self._torch_devices, strict=True))

    def replicated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            results = []
            for number, device in enumerate(self._torch_devices):
                own = [each[number] if isinstance(each, _PerReplica) else each for each in arguments]
                replica = self._replica_numbers[number] if self.replicas > 1 else None
                with use_engine(self.engine), _computing_on(device), scope_with(replica=replica):
                    results.append(function(*own))
            is_tuple = isinstance(results[0], tuple)
            return tuple(map(_PerReplica, zip(*results, strict=True))) if is_tuple else _PerReplica(results)

        return run

    def replica_number(self) -> Value:
        return current_scope().replica or 0

    def start_download(self, scalars: Mapping[str, Value]) -> Any:
        return Download(scalars)

    def mean(self, downloads: Any) -> dict[str, float]:
        values = np.array([each.wait() for each in downloads])
        if self.cluster.workers > 1:
            values = np.concatenate(self._workers.gather(values))
        with np.errstate(invalid="ignore"):  # infinite losses are the caller's to report
            return dict(zip(downloads[0].names, values.mean(axis=0).tolist(), strict=True))

    def applying_gradients(self, function: Callable[..., None], *, on_host: bool) -> Callable[..., None]:
        def apply(gradients: _PerReplica, iteration: int) -> None:
            device = HOST if on_host else self._torch_devices[0]
            means = self._means({name: [each[name] for each in gradients] for name in gradients[0]}, device)
            with use_engine(self.engine), _computing_on(device):
                function(means, iteration)

        return apply

    def average_variables(self, variables: Mapping[str, Variable]) -> None:
        values = {
            name: [variable.by_replica.get(replica, variable.tensor) for replica in self._replica_numbers]
            for name, variable in variables.items()
        }
        for name, mean in self._means(values, self._torch_devices[0]).items():
            variables[name].replace(mean)

    def gather(self, number: int) -> Array:
        if self.cluster.workers == 1:
            return np.array([number])
        with self.failures_explained():
            return self._workers.gather(np.array(number, np.int64))

    @contextmanager
    def failures_explained(self) -> Iterator[None]:
        # A GPU reports a failure at some later call, so nothing that it holds can be trusted after one. That stays so
        # even if the caller went on, as it does after a failed preview.
        if self._gpu_failure:
            raise self._device_failed(self._gpu_failure)
        try:
            yield
        except (RuntimeError, InputError) as error:
            # An error inside a user's own family may have been taken for a mistake in its code already.
            cause = error.__cause__ if isinstance(error, InputError) else error
            if isinstance(cause, RuntimeError) and (explained := self._explain(cause)):
                raise explained from cause
            raise

    def peak_device_memory(self) -> int | None:
        device = self._torch_devices[0]
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None

    def _means(self, values: Mapping[str, Sequence[Tensor | None]], device: torch.device) -> dict[str, Any]:
        """Return the means over all replicas, on `device`, given each tensor on each of this worker's replicas."""
        if self.cluster.workers == 1:
            return {name: _mean(each, device) for name, each in values.items()}
        with self.on_first_device():
            means = self._workers.mean({name: _mean(each, self._torch_devices[0]) for name, each in values.items()})
        return {name: None if mean is None else to_device(mean, device) for name, mean in means.items()}

    def _explain(self, error: RuntimeError) -> WorkError | None:
        if failures.is_out_of_memory(error):
            return self._out_of_memory()
        if failure := failures.gpu_failure(error):
            self._gpu_failure = failure
            return self._device_failed(failure)
        return self._worker_lost(str(error)) if isinstance(error, WorkerLostError) else None


@contextmanager
def _computing_on(device: torch.device) -> Iterator[None]:
    """Make a device the current one, for CUDA too: NCCL and pinned memory would otherwise open GPU 0 as well."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), scope_with(device=device):
        yield


def _mean(values: Sequence[Tensor | None], device: torch.device) -> Tensor | None:
    """Return the mean of tensors on `device`, added in order. None counts as 0, and the mean of only those is None."""
    present = [value for value in values if value is not None]
    moved = (to_device(value, device) for value in present)  # one at a time, to save memory
    if len(values) == 1 or not present:
        return next(moved, None)
    if all(value.is_sparse for value in present):
        listed, rows = zip(*map(listed_rows, moved), strict=True)
        return sparse_tensor(torch.cat(listed) / len(values), torch.cat(rows), present[0].shape)
    return reduce(torch.add, (each.to_dense() for each in moved)) / len(values)
