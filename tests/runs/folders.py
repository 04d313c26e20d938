"""Runs as other programs leave them, and helpers that prune them through the command line."""

import json
import os
import shutil
import time

import numpy as np
import pytest
import safetensors.numpy

from tests.paths import REFERENCE

needs_links = pytest.mark.skipif(os.name == "nt", reason="Windows lets only administrators make symbolic links")


def weights(path, value=1.0, size=6):
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file({"w": np.full(size, value, np.float32)}, path)
    return path


def numbered(folder, *steps, name="step_{}.safetensors"):
    return [weights(folder / name.format(step), step) for step in steps]


def trainer_state(folder, step, best=None):
    state = {"global_step": step, "log_history": [{"loss": 1 / step, "step": step}], "best_model_checkpoint": best}
    (folder / "trainer_state.json").write_text(json.dumps(state))


def trainer_run(folder, *steps, best=None):
    """Write `checkpoint-N` folders without optimizers. As in a real run, each is the best until `best` is reached."""
    for step in steps:
        checkpoint = weights(folder / f"checkpoint-{step}/model.safetensors", step).parent
        (checkpoint / "config.json").write_text("{}")
        trainer_state(checkpoint, step, best and f"D:\\runs\\other name\\checkpoint-{min(step, best)}")
    return folder


def tensorflow_run(folder, *names):
    """Copy one checkpoint under each of these prefixes, with a `.meta` file, and list them in a `checkpoint` file."""
    folder.mkdir(exist_ok=True)
    for name in names:
        for ending in (".index", ".data-00000-of-00001"):
            shutil.copyfile(REFERENCE / f"tf1-checkpoint/model.ckpt-5{ending}", folder / (name + ending))
        (folder / f"{name}.meta").write_bytes(b"graph")
    lines = [f'model_checkpoint_path: "{names[-1]}"', *(f'all_model_checkpoint_paths: "{name}"' for name in names)]
    (folder / "checkpoint").write_text("".join(f"{line}\n" for line in lines))
    return folder


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


def aged(folder):
    """Make everything under a folder a day old."""
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - 86_400,) * 2)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def listed(ckpt, folder, *flags, code=0):
    """Return the JSON of each checkpoint by its path within `folder`, in order."""
    found = json.loads(ckpt("ls", folder, "--json", *flags, code=code).out)["checkpoints"]
    return {os.path.relpath(each["path"], folder).replace(os.sep, "/"): each for each in found}


def pruned(ckpt, folder, *flags):
    """Prune, by default to the last checkpoint, and return the rules that keep each, by id."""
    rule = () if {"--keep-last", "--keep-every"} & {*flags} else ("--keep-last", 1)
    entries = json.loads(ckpt("prune", folder, "--run", "--apply", "--json", *rule, *flags).out)["entries"]
    return {each["id"].replace(os.sep, "/"): each["rules"] for each in entries}


def deleted(rules):
    return {name for name, kept_by in rules.items() if not kept_by}
