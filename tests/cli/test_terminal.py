"""What only a terminal shows, and the small pieces of a screen."""

import io

import numpy as np
import pytest
from rich.console import Console

from ckpttool.cli import terminal
from ckpttool.cli.views.curve import Curve
from tests.helpers import editing

ADVICE = "  1. Nothing has changed yet, so run `ckpt repair my-model --apply` on well-known/long-paths."


def console(encoding="utf-8", **settings):
    return Console(file=io.TextIOWrapper(io.BytesIO(), encoding), width=30, legacy_windows=False, **settings)


def shown(screen):
    screen.file.seek(0)
    return screen.file.read().splitlines()


def test_a_terminal_breaks_lines_between_words_but_never_in_a_command(monkeypatch):
    monkeypatch.setattr(terminal, "out", console(force_terminal=True))
    terminal.say(ADVICE)
    assert shown(terminal.out) == [
        "  1. Nothing has changed yet,",
        "     so run",
        "     `ckpt repair my-model --apply`",
        "     on well-known/long-paths.",
    ]


def test_a_log_gets_a_message_as_one_line(monkeypatch):
    monkeypatch.setattr(terminal, "out", console(force_terminal=False))
    terminal.say(ADVICE)
    assert shown(terminal.out) == [ADVICE]


def test_the_spinner_is_ascii(monkeypatch):
    monkeypatch.setattr(terminal, "err", console("ascii", force_terminal=True, force_interactive=True))
    with terminal.spinner("Waiting") as status:
        terminal.err.print(status)
    assert "Waiting" in "".join(shown(terminal.err))


@pytest.mark.parametrize(
    ("low", "label"),
    [
        (0.00454, "0.0045"),
        (0.000123, "1.2e-4"),
        (-1.23e-5, "-1e-5"),
        (1234.5, "1.2e+3"),
        (-123456.0, "-1e+5"),
        (1.23e-12, "1e-12"),
    ],
)
def test_a_curves_label_has_as_many_digits_as_fit_beside_its_axis(low, label):
    (screen := console()).print(Curve(np.array([low + 1e6, low] + [low] * 99), "none"))
    lines = shown(screen)
    assert {line.index("│") for line in lines} == {7}
    assert lines[-1][:7].strip() == label


def test_the_name_of_a_loss_stays_text(ckpt, model, monkeypatch):
    monkeypatch.setattr("ckpttool.cli.views.inspection.loss_names", lambda _checkpoint: ["\x1b[2J", "loss"])
    out = ckpt("inspect", model).out
    assert r"Loss \x1b[2J" in out
    assert "Loss loss" not in out


def test_diff_has_no_columns_for_figures_that_it_lacks(ckpt, model, copy_of):
    other = copy_of("saehd-liae-ud", "other")
    with editing(other / "tiny_SAEHD_encoder.npy") as weights:
        weights["extra:0"] = np.ones(2, np.float32)
    assert ckpt("diff", model, other, code=1).out.splitlines()[-2:] == ["Tensor", "encoder/extra  added, 2"]


def test_an_empty_path_is_not_the_current_folder(ckpt, model, monkeypatch):
    monkeypatch.chdir(model)
    assert "the path is empty" in ckpt("prune", "", "--apply", code=2).err


@pytest.mark.parametrize("given", ["x", "-1", "1.5"])
def test_a_count_is_refused_in_words(ckpt, model, given):
    assert "is not a whole number of 0 or more" in ckpt("prune", model, "--keep-last", given, code=2).err
