"""Telling from its name whether a checkpoint is one of a numbered series, and where in the series it stands.

Pruning deletes the earlier members of a series. So in doubt, a number is taken for a fixed part of the name: the
files of two folds or two seeds must never pass for two steps.
"""

import re
from dataclasses import dataclass

# A number, the word before it, and the letter after it.
_NUMBER = re.compile(r"([a-z]*)(=-|[ _=.-]?)(\d{1,18}(?:\.\d+)?(?:e-\d+)?)(?!\d)(?=([a-z]?))", re.ASCII | re.I)
# Lightning adds this to a name that is taken, as happens when a second training writes to the same folder.
_VERSION = re.compile(r"-v(\d{1,9})(?=\.ckpt$)", re.ASCII)
# The later numbers of a release, as in sd-v1-4. A long or padded one, as in model_v2_500, is a counter instead.
_RELEASE = re.compile(r"(?<![a-z])v(?:ersion[ _-]?)?\d+(?:[_.-][1-9]?\d(?!\d))+", re.ASCII | re.I)
SHARD = re.compile(r"\d{3}[-_]of[-_]\d{3}")

_STEP_WORDS = {"step", "globalstep", "iter", "iteration", "it", "update", "ba"}
_EPOCH_WORDS = {"epoch", "ep"}
_COUNTER_WORDS = {*_STEP_WORDS, *_EPOCH_WORDS, "checkpoint", "ckpt", "chkpt", "snapshot"}
# After these words, a number tells apart the pieces of one save, or the settings of several runs.
_FIXED_WORDS = {
    *("rank", "shard", "part", "of", "layer", "consolidated", "state", "states", "tp", "pp"),
    *("fold", "split", "seed", "run", "trial", "exp", "version", "v", "stage", "task", "lr", "wd", "bs", "dim"),
    *("fp", "bf", "int", "h", "hdf"),
}
# A number that directly follows any other word is part of that word, as in resnet18, unless it is long.
_MODEL_WORDS = {"", "model", "weights", "net"}
_LONG_NUMBER = 4


@dataclass(frozen=True)
class Numbering:
    """What the name of a numbered checkpoint says.

    Attributes:
        series: The name with a * for each number that changes during a run, such as `epoch=*-step=*.ckpt`.
        counters: The numbers that count up, in the order in which the name has them.
        step: The one that counts steps, or may. None if there is only an epoch.
        version: The N of Lightning's `-vN`, or 0.
        is_explicit: Whether a word such as "step" shows that the number is a counter.
    """

    series: str
    counters: tuple[int, ...]
    step: int | None = None
    version: int = 0
    is_explicit: bool = True


def numbering_of(name: str) -> Numbering | None:
    """Return what a file's or a folder's name says about its place in a series, or None if it has no counter."""
    if SHARD.search(name):
        return None
    version = _VERSION.search(name)
    name = _VERSION.sub("", name)
    numbers = [match for match in _NUMBER.finditer(name) if match[1].lower() not in _FIXED_WORDS]
    releases = [range(*match.span()) for match in _RELEASE.finditer(name)]
    numbers = [match for match in numbers if not any(match.start() in release for release in releases)]
    whole = [match for match in numbers if match[3].isdigit()]
    explicit = [match for match in whole if match[1].lower() in _COUNTER_WORDS]
    if not (counters := explicit or list(filter(_stands_alone, whole))[-1:]):
        return None
    # Scores follow the counter, or are written as val_loss=0.25. Other numbers before it describe the run.
    changing = [
        match for match in numbers if match.start() >= counters[0].start() or ("=" in match[2] and match not in whole)
    ]
    for match in reversed(changing):
        name = f"{name[: match.end(1)]}{match[2][:1]}*{name[match.end() :]}"
    steps = [match for match in counters if match[1].lower() in _STEP_WORDS]
    steps += [match for match in counters if match[1].lower() not in _EPOCH_WORDS]
    return Numbering(
        name,
        tuple(int(match[3]) for match in counters),
        int(steps[0][3]) if steps else None,
        int(version[1]) if version else 0,
        bool(explicit),
    )


def _stands_alone(match: re.Match[str]) -> bool:
    """Return whether a number is a word of its own, unlike those in resnet18 and llama-7b."""
    word, separator, digits, letter = match.groups()
    is_piece = match.string[match.end() :].startswith(("-of-", "_of_"))
    return not (letter or is_piece) and bool(separator or word.lower() in _MODEL_WORDS or len(digits) >= _LONG_NUMBER)
