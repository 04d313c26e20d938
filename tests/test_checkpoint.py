"""Ties and nestings follow the changes to a checkpoint."""

from dataclasses import replace

import numpy as np

from ckpttool import Checkpoint, Part, Tensor
from ckpttool.arithmetic.cast import Cast
from ckpttool.arithmetic.mean import Term, mean
from ckpttool.checkpoint import TensorRole
from ckpttool.nesting import ORDERED_DICT, Instance, Reference, plain
from ckpttool.progress import with_progress

TIED = [[("model", "embed"), ("model", "head")]]


def training():
    shared = replace(Tensor.of(np.arange(6, dtype=np.float32)), tie=object())
    weights = {"embed": shared, "bias": Tensor.of(np.ones(2, np.float32)), "head": shared}
    model = Part("model", weights, nesting=Instance(ORDERED_DICT, {key: Reference(key=key) for key in weights}))
    optimizer = Part(
        "optimizer",
        {"state.0.exp_avg": Tensor.of(np.zeros(6, np.float32))},
        "optimizer",
        roles={"state.0.exp_avg": TensorRole("slot", "embed", "exp_avg")},
        nesting={"state": {0: {"exp_avg": Reference(key="state.0.exp_avg")}}, "param_groups": [{"params": [0]}]},
    )
    other = Part("other", {"loss": Tensor.of(0.5)}, "other")
    nesting = {"model": Reference("model"), "optimizer": Reference("optimizer"), "loss": Reference("other", "loss")}
    return Checkpoint({}, nesting=nesting | {"epoch": 3}).with_parts([model, optimizer, other])


def test_a_tied_tensor_counts_once():
    checkpoint = training()
    assert checkpoint.ties == TIED
    assert checkpoint.parameters == checkpoint.parts["model"].size == 8


def test_ties_survive_a_cast_and_progress():
    assert with_progress(Cast(np.dtype(np.float16)).weights_of(training()), print).ties == TIED


def test_a_name_that_gets_other_values_is_no_longer_tied():
    assert training().map(lambda _, key, tensor: tensor.map(np.negative) if key == "head" else tensor).ties == []
    assert training().map(lambda _, key, tensor: tensor.astype(np.dtype("f2")) if key == "head" else tensor).ties == []


def test_a_mean_is_tied_only_if_all_its_inputs_are():
    untied = training().map(lambda _, key, tensor: tensor.map(np.negative) if key == "head" else tensor)
    assert mean([Term("a", training(), 1), Term("b", training(), 1)]).ties == TIED
    assert mean([Term("a", training(), 1), Term("b", untied, 1)]).ties == []


def test_renaming_and_removing_keys_carries_ties_roles_and_places_along():
    names = {"embed": "wte", "bias": None, "loss": None}
    checkpoint = training().with_keys(lambda _, key: names.get(key, key))
    model, optimizer = checkpoint.parts.values()
    assert checkpoint.ties == [[("model", "wte"), ("model", "head")]]
    assert optimizer.roles["state.0.exp_avg"].owner == "wte"
    assert plain(checkpoint.nested()) == {
        "model": model.tensors,
        "optimizer": {
            "state": {0: {"exp_avg": optimizer.tensors["state.0.exp_avg"]}},
            "param_groups": [{"params": [0]}],
        },
        "epoch": 3,
    }


def test_a_removed_part_takes_its_entry_along_and_an_added_one_gets_an_entry():
    checkpoint, new = training(), Tensor.of(1.0)
    model = replace(checkpoint.parts["model"], tensors=checkpoint.parts["model"].tensors | {"new": new})
    nested = plain(checkpoint.with_parts([model, Part("ema", {"new": new})]).nested())
    assert nested == {"model": model.tensors, "epoch": 3, "ema": {"new": new}}
