"""The help, suggestions after typos, and shell completion."""

import pkgutil
import re
import shlex

import click
import pytest
from click.testing import CliRunner

from ckpttool.cli import commands, main
from tests.manual import COMMANDS


def help_of(*words):
    """Click leaves two of a terminal's 80 columns free."""
    return CliRunner().invoke(main, [*words, "--help"], prog_name="ckpt", terminal_width=78).stdout


def completing(instruction, **variables):
    result = CliRunner().invoke(main, prog_name="ckpt", env={"_CKPT_COMPLETE": instruction, **variables})
    assert result.exit_code == 0
    return result.stdout


def test_every_command_module_is_in_a_group():
    _, _, *groups = re.split(r"^\w.*:$", help_of(), flags=re.MULTILINE)
    listed = [re.findall(r"^  ([\w-]+)  +\w", group, re.MULTILINE) for group in groups]
    modules = [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]
    assert len(listed) > 1
    assert sorted(name for group in listed for name in group) == sorted(modules)


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_a_help_fits_80_columns(name):
    assert [line for line in help_of(*name.split()).splitlines() if len(line) > 80] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_help_has_examples_that_parse_and_explains_each_flag(name):
    command, text = COMMANDS[name], re.sub(r"\\\n", "", help_of(name))
    examples = re.findall(rf"^ +ckpt {name}\b(.*)", text.partition("Example")[2], re.MULTILINE)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example))
    assert all(each.help for each in command.params if isinstance(each, click.Option))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("inpsect", "inspect"),
        ("resume_train", "resume-train"),
        ("--verison", "--version"),
        ("inspect model --tensor", "--tensors"),
        ("convert model out --dtpye float16", "--dtype"),
        ("edit model --set batchsize=4", "batch_size"),
    ],
)
def test_a_typo_gets_a_suggestion(ckpt, model, monkeypatch, typed, meant):
    monkeypatch.chdir(model.parent)
    assert meant in ckpt(*typed.split(), code=2).err.partition("Did you mean")[2]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", ["plain,report", "plain,repair", "plain,restore", "plain,resume-train"]),
        ("convert --d", ["plain,--dtype", "plain,--drop-shared", "plain,--debug"]),
        ("convert --dtype b", ["plain,bfloat16"]),
        ("inspect work", ["file,work"]),
    ],
)
def test_completion(typed, offered):
    words = {"COMP_WORDS": f"ckpt {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert completing("bash_complete", **words).split() == offered


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_each_shell_gets_its_script(shell):
    assert f"_CKPT_COMPLETE={shell}_complete" in completing(f"{shell}_source")
