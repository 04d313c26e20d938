import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from ckpttool import Checkpoint, Part, Tensor, save_checkpoint
from ckpttool.arithmetic.statistics import statistics_of
from tests.helpers import TINY, editing, rename_model, set_flags, unpickle
from tests.paths import REFERENCE


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_the_screen(ckpt, model):
    (model / "tiny_SAEHD_autobackups/01/file").mkdir(parents=True)
    (model / "tiny_SAEHD_autobackups/02").mkdir()
    out = ckpt("inspect", model).out
    for fact in (
        "SAEHD liae-ud",
        "iteration 20",
        "154,799",
        "adabelief, step 20",
        "Loss src",
        "face_type wf",
        "1 by DeepFaceLab",
    ):
        assert fact in out
    assert any("\u2800" < char <= "\u28ff" for char in out)
    assert len(out.splitlines()) <= 35
    assert max(map(len, out.splitlines())) <= 80


def test_json(ckpt, model):
    document = strict_json(ckpt("inspect", model, "--json").out)
    assert [document[key] for key in ("format", "name", "family", "iteration")] == ["leras", "tiny", "SAEHD", 20]
    assert document["options"] == unpickle(model / "tiny_SAEHD_data.dat")["options"]
    parameters = 0
    for part in document["parts"]:
        arrays = unpickle(model / f"tiny_SAEHD_{part['name']}.npy")
        assert part["tensors"] == [
            {"key": key, "dtype": a.dtype.name, "shape": list(a.shape)} for key, a in arrays.items()
        ]
        assert part["bytes"] == sum(array.nbytes for array in arrays.values())
        parameters += sum(array.size for array in arrays.values()) * (part["role"] == "weights")
    assert document["parameters"] == parameters
    assert [document["parts"][-1][key] for key in ("role", "optimizer", "step")] == ["optimizer", "adabelief", 20]


def test_what_is_unknown_or_not_finite_is_null(ckpt, model):
    document = strict_json(ckpt("inspect", model / "tiny_SAEHD_encoder.npy", "--json").out)
    assert [document[key] for key in ("name", "family", "iteration", "options")] == [None] * 4
    with editing(model / "tiny_SAEHD_data.dat") as state:
        state["options"]["odd"] = np.float32("inf")
        state["loss_history"] = [[1.0, float("nan")]]
    document = strict_json(ckpt("inspect", model, "--json").out)
    assert (document["options"]["odd"], document["loss_history"]["last"]) == (None, [1.0, None])
    assert "no finite values" in ckpt("inspect", model).out


def test_match_and_stats(ckpt, model):
    with editing(model / "tiny_SAEHD_decoder.npy") as weights:
        weights["out_conv/bias:0"][:] = 0, 4, np.nan
    flags = ["--stats", "--match", "decoder/out_conv/b*"]
    [tensor] = [
        each for part in strict_json(ckpt("inspect", model, *flags, "--json").out)["parts"] for each in part["tensors"]
    ]
    assert tensor["stats"] == {"min": 0, "max": 4, "mean": 2, "std": 2, "zeros": 1, "non_finite": 1}
    *_, row, note = ckpt("inspect", model, *flags).out.splitlines()
    assert row.split() == ["bias:0", "3", "0", "4", "2", "2", "1"]
    assert "NaN or infinity in 1 of its values" in note
    assert "such as down1/downs_0/conv1/weight:0" in ckpt("inspect", model, "--match", "nothing").out


def test_the_statistics_of_a_network_fit_80_columns(ckpt, model):
    assert max(map(len, ckpt("inspect", model, "--stats", "--match", "decoder/*").out.splitlines())) <= 80


def test_statistics_across_chunks_agree_with_numpy():
    values = np.random.default_rng(0).normal(1e6, 1, 500_000) + np.linspace(0, 5, 500_000)
    found = statistics_of(Tensor.of(values))
    assert (found.min, found.max, found.mean, found.std) == pytest.approx(
        (values.min(), values.max(), values.mean(), values.std()), rel=1e-9
    )


def test_graph(ckpt, model):
    document = strict_json(ckpt("inspect", model, "--graph", "--json").out)
    first = {
        "part": "encoder",
        "name": "down1/downs_0/conv1",
        "type": "Conv2D",
        "output_shape": [32, 32, 4],
        "parameters": 304,
    }
    assert document["layers"][0] == first
    assert sum(layer["parameters"] for layer in document["layers"]) == document["parameters"]
    assert "32x32x4" in ckpt("inspect", model, "--graph").out


def test_a_damaged_model_shows_what_is_left(ckpt, model):
    (model / "tiny_SAEHD_decoder.npy").write_bytes(b"")
    (model / "tiny_SAEHD_data.dat").write_bytes(bytes(99))
    result = ckpt("inspect", model, code=2)
    assert "adabelief, step 20" in result.out
    findings = strict_json(ckpt("inspect", model, "--json", code=2).out)["findings"]
    assert [finding["code"] for finding in findings] == ["zero-filled", "truncated"]


