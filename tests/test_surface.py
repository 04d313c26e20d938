"""What was released keeps working. surface.json lists it, as words for each name:

    word        a name, a member, a flag or a JSON key
    path@1      an argument that can be given in that position; `path=` by name; `*` and `**` any others
    --to=leras  a value that a flag takes; `--set...` is repeatable; `()` marks a method
    !path       an argument or an abstract method that users must supply

A word may never go, and one with a ! may never be added.
"""

import inspect
import json
import os
import pkgutil
import re
import shlex
import shutil

import click
import numpy as np
import pytest

import ckpttool
from ckpttool import nn, optim
from ckpttool.cli import main
from ckpttool.engines.cards import Card
from ckpttool.engines.status import status_here
from tests.helpers import FACE_FLAGS, FACE_PATHS, TINY, rename_model, set_flags
from tests.manual import COMMANDS, MODULES, SURFACE, flags, public_members
from tests.paths import FOLDERS, REFERENCE

RELEASED = json.loads(SURFACE.read_bytes())
HOW_TO_RECORD = "Document them, then record them: CKPT_RECORD=1 pytest tests/test_surface.py"
PRIVATE_ARGUMENTS = {
    ckpttool.repair: {"on_plan"},
    ckpttool.Checkpoint: {
        "previews",
        "extras",
        "omitted",
        "nesting",
        "globals",
        "unused",
        "layers_with_code",
        "signature",
    },
    ckpttool.Part: {"path", "roles", "nesting"},
    ckpttool.Tensor: {"tie"},
    nn.Randomness: {"share", "shares"},
}
RESULTS = (nn.LoadReport, optim.Tf1Report)  # users read these, and make none
TF1, KERNEL = REFERENCE / "tf1-checkpoint", {"kernel": "weight"}

# For each class with public members, the way in which a user gets one. It has the folder of a model.
SPECIMENS = {
    "Checkpoint": ckpttool.open_checkpoint,
    "Part": lambda model: ckpttool.open_checkpoint(model).parts["src_dst_opt"],
    "Tensor": lambda model: SPECIMENS["Part"](model).tensors["iters:0"],
    "Table": lambda model: ckpttool.open_checkpoint(model).loss_history,
    "Inspection": ckpttool.inspect,
    "Conversion": lambda model: ckpttool.convert(model, "m.safetensors"),
    "Verification": ckpttool.verify,
    "Finding": lambda model: ckpttool.verify(without_state(model)).findings[0],
    "DamageError": lambda model: SPECIMENS["Finding"](model).damage,
    "Repair": ckpttool.repair,
    "Step": lambda model: ckpttool.repair(without_state(model)).steps[0],
    "Entry": ckpttool.snapshot,
    "Restoration": lambda model: ckpttool.restore(model, ckpttool.snapshot(model).id),
    "Pruning": ckpttool.prune,
    "Listing": ckpttool.list_checkpoints,
    "ListedRun": lambda model: ckpttool.list_checkpoints(model).runs[0],
    "ListedCheckpoint": lambda model: ckpttool.list_checkpoints(model).checkpoints[0],
    "RunPruning": lambda model: ckpttool.prune_run(model, keep_last=1),
    "Sighting": lambda model: next(ckpttool.watch(model, interval=0.01)),
    "PageServer": lambda _: closed(ckpttool.PageServer()),
    "Difference": lambda model: ckpttool.diff(model, model),
    "TensorDifference": lambda model: ckpttool.diff(model, model).tensors[0],
    "Distance": lambda model: ckpttool.diff(model, model).tensors[0].distance,
    "Edit": lambda model: ckpttool.edit(model, iteration=5),
    "Saved": lambda model: ckpttool.edit(model, iteration=5).saved,
    "Average": lambda model: ckpttool.average([model, model], "mean"),
    "Growth": lambda model: ckpttool.grow(model, "wider", options={"e_dims": 6}),
    "Report": lambda model: ckpttool.write_report(model, "report.html"),
    "Prediction": lambda model: ckpttool.predict(model, "out", faces=FACE_PATHS["dst"], limit=1, engine="torch"),
    "Evaluation": lambda model: ckpttool.evaluate(model, **FACE_PATHS, samples=1, worst=1, engine="torch"),
    "ModelScore": lambda model: SPECIMENS["Evaluation"](model).results[0],
    "SampleScore": lambda model: SPECIMENS["ModelScore"](model).worst[0],
    "Export": lambda model: ckpttool.export(model, "m.dfm"),
    "Devices": lambda _: ckpttool.devices(),
    "Device": lambda _: ckpttool.devices().devices[0],
    "EngineStatus": lambda _: ckpttool.devices().engines[0],
    "Card": lambda _: ckpttool.devices().cards[0],
    "DeviceCheck": lambda _: ckpttool.check_device("cpu", engine="torch"),
    "Session": lambda model: ckpttool.Session(model, **FACE_PATHS),
    "Outcome": lambda model: ckpttool.Session(model, **FACE_PATHS).train(steps=0),
    "Observer": lambda _: ckpttool.Observer(),
    "Family": lambda _: Gan(ckpttool.GanOptions({})),
    "GanFamily": lambda _: Gan(ckpttool.GanOptions({})),
    "Objective": lambda _: ckpttool.Objective(0),
    "TrainingOptions": lambda _: ckpttool.TrainingOptions({}),
    "Saveable": lambda _: nn.Module(name="net"),
    "Module": lambda _: nn.Module(name="net"),
    "Weight": lambda _: nn.Weight((1,)),
    "LoadReport": lambda _: nn.Module(name="net").load("absent.npy"),
    "Randomness": lambda _: nn.Randomness(0, 0),
    "Optimizer": lambda _: optim.Optimizer("sgd", nn.Dense(1, 1, name="net").weights, name="opt"),
    "Rule": lambda _: optim.RMSprop(),
    "Tf1Report": lambda _: optim.restore_tf1(TF1, nn.Dense(3, 2, name="fc"), scope="discriminator/fc", rename=KERNEL),
}

