"""The machines that train together, from the usual TF_CONFIG."""

import json
import os
from dataclasses import dataclass

from ckpttool.errors import InputError

_EXAMPLE = '{"cluster": {"worker": ["one:2222", "two:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Cluster:
    workers: int = 1
    rank: int = 0
    """This process's place among them. The first is the chief."""

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @classmethod
    def from_environment(cls) -> "Cluster":
        try:
            config = json.loads(os.environ.get("TF_CONFIG") or "{}")
            if not config.get("cluster"):
                return cls()
            jobs, task = config["cluster"], config["task"]
            if others := jobs.keys() - {"chief", "worker"}:
                raise InputError(f"TF_CONFIG has the job {min(others)!r}, but ckpt needs only a chief and workers.")
            tasks = [(job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, ())))]
            return cls(len(tasks), tasks.index((task["type"], int(task.get("index", 0)))))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"TF_CONFIG names no task of a cluster. Unset it, or write it like {_EXAMPLE}") from error
