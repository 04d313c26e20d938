"""Each kind of damage is named, repaired bit for bit, and brought back by `restore`."""

import json
import re
import shlex

import pytest

from tests.health.damage import CASES, actions, findings, named, repaired
from tests.helpers import stored, tree
from tests.paths import FOLDERS


def live_files(model):
    return {path.name: path.read_bytes() for path in model.iterdir() if path.is_file()}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_named_repaired_and_undone(ckpt, backed_up, case):
    model, (severity, code, file) = backed_up, case.finding
    expected = stored(model if case.iteration == 30 else FOLDERS / "saehd-liae-ud")
    case.harm(model)
    damaged, before = live_files(model), tree(model)

    assert (severity, code, f"tiny_SAEHD_{file}") in named(ckpt, model, code=int(severity == "error"))
    shown = json.loads(ckpt("repair", model, "--json", code=1).out)
    assert (actions(shown), shown["iteration"], shown["applied"]) == ([case.plan], case.iteration, False)
    assert tree(model) == before

    done = repaired(ckpt, model)
    assert done["steps"] == shown["steps"]
    assert findings(ckpt, model, code=0) == []
    after = stored(model)
    assert after.keys() == expected.keys()
    may_differ = {"data.dat": case.plan == "rebuild-state", "src_dst_opt.npy": case.restarts}
    differing = [name.removeprefix("tiny_SAEHD_") for name in expected if after[name] != expected[name]]
    assert differing == [name for name, differs in may_differ.items() if differs]

    ckpt(*shlex.split(done["undo"])[1:])
    assert live_files(model) == damaged


@pytest.mark.parametrize("name", ["empty network", "state deleted", "collapsed", "optimizer deleted"])
def test_the_remedy_can_be_pasted(ckpt, backed_up, copy_of, name):
    case = CASES[name]
    case.harm(backed_up)
    for path in copy_of("amp", "neighbour").iterdir():
        path.rename(backed_up / path.name)
    model = backed_up.rename(backed_up.with_name("Ann's model [2]"))
    severity, code, _ = case.finding
    found = findings(ckpt, model, "--model", "tiny_SAEHD", code=int(severity == "error"))
    remedy = next(finding["remedy"] for finding in found if finding["code"] == code)
    program, *arguments = shlex.split(re.findall("`(.*?)`", remedy)[-1])
    assert (program, arguments[0]) == ("ckpt", "repair")
    assert "Repaired." in ckpt(*arguments, "--apply").out