FACE_WORDS = shlex.join(map(str, FACE_FLAGS))
HELD_OUT_WORDS = shlex.join(f"--eval-{side}={path}" for side, path in FACE_PATHS.items())
# Between them, a command's lines bring out all its keys.
JSON_LINES = {
    "inspect": [
        "model --stats --values --graph --match iters",
        "lost",
        "two",
        shlex.quote(str(TF1)),
        "odd.npz",
        shlex.quote(str(REFERENCE / "exports" / "amp.dfm")),
    ],
    "convert": ["odd.npz odd.safetensors"],
    "resume-train": [
        f"model --steps 0 {FACE_WORDS}",
        f"model --steps 0 --output scored {FACE_WORDS} {HELD_OUT_WORDS} --eval-samples 1 --engine torch",
    ],
    "devices": ["", "--check --engine torch"],
    "verify": ["lost"],
    "repair": ["lost"],
    "init": [f"saehd fresh {shlex.join(set_flags(TINY))}"],
    "snapshot": ["scratch"],
    "log": ["model"],
    "restore": ["scratch s1"],
    "prune": ["model", "model --run --keep-last 1"],
    "ls": ["model"],
    "report": ["lost --output report.html"],
    "predict": [f"model --faces {shlex.quote(str(FACE_PATHS['dst']))} --limit 1 --output out --engine torch"],
    "eval": [f"model {FACE_WORDS} --samples 1 --worst 1 --engine torch"],
    "export": ["model exported.dfm"],
    "diff": ["model@s1 model"],
    "edit": ["model --set batch_size=3 --output edited"],
    "average": ["model model@s1 --output mean"],
    "grow": ["model --set e_dims=6 --output wider"],
}
# These hold a model's own names.
MAPS = {"options", "metadata", "losses", "metrics"}


class Gan(ckpttool.GanFamily):
    def build(self):
        self.inputs = {"x": ()}


@pytest.fixture(autouse=True)
def quick_devices(monkeypatch):
    """Shorten `devices --check`, and make `devices` start no subprocess and find the same card everywhere."""
    monkeypatch.setattr("ckpttool.train.trial._COMPARED_STEPS", 1)
    monkeypatch.setattr("ckpttool.train.trial._TIMED_SECONDS", 1e-9)
    monkeypatch.setattr("ckpttool.jobs.devices.find_cards", lambda: (Card("AMD", "Radeon"),))
    monkeypatch.setattr("ckpttool.jobs.devices.status_without_import", status_here)


def closed(server):
    server.close()
    return server


def without_state(folder):
    (folder / "tiny_SAEHD_data.dat").unlink()
    return folder


def breaks(released, current):
    gone = [f"{name} is gone" for name in released if name not in current]
    kept = [(name, set(released[name]), set(current[name])) for name in released if name in current]
    lost = [f"{name} has lost {word}" for name, old, new in kept for word in old - new if word[0] != "!"]
    demands = [f"{name} now requires {word[1:]}" for name, old, new in kept for word in new - old if word[0] == "!"]
    return gone + lost + demands


def check(group, current):
    released = {name: words.split() for name, words in RELEASED.get(group, {}).items()}
    assert breaks(released, current) == [], "This would break users' programs."
    current = {name: " ".join(sorted(words)) for name, words in current.items()}
    if os.environ.get("CKPT_RECORD"):
        RELEASED[group] = current
        SURFACE.write_bytes(json.dumps(RELEASED, indent=1, sort_keys=True).encode() + b"\n")
    assert current == RELEASED.get(group), f"There are additions. {HOW_TO_RECORD}"


