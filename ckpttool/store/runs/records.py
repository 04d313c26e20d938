"""What a run records about its checkpoints: which is the best, which is the latest, and which links lead to.

Recorded paths are those of the machine that trained, so only their last components count.
"""

from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.bounds import MALFORMED, read_json
from ckpttool.formats.hugging_face import TRAINER_STATE
from ckpttool.formats.source import Source
from ckpttool.formats.tensorflow.prefixes import STATE_FILE, latest_name
from ckpttool.nesting import plain
from ckpttool.store.runs.search import Run

_LINKS_IN_A_CHAIN = 64  # more than any system follows


def best_by_trainer(folder: Path) -> set[str]:
    """Return the name of the best checkpoint according to a folder's `trainer_state.json`, if it has one."""
    with suppress(InputError, *MALFORMED):
        state = read_json(Source.at(folder / TRAINER_STATE))
        names = _names([state.get("best_model_checkpoint")])
        # Trainer notes the step first, and the path only once that folder exists.
        return names | {f"checkpoint-{step}" for step in [state.get("best_global_step")] if type(step) is int}
    return set()


def best_by_lightning(checkpoint: Checkpoint) -> set[str]:
    """Return the names that the `ModelCheckpoint` callbacks in a Lightning checkpoint give as their best."""
    match plain(checkpoint.nesting):
        case {"callbacks": dict(states)}:
            return _names([state.get("best_model_path") for state in states.values() if isinstance(state, dict)])
        case {"checkpoint_callback_best_model_path": path}:  # before Lightning 1.0
            return _names([path])
    return set()


def latest_by_tensorflow(folder: Path) -> set[str]:
    """Return the prefix from which TensorFlow would resume in a folder, if the folder has a `checkpoint` file."""
    with suppress(InputError):
        return {latest_name(Source.at(folder / STATE_FILE)).removesuffix(".index")}
    return set()


def link_targets(run: Run, links: list[Path]) -> set[Path]:
    """Return all that `links`, or those beside a run's folder, lead to or through, and the folders around that."""
    with suppress(OSError):
        links = [*links, *run.folder.resolve().parent.iterdir()]
    targets: set[Path] = set()
    for start in links:
        link = start
        with suppress(OSError, ValueError, RuntimeError):  # the chain ends at what is no link
            for _ in range(_LINKS_IN_A_CHAIN):
                target = link.parent / link.readlink()
                targets.add(link.resolve())  # on Windows, `readlink` spells a path unlike `resolve`
                link = target.parent.resolve() / target.name
                targets.add(link)
    return targets | {folder for target in targets for folder in target.parents}


def _names(paths: list[object]) -> set[str]:
    return {PureWindowsPath(path).name for path in paths if isinstance(path, str) and path}
