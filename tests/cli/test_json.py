"""The JSON of the commands whose screen is one line or one table."""

import json

from ckpttool import open_checkpoint
from tests.helpers import TINY, set_flags


def test_from_init_to_prune(ckpt, tmp_path):
    def document(*arguments):
        return json.loads(ckpt(*arguments, "--json").out)

    model, page = tmp_path / "model", tmp_path / "page.html"
    made = document("init", "saehd", model, "--seed", 5, *set_flags(TINY))
    size = {"parameters": open_checkpoint(model).parameters, "bytes": open_checkpoint(model).nbytes}
    assert made == {"path": str(model), "name": "new", "family": "SAEHD", "seed": 5} | size

    first = document("snapshot", model, "--label", "first")
    assert document("log", model) == {"entries": [first]}
    ckpt("edit", model, "--iteration", 9)
    assert document("restore", model, "first") == {"path": str(model), "source": first, "kept": "s3"}

    plan = document("prune", model)
    assert [(each["id"], bool(each["rules"])) for each in plan["entries"]] == [
        ("s3", True),
        ("s2", False),
        ("s1", True),
    ]
    assert document("prune", model, "--apply") == plan | {"applied": True}
    assert document("report", model, "--output", page) == {
        "path": str(page),
        "bytes": page.stat().st_size,
        "findings": [],
    }
