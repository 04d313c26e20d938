"""Two real PyTorch workers on loopback, and the variables that describe them."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
import torch

from ckpttool import InputError, open_checkpoint
from ckpttool.engines import load_engine
from ckpttool.engines.cluster import Cluster
from ckpttool.engines.devices import Device, DeviceRequest
from ckpttool.engines.torch import devices, workers
from tests.engines import table
from tests.helpers import THOROUGH, exact
from tests.paths import ROOT
from tests.train import small
from tests.train.worker_processes import PATIENCE, assert_killing_one_ends_the_other, wait_for

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CKPT_ENGINE": "torch"}
TORCHRUN = {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
TF_CONFIG = json.dumps({"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}, "task": {"type": "worker", "index": 0}})
# Starting a worker takes seconds, so one pair of them does several jobs.
JOBS = """
import hashlib, json, sys
from pathlib import Path
import torch
from ckpttool import InputError, WorkError
from ckpttool.engines.torch import workers
from tests.engines import table
from tests.helpers import THOROUGH, placement_on
from tests.train import small

results, folder, placement = {}, Path(sys.argv[1]), placement_on("cpu")
rank = placement.cluster.rank
workers._BUCKET_BYTES = 200  # so that the model takes several

def train(name, steps, device="cpu", **choices):
    session = small.session(folder / name / "model", device=device, **choices)
    session.train(steps=steps)
    parts = session._live.model.parts.values()
    values = (weight.read().tobytes() for part in parts for weight in part.weights.values())
    results[name] = hashlib.sha256(b"".join(values)).hexdigest()

train("five", 5)
train("resumed", 3)
train("resumed", 2)
train("four-replicas", 5, device="cpu:0,1", accumulate=2)
train("float16", 2, precision="float16")
results["table"] = table.trained(placement)
kernel = torch.arange(24.0).reshape(1, 2, 3, 4)
own = kernel.transpose(2, 3).contiguous().transpose(2, 3) * 3 if rank else kernel
results["strides"] = torch.equal(placement._workers.mean({"kernel": own})["kernel"], 2 * kernel)
try:
    placement._workers.mean({"ab"[rank]: kernel})
except WorkError as error:
    results["other weights"] = str(error)
try:
    small.session(folder / "five" / "model", device="cpu", seed=rank).dry_run()
except InputError as error:
    results["other seeds"] = str(error)
if THOROUGH:
    from tests.families.cases import check_training
    check_training("saehd-df-u-two-devices", placement)
(folder / f"{rank}.json").write_text(json.dumps(results))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextmanager
def started(arguments, *environments):
    """Start one Python process for each environment."""
    with ExitStack() as stack:
        processes = []
        for environment in environments:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"} | environment,
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate if "torch.distributed.run" in arguments else process.kill)
        yield processes