def groups(kind, current):
    """Also those that were released and have gone since."""
    return sorted({*current} | {group.removeprefix(f"{kind} ") for group in RELEASED if group.startswith(f"{kind} ")})


def arguments(function):
    words = [f"!{method}()" for method in getattr(function, "__abstractmethods__", ())]
    for position, each in enumerate(inspect.signature(function).parameters.values(), 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            words.append("*" if each.kind == each.VAR_POSITIONAL else "**")
        elif each.name not in PRIVATE_ARGUMENTS.get(function, ()):
            words += [f"{each.name}@{position}"] * (each.kind != each.KEYWORD_ONLY)
            words += [f"{each.name}="] * (each.kind != each.POSITIONAL_ONLY)
            words += [f"!{each.name}"] * (each.default is each.empty)
    return words


def described(thing):
    if isinstance(thing, type) and issubclass(thing, Exception):
        return [base.__name__ for base in thing.__mro__[1:-2]]  # users catch these, and make none
    is_ours = callable(thing) and thing.__module__.startswith("ckpttool")
    return arguments(thing) if is_ours and thing not in RESULTS else []


def usage(command):
    words = [*flags(command)]
    for position, each in enumerate((each for each in command.params if isinstance(each, click.Argument)), 1):
        words += [f"@{position}", *[f"@{position}..."] * (each.nargs == -1), *[f"!@{position}"] * each.required]
    for each in (each for each in command.params if isinstance(each, click.Option)):
        flag = each.opts[0]
        words += [f"{flag}={value}" for value in getattr(each.type, "choices", [] if each.is_flag else ["VALUE"])]
        words += [f"{flag}..."] * each.multiple + [f"!{flag}"] * each.required
    return words


def keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            name = f"{path}.{'*' if path.rpartition('.')[2] in MAPS else key}".removeprefix(".")
            yield from [] if name.endswith("*") else [name]
            yield from keys(item, name)


@pytest.mark.parametrize("module", groups("module", MODULES))
def test_names_and_arguments(module):
    check(f"module {module}", {name: described(getattr(MODULES[module], name)) for name in MODULES[module].__all__})


@pytest.mark.parametrize("module", MODULES)
def test_help_explains_every_argument(module):
    unexplained = []
    for name in MODULES[module].__all__:
        value = getattr(MODULES[module], name)
        names = {re.split("[@=]", word)[0] for word in described(value) if "@" in word or "=" in word}
        words = re.findall(r"\w+", inspect.getdoc(value) or "")
        unexplained += [f"{name}({each})" for each in sorted(names.difference(words))]
    assert not unexplained


def test_no_subpackage_hides_a_public_function():
    # Importing a submodule sets the attribute of that name on its package.
    submodules = {module.name for module in pkgutil.iter_modules(ckpttool.__path__)}
    assert submodules & set(ckpttool.__all__) == {"nn", "optim", "options"}


@pytest.mark.parametrize("name", groups("class", public_members()))
def test_members(name, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    specimen = SPECIMENS[name](model)
    members = {member: getattr(specimen, member) for member in public_members().get(name, [])}
    methods = {member: ["()", *arguments(value)] for member, value in members.items() if inspect.ismethod(value)}
    check(f"class {name}", {member: methods.get(member, []) for member in members})


def test_commands_and_flags():
    check("commands", {name: usage(command) for name, command in ({"ckpt": main} | COMMANDS).items()})


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """What JSON_LINES name. The lines change none but `scratch`."""
    root = tmp_path_factory.mktemp("inputs")
    model, lost, two = (shutil.copytree(FOLDERS / "saehd-liae-ud", root / name) for name in ("model", "lost", "two"))
    ckpttool.edit(model, options={"batch_size": 4}, reinit=["inter_B"])
    shutil.copytree(model, root / "scratch")
    without_state(lost)
    rename_model(two, "tiny", "other")
    ckpttool.convert(model, two)
    np.savez(root / "odd.npz", weight=np.ones(2), words=np.array([{}]))
    return root


@pytest.mark.parametrize("name", groups("json", [name for name in COMMANDS if "--json" in flags(COMMANDS[name])]))
def test_json_keys(name, ckpt, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    found = set()
    for line in JSON_LINES[name]:
        code = {"inspect lost": 2, "verify lost": 1, "repair lost": 1}.get(f"{name} {line}", int(name == "diff"))
        found.update(keys(json.loads(ckpt(name, *shlex.split(line), "--json", code=code).out)))
    check(f"json {name}", {"keys": found})


@pytest.mark.parametrize(
    ("later", "is_broken"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, b=1: 0, True),
        (lambda a, d=3, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_what_counts_as_a_break(later, is_broken):
    assert bool(breaks({"f": arguments(lambda a, b=1, *, c=2: 0)}, {"f": arguments(later)})) == is_broken
    assert breaks({"f": []}, {"g": []}) == ["f is gone"]
