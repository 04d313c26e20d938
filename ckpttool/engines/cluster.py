"""The processes that train together, as environment variables describe them: TF_CONFIG, or those that torchrun sets."""

import json
import os
from dataclasses import dataclass

from ckpttool.errors import InputError
from ckpttool.options import integer, validate

_EXAMPLE_CONFIG = '{"cluster": {"worker": ["one:2222", "two:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Cluster:
    """The processes that train together.

    Attributes:
        workers: Their number.
        rank: The number of this one. Rank 0, the chief, saves.
        local_rank: Its number among those that torchrun has started on this machine.
        local_workers: The number of those.
    """

    workers: int = 1
    rank: int = 0
    local_rank: int = 0
    local_workers: int = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0


def engine_of_cluster() -> str | None:
    """Return the name of the engine whose variables describe a cluster, if any do. That engine then validates them."""
    if os.environ.get("TORCHELASTIC_RUN_ID"):  # torchrun sets this even for one worker
        return "torch"
    if os.environ.get("TF_CONFIG", "").strip() not in ("", "{}"):
        return "tensorflow"
    return "torch" if os.environ.get("WORLD_SIZE", "") not in ("", "1") else None


def is_chief() -> bool:
    """Return whether this process is the chief or the only worker, without loading an engine."""
    return (torch_cluster if engine_of_cluster() == "torch" else tensorflow_cluster)().is_chief


def tensorflow_cluster() -> Cluster:
    """Return the cluster in TF_CONFIG. Without one, this process is the only worker, and may not be torchrun's."""
    cluster = _from_tf_config()
    if cluster.workers == 1 and (workers := torchrun_workers()) > 1:
        raise InputError(
            f"WORLD_SIZE is {workers}, as under torchrun, but TensorFlow cannot join those workers, so each would "
            "train a separate copy. Give --engine torch, or describe the workers in TF_CONFIG, or unset WORLD_SIZE."
        )
    return cluster


def torch_cluster() -> Cluster:
    """Return the cluster that torchrun has started. Without one, this process is the only worker, even in TF_CONFIG."""
    if (workers := torchrun_workers()) == 1:
        if _from_tf_config().workers > 1:
            raise InputError(
                "TF_CONFIG names several workers, but PyTorch cannot join them, so each would train a separate copy. "
                "Give --engine tensorflow, or start the workers with torchrun, or unset TF_CONFIG."
            )
        return Cluster()
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise InputError(
            f"WORLD_SIZE is {workers}, but {missing[0]} is not set. "
            "Start the workers with torchrun, which sets both, or unset WORLD_SIZE to train alone."
        )
    _number("MASTER_PORT", 1, 65535)
    ranks = _number("RANK", 0, workers - 1), _number("LOCAL_RANK", 0, workers - 1)
    return Cluster(workers, *ranks, _number("LOCAL_WORLD_SIZE", 1, workers))


def torchrun_workers() -> int:
    """Return the number of workers that torchrun has started, or 1 without it."""
    return _number("WORLD_SIZE", 1, float("inf"))


def _number(variable: str, low: int, high: float) -> int:
    """Read a whole number from the environment. It is `low` if it is not set."""
    return validate(f"The variable {variable}", os.environ.get(variable) or low, integer(low, high))


def _from_tf_config() -> Cluster:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config.get("cluster"):
            return Cluster()
        jobs, task = config["cluster"], config["task"]
        if others := jobs.keys() - {"chief", "worker"}:
            raise InputError(f"TF_CONFIG has the job {min(others)!r}, but ckpt needs only a chief and workers.")
        tasks = [(job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, ())))]
        return Cluster(len(tasks), tasks.index((task["type"], int(task.get("index", 0)))))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"TF_CONFIG names no task of a cluster. Unset it, or write it like {_EXAMPLE_CONFIG}"
        ) from error
