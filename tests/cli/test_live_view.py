"""The live view and its keys: in a shell on a pseudo-terminal, and piece by piece."""

import io
import os
import re
import runpy
import select
import shlex
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from rich.console import Console

from ckpttool import history, open_checkpoint
from ckpttool.checkpoint import Table
from ckpttool.cli import keyboard
from ckpttool.cli.views.dashboard import Dashboard
from ckpttool.train.control import Status
from ckpttool.train.loss_history import LossHistory
from ckpttool.train.observer import SaveScore
from tests.helpers import THOROUGH
from tests.paths import ROOT
from tests.train import small

PATIENCE = 120
KEYS_LINE = "s save   b snapshot   q save and stop"
slow = pytest.mark.skipif(not THOROUGH, reason="each case starts a run in a new process")


class Shell:
    """An interactive `sh`, which unlike bash does not repair a terminal that a job has left in disorder."""

    def __init__(self):
        self.termios = pytest.importorskip("termios")
        self.terminal, device = os.openpty()
        self.termios.tcsetwinsize(device, (30, 100))
        self.first_mode, self.unread = self.mode(), ""
        start = "import os; os.login_tty(0); os.execvp('sh', ['sh', '-i'])"
        environment = os.environ | {"TERM": "xterm", "CKPT_ENGINE": "torch", "PS1": "ready>"}
        self.process = psutil.Popen([sys.executable, "-c", start], stdin=device, env=environment, cwd=ROOT)
        os.close(device)
        self.expect("ready>")

    def mode(self):
        return self.termios.tcgetattr(self.terminal)

    def type(self, keys):
        os.write(self.terminal, keys.encode())

    def train(self, model, line="{}"):
        self.type(
            line.format(shlex.join([sys.executable, "-m", "ckpttool", "resume-train", *map(str, small.flags(model))]))
        )
        self.type("\n")

    def run(self):
        return next(each for each in self.process.children() if "resume-train" in each.cmdline())

    def expect(self, pattern):
        """Read up to the first match, and return it. Colours and cursor movements are left out."""
        deadline = time.monotonic() + PATIENCE
        while not (match := re.search(pattern, plain := re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.unread))):
            assert select.select([self.terminal], [], [], max(deadline - time.monotonic(), 0))[0], plain
            self.unread += os.read(self.terminal, 1 << 16).decode(errors="replace")
            assert time.monotonic() < deadline, plain
        self.unread = plain[match.end() :]
        return match

    def exit_code(self):
        self.expect("ready>")
        self.type("echo code $?\n")
        return int(self.expect(r"code (\d+)")[1])

    def close(self):
        for process in [*self.process.children(recursive=True), self.process] if self.process.is_running() else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        with suppress(OSError):
            os.close(self.terminal)


@pytest.fixture
def shell():
    yield (shell := Shell())
    shell.close()


@pytest.fixture
def model(tmp_path):
    return small.make(tmp_path, lr=1e-5)


def test_keys_job_control_and_other_commands_during_a_run(shell, model, ckpt):
    shell.train(model)
    shell.expect(r"ms/step[\s\S]*Device cpu:0, [\d.]+ MB in use[\s\S]*" + KEYS_LINE)
    shell.type("\x1b[B\x1bOQ\x13")  # the arrow down, F2 and Ctrl-S
    shell.expect(KEYS_LINE)
    shell.type("a pasted question, by mistake")
    shell.expect(f"{KEYS_LINE}[\\s\\S]*{KEYS_LINE}")
    assert history(model) == []

    shell.type("s")
    saved = shell.expect(r"Saved at iteration ([\d,]+)\.")[1]
    assert f"{open_checkpoint(model).iteration:,}" == saved
    shell.type("B")
    assert shell.expect(r"Kept as (s\d+) ")[1] == history(model)[0].id

    shell.type("\x1a")
    shell.expect("ready>")
    assert (shell.run().status(), shell.mode()) == ("stopped", shell.first_mode)
    shell.type("bg\necho still $((1 + 1))\n")
    shell.expect("still 2")
    before = open_checkpoint(model).iteration
    ckpt("snapshot", model, "--label", "from outside")  # needs a run that goes on in the background
    assert open_checkpoint(f"{model}@from outside").iteration > before
    assert shell.mode() == shell.first_mode

    shell.type("fg\n")
    shell.expect(KEYS_LINE)
    shell.type("q")
    last = shell.expect(r"is\s+saved\s+at\s+iteration\s+([\d,]+)")[1]
    assert (shell.exit_code(), shell.mode()) == (0, shell.first_mode)
    assert f"{open_checkpoint(model).iteration:,}" == last
    assert not list(model.glob("*_ckpt/requests"))


