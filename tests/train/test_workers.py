"""Two real worker processes, on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from ckpttool import InputError, open_checkpoint
from ckpttool.data.batches import Sampling
from ckpttool.engines.placement import Cluster
from ckpttool.families.registry import build, require_family
from ckpttool.train.batches import batch_source
from tests.helpers import THOROUGH, TINY, placement_on
from tests.paths import FACES, ROOT
from tests.train import small
from tests.train.worker_processes import PATIENCE, assert_killing_one_ends_the_other, wait_for

# Starting a worker takes seconds, so one pair of them does several jobs.
JOBS = """
import hashlib, json, sys
from pathlib import Path
from ckpttool import InputError, Observer, WorkError
from tests.helpers import placement_on
from tests.families.cases import check_training
from tests.helpers import THOROUGH
from tests.train import small

class Failing(Observer):
    def saved(self, iteration):
        raise OSError("The log is gone.")

results, path = {}, Path(sys.argv[1])
placement = placement_on("cpu")
if THOROUGH:
    model = check_training("saehd-df-u-two-devices", placement)
    values = b"".join(weight.read().tobytes() for part in model.parts.values() for weight in part.weights.values())
    results["weights"] = hashlib.sha256(values).hexdigest()
try:
    small.session(path, seed=placement.cluster.rank).dry_run()
except InputError as error:
    results["different seeds"] = str(error)
try:
    outcome = small.session(path).train(save_every=2, background=False, observer=Failing())
    results["failing observer"] = outcome.iteration
except WorkError as error:
    results["failing observer"] = str(error)

control = (session := small.session(path.with_name("steered"))).control
asked = [control.snapshot(), control.previews.request()]
if placement.cluster.rank:
    asked[1].add_done_callback(lambda _: control.stop())
iteration = session.train().iteration
results["steered"] = [iteration, *(str(each.exception(0) or each.result().iteration) for each in asked)]
print(json.dumps(results))
"""


@contextmanager
def workers(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]}
    with ExitStack() as stack:
        processes = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | {"TF_CONFIG": config},
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What the chief and the other worker report of JOBS."""
    model = small.make(tmp_path_factory.mktemp("workers"))
    shutil.copytree(model, model.with_name("steered"))
    with workers("-c", JOBS, model) as processes:
        outputs, errors = zip(*(each.communicate(timeout=PATIENCE) for each in processes), strict=True)
        assert [each.returncode for each in processes] == [0, 0], "".join(errors)
    return list(map(json.loads, outputs))


@pytest.mark.skipif(not THOROUGH, reason="test_replicas.py runs this case on two devices")
def test_both_workers_end_the_two_device_reference_case_with_the_same_weights(results):
    chief, other = results
    assert chief["weights"] == other["weights"]


def test_workers_with_different_seeds_both_refuse_to_train(results):
    assert ["the workers differ" in each["different seeds"] for each in results] == [True, True]


def test_an_error_of_the_chief_after_a_save_stops_both_workers_cleanly(results):
    chief, other = results
    assert chief["failing observer"] == "The log is gone. Training stopped at iteration 3, which is saved."
    assert other["failing observer"] == 3


def test_each_worker_draws_previews_and_can_stop_all_but_only_the_chief_saves(results):
    chief, other = (each["steered"] for each in results)
    assert chief == [2, "1", "1"]
    assert other == [2, "Only the first worker saves the model. Ask that one.", "1"]


def test_a_signal_to_any_worker_saves_once_and_stops_all(tmp_path):
    model = small.make(tmp_path / "two", lr=0.002)
    with workers("-m", "ckpttool", "resume-train", *small.flags(model), "--json") as (chief, other):
        wait_for(other, "iteration")
        other.send_signal(signal.SIGTERM)
        by_chief, by_other = (json.loads(each.communicate(timeout=PATIENCE)[0]) for each in (chief, other))
    assert (chief.returncode, other.returncode) == (0, 128 + signal.SIGTERM)
    assert (by_chief["saves"], by_other["saves"]) == (1, 0)
    assert by_chief["iteration"] == by_other["iteration"] == open_checkpoint(model).iteration
    alone = small.trained(tmp_path / "one", by_chief["steps"], {"lr": 0.001})
    small.assert_close(small.values(model), alone, but=("running_var", "opt/"))


@pytest.mark.parametrize("victim", [0, 1] if THOROUGH else [1], ids=["chief", "other"].__getitem__)
def test_a_killed_worker_ends_the_others(tmp_path, victim):
    model = small.make(tmp_path)
    with workers("-m", "ckpttool", "resume-train", *small.flags(model), "--save-every", 5) as processes:
        assert_killing_one_ends_the_other(processes, victim, model)


@pytest.mark.parametrize("family", ["saehd", "xseg"])
def test_the_workers_shares_make_up_the_batch(family):
    model = build(require_family(family), TINY | {"uniform_yaw": True, "pretrain": family == "xseg"})

    def batch(*share):
        return batch_source(model, Sampling(3, 4, None, *share), FACES / "src", FACES / "dst", None).batch(7)

    first, second = batch(0, 2), batch(1, 2)
    for name, whole in batch().items():
        np.testing.assert_array_equal(np.concatenate([first[name], second[name]]), whole)


def test_tf_config(monkeypatch):
    def cluster(config):
        monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
        return placement_on("auto").cluster

    jobs = {"worker": ["a:1", "b:1"], "chief": ["c:1"]}
    assert cluster("") == cluster({}) == Cluster(1, 0)
    assert cluster({"cluster": jobs, "task": {"type": "chief", "index": 0}}) == Cluster(3, 0)
    assert cluster({"cluster": jobs, "task": {"type": "worker", "index": 1}}) == Cluster(3, 2)
    no_such_task, with_servers = {"type": "worker", "index": 2}, jobs | {"ps": ["d:1"]}
    for bad in (
        "{",
        "[1]",
        {"cluster": jobs},
        {"cluster": jobs, "task": no_such_task},
        {"cluster": with_servers, "task": {}},
    ):
        with pytest.raises(InputError, match="TF_CONFIG"):
            cluster(bad)
