"""The manual is complete, its links lead somewhere, and its examples run."""

import json
import re
import shlex
import shutil
import tomllib

import numpy as np
import pytest

import ckpttool
from ckpttool.cli import main, terminal
from ckpttool.data.drawn import draw_faceset
from tests.manual import COMMANDS, MODULES, ROOT, SURFACE, flags, page
from tests.paths import FACES, FOLDERS, REFERENCE

TOPICS = sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))
PAGES = ["README.md", "CHANGELOG.md", *TOPICS]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RUN_ELSEWHERE = {"docs/own-model.md"}  # by tests/own/test_examples.py


def prose(name):
    return BLOCK.sub("", page(name))


def code_words(text):
    return set(re.findall(r"`([\w-]+)[`( ]", text))


def section(command):
    found = re.search(rf"^### `ckpt {command}`\n(.*?)(?=^##|\Z)", page("docs/commands.md"), re.DOTALL | re.MULTILINE)
    assert found, f"docs/commands.md has no section for {command}."
    return found[1]


def anchors(name):
    headings = re.findall(r"^#+ (.*)", prose(name), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(name):
    """In order: each Python block, and each `ckpt` line of a shell block."""
    for language, code in BLOCK.findall(page(name)):
        if language == "python":
            yield language, code
        elif language == "sh":
            yield from ((language, line) for line in code.replace("\\\n", "").splitlines() if line.startswith("ckpt "))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_synopsis_has_just_the_flags_of_its_command(name):
    synopsis = BLOCK.search(section(name))[2]
    assert set(re.findall(r"--[\w-]+", synopsis)) == flags(COMMANDS[name]) - flags(main)


def test_the_flags_of_ckpt_itself_are_documented():
    assert flags(main) <= code_words(page("docs/commands.md"))


@pytest.mark.parametrize("name", [name for name in COMMANDS if "--json" in flags(COMMANDS[name])])
def test_every_json_key_is_documented(name):
    recorded = json.loads(SURFACE.read_bytes())[f"json {name}"]["keys"]
    borrowed = re.findall(r"as in `([\w-]+)`", section(name))
    assert set(re.findall(r"\w+", recorded)) <= code_words("".join(map(section, [name, *borrowed])))


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_documented(module):
    name = "docs/layers.md" if module == "ckpttool.nn.ops" else "docs/python-api.md"
    assert set(MODULES[module].__all__) <= code_words(prose(name))


def test_the_readme_lists_every_page():
    contents = page("README.md").partition("## Manual")[2]
    assert sorted(re.findall(r"^\| \[.*?\]\((.*?)\)", contents, re.MULTILINE)) == TOPICS


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (\S+)", page("CHANGELOG.md"), re.MULTILINE)[1] == ckpttool.__version__


def test_the_folders_are_listed_in_the_order_of_their_imports():
    contract, *_ = tomllib.loads(page("pyproject.toml"))["tool"]["importlinter"]["contracts"]
    folders = page("docs/architecture.md").partition("## Folders")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?`) \|", folders, re.MULTILINE)
    assert ["__main__", *(row.replace("`", "").replace(",", " |") for row in rows)] == contract["layers"]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(name)):
        target = (ROOT / name).parent / file if file else ROOT / name
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("name", PAGES)
def test_the_source_files_that_a_page_names_exist(name):
    for file in re.findall(r"`([\w/]+/\w+\.pyi?)`", prose(name)):
        assert (ROOT / file).exists() or (ROOT / "ckpttool" / file).exists(), file


def test_the_architecture_page_names_what_the_files_define():
    named = re.findall(r"`(\w+)`\s+in\s+`([\w/]+\.py)`", prose("docs/architecture.md"))
    assert len(named) > 15
    for name, file in named:
        source = (ROOT / "ckpttool" / file).read_text(encoding="utf-8")
        assert re.search(rf"^(def |class )?{name}\b", source, re.MULTILINE), f"{name} in {file}"


def test_the_readme_shows_what_inspect_prints(ckpt, monkeypatch):
    [(command, *shown)] = [code.splitlines() for kind, code in BLOCK.findall(page("README.md")) if kind == "console"]
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(terminal.out, "_width", 80)
    assert [line.rstrip() for line in ckpt(*shlex.split(command)[2:]).out.splitlines()] == shown


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The files that the examples name. The model has two earlier states."""
    root = tmp_path_factory.mktemp("manual")
    for source in FACES / "src", FACES / "dst":
        shutil.copytree(source, root / f"workspace/data_{source.name}/aligned")
        draw_faceset(root / "held_out" / source.name, count=2, size=64, seed=1)
    for name in ("train", "tests/reference/tf1-checkpoint"):
        shutil.copytree(REFERENCE / "tf1-checkpoint", root / name)
    ckpttool.convert(root / "train", root / "big.safetensors")
    model = shutil.copytree(FOLDERS / "saehd-liae-ud", root / "workspace/model")
    ckpttool.edit(model, output=root / "pretrained", options={"pretrain": True})
    for seed in (1, 2):
        ckpttool.edit(model, reinit=["inter_B"], seed=seed)
    shutil.copy(ROOT / "tests/golden/v2/source.pt", root / "checkpoint.pt")
    inputs = ckpttool.load_model(model).inputs
    np.savez(root / "batches.npz", **{name: np.zeros((2, *shape), np.float32) for name, shape in inputs.items()})
    return root


@pytest.mark.parametrize("name", [name for name in PAGES if name not in RUN_ELSEWHERE and any(examples(name))])
def test_the_examples_run(name, ckpt, workspace, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path, dirs_exist_ok=True))
    namespace = {"__name__": "__main__"}
    for language, code in examples(name):
        if language == "python":
            exec(compile(code, name, "exec"), namespace)
            promised = re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE)
            assert set(promised) <= set(capsys.readouterr().out.splitlines())
        else:
            _, *arguments = shlex.split(code, comments=True)
            # It loads the model and opens the data. The steps themselves are for tests/train.
            no_steps = ["--steps", 0] if arguments[0] == "resume-train" else []
            ckpt(*arguments, *no_steps, code=int(code.endswith("# exits with 1")))