def torchrun(*arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--local-addr", "127.0.0.1"]
    return started(["-m", "torch.distributed.run", "--nproc-per-node", 2, *address, *arguments], {})


def command(model, *flags):
    return ["-m", "ckpttool", "resume-train", *small.flags(model), "--device", "cpu", *flags]


def pair(arguments):
    shared = TORCHRUN | {"MASTER_PORT": free_port()}
    return started(arguments, shared | {"RANK": "0"}, shared | {"RANK": "1"})


def alone(folder, steps, options=None, **choices):
    return small.trained(folder, steps, options, engine="torch", **{"device": "cpu"} | choices)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The folder in which two workers under torchrun have done JOBS."""
    folder = tmp_path_factory.mktemp("workers")
    for name in ("five", "resumed", "four-replicas", "float16"):
        small.make(folder / name)
    with torchrun("--no-python", sys.executable, "-c", JOBS, folder) as [process]:
        _, error = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0, error
    return folder


@pytest.fixture(scope="module")
def results(jobs):
    chief, other = (json.loads((jobs / f"{rank}.json").read_text()) for rank in range(2))
    assert chief == other  # with the digests of their weights, slots and statistics
    return chief


@pytest.mark.parametrize(("name", "replicas"), [("five", 2), ("four-replicas", 4)])
def test_workers_take_the_step_of_one_process_on_the_whole_batch(jobs, tmp_path, name, replicas):
    # Replicas average their gradients where one device sums, and a batch's variance is not the mean of its pieces'.
    whole, differing = alone(tmp_path, 5, {"lr": 0.01 / replicas}), "running_var" if replicas == 2 else "running"
    small.assert_close(small.values(jobs / name / "model"), whole, but=(differing, "opt/"))


def test_two_workers_equal_two_devices_in_slots_and_statistics_too(jobs, tmp_path):
    small.assert_close(small.values(jobs / "five" / "model"), alone(tmp_path, 5, device="cpu:0,1"), rtol=1e-6)


def test_three_steps_and_two_give_the_bits_of_five(jobs, results):
    assert exact(small.values(jobs / "resumed" / "model")) == exact(small.values(jobs / "five" / "model"))
    assert results["resumed"] == results["five"]


def test_sparse_gradients_stay_sparse(results):
    table.check(results["table"])


def test_gradients_may_lie_differently_in_each_workers_memory(results):
    assert results["strides"]


def test_workers_that_differ_refuse_to_train(results):
    assert "the workers differ" in results["other seeds"]
    assert "for different weights" in results["other weights"]


def test_a_signal_to_any_worker_saves_once_and_stops_all(tmp_path):
    model = small.make(tmp_path, lr=0.002)
    with pair(command(model, "--json")) as (chief, other):
        wait_for(other, "iteration")
        other.send_signal(signal.SIGTERM)
        by_chief, by_other = (json.loads(each.communicate(timeout=PATIENCE)[0]) for each in (chief, other))
    assert (chief.returncode, other.returncode) == (0, 128 + signal.SIGTERM)
    assert (by_chief["saves"], by_other["saves"]) == (1, 0)
    assert by_chief["iteration"] == by_other["iteration"] == open_checkpoint(model).iteration


@pytest.mark.skipif(not THOROUGH, reason="torchrun only passes the signal on")
def test_ctrl_c_in_torchrun_saves(tmp_path):
    model = small.make(tmp_path, lr=0.002)
    with torchrun(*command(model)) as [process]:
        wait_for(process, "iteration")
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=PATIENCE)
    assert open_checkpoint(model).parts["opt"].step > 0


@pytest.mark.parametrize("victim", [0, 1] if THOROUGH else [1])
def test_a_killed_worker_ends_the_others(tmp_path, victim):
    model = small.make(tmp_path, lr=0.002)
    with pair(command(model, "--save-every", 5)) as processes:
        assert_killing_one_ends_the_other(processes, victim, model)


def test_buckets_keep_the_order_and_one_dtype(monkeypatch):
    monkeypatch.setattr(workers, "_BUCKET_BYTES", 40)
    tensors = {name: torch.zeros(size) for name, size in zip("abcde", (20, 4, 1, 6, 1), strict=True)}
    tensors["c"] = tensors["c"].double()
    assert ["".join(bucket) for bucket in workers._buckets(tensors)] == ["a", "bd", "e", "c"]


# The tests below only read the variables. A placement connects to nothing until it is used.


def placement_with(monkeypatch, variables, device="auto", engine="torch"):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return load_engine(engine).placement(DeviceRequest.parse(device))


def test_the_cluster_comes_from_the_variables(monkeypatch):
    assert placement_with(monkeypatch, {"WORLD_SIZE": "1"}).cluster == Cluster(1, 0)
    # Some clouds set the variables of both libraries.
    assert placement_with(monkeypatch, TORCHRUN | {"TF_CONFIG": TF_CONFIG}).cluster == Cluster(2, 1)
    assert placement_with(monkeypatch, {}, engine="tensorflow").cluster == Cluster(2, 0)


@pytest.mark.parametrize(
    ("variables", "engine", "message"),
    [
        (TORCHRUN | {"WORLD_SIZE": "two"}, "auto", "WORLD_SIZE is 'two'"),
        (TORCHRUN | {"WORLD_SIZE": "0"}, "torch", "WORLD_SIZE is '0'"),
        (TORCHRUN | {"RANK": "2"}, "torch", "RANK is '2'"),
        (TORCHRUN | {"LOCAL_RANK": "-1"}, "torch", "LOCAL_RANK is '-1'"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "torch", "MASTER_PORT is '70000'"),
        (TORCHRUN | {"MASTER_ADDR": ""}, "torch", "MASTER_ADDR is not set"),
        (TORCHRUN, "tensorflow", "separate copy. Give --engine torch"),
        ({"TF_CONFIG": TF_CONFIG}, "torch", "separate copy. Give --engine tensorflow"),
    ],
)
def test_refusals(monkeypatch, tmp_path, variables, engine, message):
    model = small.make(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        small.session(model, engine=engine)


def test_each_worker_takes_the_gpu_of_its_local_rank(monkeypatch):
    second = TORCHRUN | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    gpus = [(torch.device("meta"), Device(f"gpu:{number}", "a GPU", True)) for number in range(2)]
    monkeypatch.setattr(devices, "_gpus", lambda: gpus)
    for given, taken in {"auto": "gpu:1", "gpu": "gpu:1", "cpu": "cpu:0"}.items():
        assert str(placement_with(monkeypatch, second, given)) == f"{taken} as worker 1 of 2"
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        placement_with(monkeypatch, second, "gpu:0,1")
    gpus.pop()
    with pytest.raises(InputError, match="sees no gpu:1"):
        str(placement_with(monkeypatch, second))