def test_without_data_dat_the_options_are_inferred_from_the_shapes(ckpt, model):
    assert strict_json(ckpt("inspect", model, "--json").out)["inferred"] is None
    options = unpickle(model / "tiny_SAEHD_data.dat")["options"]
    (model / "tiny_SAEHD_data.dat").unlink()
    document = strict_json(ckpt("inspect", model, "--json", code=2).out)
    told = {key: options[key] for key in ("resolution", "ae_dims", "e_dims", "d_dims", "d_mask_dims", "adabelief")}
    inferred = {"family": "SAEHD", "options": told | {"archi": "liae-d"}, "unknown": ["archi", "face_type"]}
    assert (document["options"], document["inferred"]) == (None, inferred)
    out = ckpt("inspect", model, code=2).out
    assert out.index("inferred from the shapes") < out.index("archi liae-d") < out.index("the u and c of archi")


def test_markup_and_escape_codes_from_a_file_are_escaped(ckpt, model):
    rename_model(model, "tiny", "[red]:smile:\x1b[2J")
    [data] = model.glob("*_data.dat")
    with editing(data) as state:
        state["options"]["[b]x"] = "\x1b]0;t\x07\n"
    with editing(next(model.glob("*_encoder.npy"))) as weights:
        weights["[/x]\x1b[1m"] = np.ones(1)
    result = ckpt("inspect", model, "--tensors")
    assert "\x1b" not in result.out + result.err
    for shown in (r"[red]:smile:\x1b[2J", r"[b]x \x1b]0;t\x07\n", r"x]\x1b[1m"):
        assert shown in result.out


def test_a_console_without_unicode(model):
    rename_model(model, "tiny", "模型")
    command = [sys.executable, "-m", "ckpttool", "inspect", model]
    out = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    ).stdout
    assert rb"\u6a21\u578b" in out
    assert b"**" in out


def test_a_closed_pipe_is_quiet(model):
    command = [sys.executable, "-m", "ckpttool", "inspect", model, "--tensors"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_file_commands_load_no_slow_library(model, tmp_path):
    commands = [
        ["inspect", model, "--stats"],
        ["convert", REFERENCE / "tf1-checkpoint", tmp_path / "tf1.safetensors"],
        ["convert", model, tmp_path / "m.safetensors", "--dtype", "float16"],
        ["init", "saehd", tmp_path / "new", *set_flags(TINY)],
        ["grow", model, "--set", "e_dims=6", "--set", "resolution=96", "--output", tmp_path / "grown"],
    ]
    script = f"""
import sys
from ckpttool.cli import main
for command in {[list(map(str, command)) for command in commands]}:
    assert not main(command, standalone_mode=False)
assert not {{"tensorflow", "torch", "cv2", "ml_dtypes", "ckpttool.engines.cards"}} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).returncode == 0


def test_the_tree_folds_blocks_that_are_alike(ckpt, tmp_path):
    tensors = {f"h.{n}.{name}": np.ones(3 if n == 4 else 2) for n in range(12) for name in ("ln1.w", "ln2.w")}
    save_file(tensors, path := tmp_path / "m.safetensors")
    lines = ckpt("inspect", path, "--tensors").out.split()
    assert [line for line in lines if line.startswith("h.")] == [
        f"h.{numbers}.{name}." for numbers in ("{0-3,5-11}", "4") for name in ("ln1", "ln2")
    ]
    assert ckpt("inspect", path, "--match", "*").out.count("  h.") == len(tensors)


@pytest.mark.parametrize(
    ("part", "options", "rule"),
    [
        ("opt", {"optimizer": "nadam"}, "nadam"),
        ("d_opt", {"d_trainer": "adam", "g_trainer": "nadam"}, "adam"),
        ("opt", {"optimizer": "rmsprop"}, None),
    ],
)
def test_the_stored_option_tells_rules_with_the_same_slots_apart(ckpt, tmp_path, part, options, rule):
    state = {"iters:0": Tensor.of(3)} | {f"{slot}_net/w_0:0": Tensor.of([1.0]) for slot in ("m", "v", "ema")}
    save_checkpoint(Checkpoint({part: Part(part, state, "optimizer")}, "a", "Own", 4, options), tmp_path / "m")
    [found] = strict_json(ckpt("inspect", tmp_path / "m", "--json").out)["parts"]
    assert (found["optimizer"], found["averages"]) == (rule, True)
    assert f"{rule or 'adam/nadam'}, step 3, averaged weights" in ckpt("inspect", tmp_path / "m").out
