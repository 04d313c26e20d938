import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpttool import InputError, nn
from ckpttool.optim import AdaBelief, Optimizer, gan_optimizers
from ckpttool.optim.rules import RULES
from ckpttool.optim.settings import OPTIONS, option_names

WEIGHTS = {"net/a:0": nn.Weight((2, 2)), "net/b:0": nn.Weight((2,)), "net/mean:0": nn.Weight((2,), trainable=False)}
GAN = {"d_trainer": "adam", "g_trainer": "sgd", "d_learn_rate": 0.1, "g_learn_rate": 0.2}


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("lr", "5e-5", 5e-5),
        ("lr", ".5", 0.5),
        ("lr", np.float32(0.5), 0.5),
        ("lr", "[1, 0.5]", [1.0, 0.5]),
        ("lr", np.array([1, 2]), [1.0, 2.0]),
        ("lr", '{"net/a": 1}', {"net/a": 1.0}),
        ("max_norm_axes", '{"net/a": [0, -1]}', {"net/a": [0, -1]}),
        ("max_norm_axes", {"net/a": (np.int64(1),)}, {"net/a": [1]}),
        ("epsilon", "auto", None),
        ("decay", None, "none"),
        ("decay_steps", "1e4", 10_000),
        ("ema_debias", "y", True),
    ],
)
def test_typed_and_stored_forms_give_plain_values(name, given, value):
    assert repr(OPTIONS[name](given)) == repr(value)


_SCALARS = st.none() | st.booleans() | st.integers(-2, 2) | st.floats() | st.floats(0, 1) | st.text(max_size=3)
_VALUES = st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)


@given(_VALUES | _VALUES.map(json.dumps))
def test_any_value_is_refused_or_survives_being_stored(given):
    for parse in OPTIONS.values():
        try:
            value = parse(given)
        except ValueError:
            continue
        assert repr(parse(json.loads(json.dumps(value, allow_nan=False)))) == repr(value)


def test_an_option_means_the_same_to_every_rule():
    for rule in RULES.values():
        assert rule.parsers().items() <= OPTIONS.items()
    assert set().union(*map(option_names, RULES)) == OPTIONS.keys()
    assert option_names("adam") - option_names("sgd") == {"beta1", "beta2", "epsilon", "train_its", "polyak_epochs"}


def test_the_manual_names_every_rule_and_option():
    manual = (Path(__file__).parents[2] / "docs/optimizers.md").read_text(encoding="utf-8")
    assert {*RULES, *OPTIONS} <= set(re.findall(r"`([\w-]+)`", manual))


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("adamw", {}, "no optimizer 'adamw'. Choose from: sgd, .*adam, .*nadam"),
        ("rmsprop", {"beta1": 0.5}, "rmsprop has no option 'beta1'. Choose from: rho, epsilon, .*ema_decay"),
        ("nadam", {"train_its": 5}, "no option 'train_its'"),
        ("adam", {"beta1": 1}, "beta1 is 1, but must be a number from 0 to below 1"),
        (AdaBelief(), {"epsilon": 0}, "above 0, or auto"),
        ("adam", {"lr": "nan"}, "at least 0"),
        ("adam", {"lr": "[0.1,"}, "one for each weight"),
        ("adam", {"lr": [1]}, "1 rates for 2 weights"),
        ("adam", {"lr": {"net/a": 1}}, "no rate for net/b:0"),
        ("adam", {"lr": {"net/a": 1, "net/a:0": 2}}, "net/a twice"),
        ("adam", {"lr": {"net/a": 1, "net/b": 1, "net/mean": 1}}, "'net/mean', which this optimizer does not train"),
        ("adam", {"decay": "cosine"}, "one of none, exponential, natural_exp, inverse_time"),
        ("adam", {"decay_steps": 0}, "at least 1"),
        ("adam", {"decay_rate": 0}, "above 0"),
        ("adam", {"lr_dropout": 0}, "to keep"),
        ("adam", {"weight_decay": 0.01}, "a multiplier"),
        ("adam", {"ema_decay": 1}, "ema_debias"),
        ("adam", {"max_norm": 1}, "max_norm_axes"),
        ("adam", {"max_norm": 1, "max_norm_axes": {"net/a": 0}}, "a list of axes"),
        ("adam", {"max_norm": 1, "max_norm_axes": {"net/b": [1]}}, r"distinct axes of \(2,\)"),
        ("adam", {"max_norm": 1, "max_norm_axes": {"net/a": [1, -1]}}, "distinct axes"),
        ("adam", {"train_its": 5, "beta2": 0.9}, "cannot be given with beta2"),
        ("adamax", {"train_its": 5, "ema_decay": 0.9}, "cannot be given with ema_decay"),
        ("adam", {"polyak_epochs": 2}, "needs train_its"),
        ("adam", {"train_its": 1, "polyak_epochs": 0.5}, "at least one step"),
        ("normmomentum", {"norm": 0}, "above 0"),
    ],
)
def test_bad_options_are_refused(rule, options, message):
    with pytest.raises(InputError, match=message):
        Optimizer(rule, WEIGHTS, name="opt", **options)


def test_train_its_sets_both_decays_and_0_turns_it_off():
    optimizer = Optimizer("adam", WEIGHTS, name="opt", train_its="5", polyak_epochs="2")
    assert (optimizer.rule.beta2, optimizer.stages.ema_decay) == (0.9, 0.9)
    optimizer = Optimizer("adam", WEIGHTS, name="opt", train_its=0, polyak_epochs=2, beta2=0.5)
    assert (optimizer.rule.beta2, optimizer.stages.ema_decay) == (0.5, 0)


def test_slots_follow_the_options():
    assert Optimizer("adam", WEIGHTS, name="opt", beta1="0").slot_names == ("v",)
    assert Optimizer("nadam", WEIGHTS, name="opt", beta1=0, ema_debias=True).slot_names == ("m", "v")
    optimizer = Optimizer("adamax", WEIGHTS, name="opt", ema_decay=0.5, ema_debias=True)
    keys = [f"{slot}_net/{weight}_0:0" for slot in ("m", "u", "ema", "emacount") for weight in "ab"]
    assert list(optimizer.weights_by_key) == ["iters:0", *keys]
    assert optimizer.slot_keys("net/b:0") == keys[1::2]


@pytest.mark.parametrize("slot", ["first_moment", "ema"])
def test_a_slot_name_that_keys_cannot_hold_is_refused(slot):
    with pytest.raises(InputError, match=f"has a slot '{slot}'"):
        Optimizer(type("Mine", (AdaBelief,), {"slots": (slot,)})(), WEIGHTS, name="opt")


def test_a_gan_sides_own_option_wins_over_a_shared_one():
    config = GAN | {"clipped_gradients": 1, "g_clipvalue": 2, "decay_function": None, "d_layers": 4}
    assert [side.stages.clipvalue for side in gan_optimizers(config, WEIGHTS, WEIGHTS)] == [1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g_learn_rate": None}, "needs g_learn_rate"),
        ({"d_lr": 1}, "only d_learn_rate"),
        ({"g_trainer": "lion"}, "g_opt: There is no optimizer 'lion'"),
        ({"d_beta1": 2}, "d_opt: beta1 is 2"),
    ],
)
def test_a_bad_gan_configuration_names_its_side(change, message):
    with pytest.raises(InputError, match=message):
        gan_optimizers(GAN | change, WEIGHTS, WEIGHTS)
