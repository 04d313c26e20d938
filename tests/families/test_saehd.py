from itertools import product

import numpy as np
import pytest

from ckpttool import Checkpoint, InputError, Tensor
from ckpttool.data.batches import Augmentation
from ckpttool.families.dfl.discriminators import patch_strides
from ckpttool.families.dfl.saehd import Saehd
from ckpttool.families.registry import build
from ckpttool.models.graph import layer_graph
from ckpttool.nn import ops
from tests.helpers import THOROUGH, TINY

# Each mix of d and t, the letters that change shapes. The reference cases train nine architectures.
ARCHITECTURES = ["df", "df-udtc", "liae-dc", "liae-ut"]
if THOROUGH:
    MIXES = map("".join, product(*((letter, "") for letter in "udtc")))
    ARCHITECTURES = [f"{kind}-{letters}".rstrip("-") for kind, letters in product(("df", "liae"), MIXES)]


@pytest.mark.parametrize("archi", ARCHITECTURES)
def test_every_architecture_uses_all_its_layers_and_ends_at_the_resolution(archi, on_torch):
    options = TINY | {"archi": archi, "resolution": 96, "gan_power": 0.1, "true_face_power": 0.1}
    layers = layer_graph(Checkpoint({}, "a", "SAEHD", 1, options))
    assert all(layer.output_shape for layer in layers)
    assert {layer.output_shape for layer in layers if layer.name == "out_convm"} == {(96, 96, 1)}


def test_the_default_model_has_82_million_parameters():
    networks = [part for part in build(Saehd, {}).parts.values() if part.role == "weights"]
    assert round(sum(network.as_part().size for network in networks), -6) == 82_000_000


def test_patch_strides():
    table = "2 22 212 222 2122 2212 21212 2222 21222 22122 212122 22212"
    expected = {
        size: strides for i, strides in enumerate(table.split()) for size in range(max(3, 4 * i + 2), 4 * i + 6)
    }
    expected |= dict.fromkeys(range(62, 66), "22222")
    assert {size: "".join(map(str, patch_strides(size))) for size in expected} == expected


@pytest.mark.parametrize(
    ("lr_dropout", "clipgrad", "moved_share", "rate", "gradient_norm"),
    [
        ("n", "n", 1, 5e-5, 4),
        ("y", "y", 0.3, 2.5e-5, 1),
        ("cpu", "n", 0.3, 2.5e-5, 4),
        (True, "y", 0.3, 2.5e-5, 1),
    ],
)
def test_lr_dropout_and_clipgrad_shape_the_step_of_every_optimizer(
    lr_dropout, clipgrad, moved_share, rate, gradient_norm, engine
):
    """Take step 126, where a cosine of period 500 halves the rate, with a gradient of norm 4."""
    options = {"archi": "df", "adabelief": 0, "gan_power": 1, "true_face_power": 1}
    optimizers = build(Saehd, TINY | options | {"lr_dropout": lr_dropout, "clipgrad": clipgrad}).optimizers
    assert list(optimizers) == ["src_dst_opt", "D_code_opt", "GAN_opt"]
    for optimizer in optimizers.values():
        name, weight = max(optimizer.trained.items(), key=lambda item: item[1].size)
        weight.assign(Tensor.of(np.zeros(weight.shape)))
        optimizer.iters.assign(Tensor.of(125))
        optimizer.apply({name: ops.constant(np.full(weight.shape, 4 / weight.size**0.5, "f4"))})

        gradient = gradient_norm / weight.size**0.5
        mean_square = 0.1 * gradient**2  # RMSprop's, from zero
        np.testing.assert_allclose(optimizer.slot("acc", name).read(), mean_square, rtol=1e-4)
        moved = weight.read()[weight.read() != 0]
        np.testing.assert_allclose(moved, -rate * gradient / (mean_square**0.5 + 1e-6), rtol=1e-5)
        standard_error = (moved_share * (1 - moved_share) / weight.size) ** 0.5
        assert moved.size / weight.size == pytest.approx(moved_share, abs=4 * standard_error)


@pytest.mark.parametrize("options", [{}, {"eyes_mouth_prio": True}, {"eyes_prio": False, "mouth_prio": True}])
def test_eyes_and_mouth_masks_are_made_only_for_a_loss_that_reads_them(options):
    assert build(Saehd, TINY | options).face_recipe().uses_eyes_mouth == bool(options)


def test_colour_changes_are_for_src_only_and_pretraining_overrides_them():
    options = TINY | {"ct_mode": "lct", "random_hsv_power": 0.1}
    recipe = build(Saehd, options).face_recipe()
    assert recipe.src == Augmentation(warp=True, flip=False, color_transfer="lct", hsv_power=0.1)
    assert recipe.dst == Augmentation(warp=True, flip=True)
    recipe = build(Saehd, options | {"pretrain": True}).face_recipe()
    assert recipe.src == recipe.dst == Augmentation(warp=False, flip=True, uniform_yaw=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resolution": 80}, "needs a multiple of 32"),
        ({"archi": "df", "resolution": 496, "gan_power": 0.1}, "gan_patch_size 62 needs"),
        ({"archi": "liae-x"}, "letters of udtc"),
        ({"batch_size": "2.5"}, "whole number"),
        ({"gan_power": "nan"}, "number of at least 0"),
        ({"clipgrad": "maybe"}, "true or false"),
        ({"ct_mode": "lab"}, "one of none, rct"),
        ({"e_dims": 8192, "resolution": 4096}, "the limit is"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        build(Saehd, options)
