"""A page is meant for posting, and a path tells who its owner is."""

import os
import re
from pathlib import Path

# From a root, a drive, a share or a home to the last separator. Not a URL's path, and not `a/b` or `a / b`.
_FOLDERS = re.compile(
    r"""(?<![\w/\\.~*<-])
        (?:file:/+|[A-Za-z]:[/\\]|\\\\|~\w*[/\\]|/(?![/\s]))
        (?:(?:[^/\\"'`<>\n]|'(?=\w)){0,255}+[/\\])++""",
    re.VERBOSE,
)


def without_folders(text: str, model: Path | None = None) -> str:
    """Paths to the `model` and beside it start at its own name, and other absolute paths keep only their last."""
    for folder in (model.parent, model.resolve().parent) if model else ():
        if folder.name:
            text = re.sub(rf"""(?<![^\s"'`(=]){re.escape(f"{folder}{os.sep}")}""", "", text)
    return _FOLDERS.sub("…/", text)