def fail_to_save(shell, model):
    with (next(model.glob("*_data.dat"))).open("ab") as file:  # as if another program had saved
        file.write(b".")
    shell.type("s")


@pytest.mark.parametrize(
    ("end", "code"),
    [
        pytest.param(lambda shell, _: shell.type("\x03"), 130, id="Ctrl-C"),
        pytest.param(lambda shell, _: shell.type("\x1c"), 131, id="Ctrl-backslash", marks=slow),
        pytest.param(lambda shell, _: shell.run().terminate(), 143, id="SIGTERM", marks=slow),
        pytest.param(fail_to_save, 3, id="failure", marks=slow),
    ],
)
def test_the_terminal_is_left_in_order(shell, model, end, code):
    shell.train(model, "ulimit -c 0; {}")
    shell.expect(r"ms/step[\s\S]*" + KEYS_LINE)
    assert shell.mode() != shell.first_mode
    end(shell, model)
    assert (shell.exit_code(), shell.mode()) == (code, shell.first_mode)


@slow
@pytest.mark.parametrize("line", ["yes q | {}", "{} </dev/null", "{} <&-"])
def test_stdin_that_is_no_terminal_is_left_alone(shell, model, line):
    shell.train(model, line)
    shell.expect(r"(ms/step[\s\S]*Ctrl-C save and stop[\s\S]*){2}")
    assert shell.mode() == shell.first_mode
    shell.type("\x03")
    assert shell.exit_code() == 130


@slow
def test_a_background_job_prints_lines_and_outlives_its_terminal(shell, model, ckpt):
    shell.train(model, "{} --save-every 20 &")
    shell.expect(r"iteration 2  loss")
    run = shell.run()
    shell.process.kill()
    os.close(shell.terminal)
    try:
        for _ in range(2):
            ckpt("snapshot", model)
        assert list(model.glob("*_ckpt/requests"))
    finally:
        run.kill()


@slow
def test_closing_the_terminal_saves(shell, model):
    shell.train(model, "exec {}")
    shell.expect(r"ms/step[\s\S]*" + KEYS_LINE)
    os.close(shell.terminal)
    shell.process.wait(PATIENCE)
    assert open_checkpoint(model).iteration > 2


def test_keys_on_windows(monkeypatch):
    waiting = list("early")
    console = SimpleNamespace(kbhit=lambda: bool(waiting), getwch=lambda: waiting.pop(0))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "msvcrt", console)
        patch.setattr(sys, "platform", "win32")
        patch.setattr(os, "isatty", lambda _: True)
        keys = runpy.run_path(keyboard.__file__)["Keyboard"]()
        keys.listen()
    waiting += "\xe0Ss\0Qb"  # Delete, s, Page Down, b
    assert keys.read(0) == "sb"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize(("width", "height"), [(200, 50), (80, 24), (40, 24), (30, 30), (80, 12)])
def test_the_view_fits_the_terminal_and_says_everything(width, height, encoding):
    losses = {"src": 0.5, "dst": 0.25, "\x1b[2J": 1.0, "fourth": 4.0}
    facts = {"device": "gpu:0", "memory": 5 * 10**9, "warnings": ("Old.", "[red]New.")}
    facts |= {"saved_iteration": 900, "saved_at": time.time() - 200, "score": SaveScore(900, 0.125, {}, {})}
    status = Status("saving", 1000, 0, 8200, losses, 2.0, **facts)
    rows = LossHistory(tuple(losses), 1000, Table(), np.linspace([3] * 4, [1] * 4, 1000))
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=file, width=width, height=height, legacy_windows=False).print(Dashboard(status, rows, {"s": "save"}))
    file.seek(0)
    lines = (shown := file.read()).splitlines()

    assert len(lines) < height
    assert max(map(len, lines)) <= width
    wanted = ["iteration 1,000 of 8,200", "500 ms/step", "1:00:00 left", "gpu:0, 5.0 GB", "Saved at 900, 3 min ago"]
    wanted += ["src 0.5000", "dst 0.2500", r"\x1b[2J 1.0000", "fourth 4.0000", "score 0.1250", "[red]New.", "Saving..."]
    assert [each for each in wanted if each not in shown] == []
    assert bool(re.search(r"(2\.9\d|3) [|│]", shown)) == (height > 12)
