"""A page is meant for posting, and a path tells who its owner is."""

import os
import re
from pathlib import Path

# From a root, a drive, a share or a home to the last separator. Not a URL's path, and not `a/b` or `a / b`.
_FOLDERS = re.compile(
    r"""(?<![\w/\\.~*<-])
        (?:file:/+|[A-Za-z]:[/\\]|\\\\|~\w*[/\\]|/(?![/\s]))
        (?:(?:[^/\\"'`<>\n]|'(?=\w)){0,255}[/\\])+""",
    re.VERBOSE,
)
_QUOTED_APOSTROPHE = "'\"'\"'"  # as it stands in a command for the shell


def without_folders(text: str, model: Path | None = None) -> str:
    """Paths to the `model` and beside it start at its own name, and other absolute paths keep only their last."""
    for folder in (model.parent, model.resolve().parent) if model else ():
        text = _relative_to(folder, text) if folder.name else text
    return _FOLDERS.sub("…/", text)


def _relative_to(folder: Path, text: str) -> str:
    """The folder itself keeps its name: it is the model, where one of its files was given."""
    spelling = re.escape(str(folder)).replace("'", f"(?:{_QUOTED_APOSTROPHE}|')")
    pattern = rf"""(?<![^\s"'`]){spelling}(?:({re.escape(os.sep)})|(?=[\s"'`]))"""
    return re.sub(pattern, lambda match: "" if match[1] else folder.name, text)
