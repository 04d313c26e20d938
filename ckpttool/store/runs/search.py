"""Finding every checkpoint under a folder, and grouping the checkpoints into runs.

A run is a series of checkpoints in one folder whose names differ only in their numbers, or a DeepFaceLab model with
its autobackups. The search enters no link to a folder, no hidden folder, and none of ckpt's own histories.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.formats.hugging_face import BLOBS, OPTIMIZER, TRAINER_STATE, cached_repository
from ckpttool.formats.leras import LERAS
from ckpttool.formats.leras.file_names import BACKUPS
from ckpttool.formats.source import read_errors
from ckpttool.store.history import progress_of
from ckpttool.store.locations import locations_at
from ckpttool.store.locations.hugging_face import HuggingFaceFolder
from ckpttool.store.locations.location import Location
from ckpttool.store.locations.port_folder import PortFolder
from ckpttool.store.locations.shards import Shards
from ckpttool.store.runs.names import SHARD, Numbering, numbering_of
from ckpttool.store.transaction import disk
from ckpttool.store.transaction.manifest import is_published
from ckpttool.store.transaction.prefix import SIDECAR

# A file with such an ending is listed even if nothing recognises its content. Other programs use the second kind too.
_SURE_ENDINGS = (".safetensors", ".ckpt", ".pt", ".keras", ".onnx", ".distcp")
_LIKELY_ENDINGS = (*_SURE_ENDINGS, ".pth", ".bin", ".tar", ".h5", ".hdf5", ".npz")
# Not worth opening: data sets, logs and code, what a trainer saves beside its model, and files not yet renamed.
_OTHER_FILE = re.compile(
    r""".*\.(
        jpe?g | png | gif | webp | bmp | tiff? | svg | wav | mp[34] | flac | zip | npy | dat | pb | pbtxt
        | txt | md | log | csv | xml | html? | ya?ml | jsonl | py[ci]? | ipynb | js | h | c | cc | cpp | so | dll
        | tmp | temp | part | partial | crdownload | incomplete | tempstate\d+
    )
    | (?!.*\.index\.) .*\.json
    | events\.out\..* | checkpoint | (training_args|scheduler|scaler|sampler|rng_state|random_states)(_\d+)?\.\w+""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
# Installed packages, and the folders in which Trainer and TensorFlow put a checkpoint together before they rename it.
_OTHER_FOLDER = re.compile(
    r"site-packages|node_modules|__pycache__|tmp-checkpoint-\d+|.*\d_temp(_[0-9a-f]{32})?|.*\.tmp", re.DOTALL
)
_DCP_FILE = re.compile(r"\.metadata|.*\.distcp", re.DOTALL)
_CHOSEN = re.compile(r"(?<![a-z])(best|final|last|latest)(?![a-z])", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunCheckpoint:
    """One checkpoint of a run: the files of a `Location`, or a whole folder such as `checkpoint-500`.

    Attributes:
        path: The name by which users know it.
        paths: The files that it consists of with the main one last, or else its folder.
        locations: What can be read in it. A folder may hold a model and its optimizer as two.
        error: Why one of its files is not recognised, if one is not.
        numbering: Its place in a series, or None if it has none, as with `last.ckpt`.
        is_live: Whether it is the DeepFaceLab model itself, as opposed to a copy.
    """

    path: Path
    paths: tuple[Path, ...]
    locations: tuple[Location, ...] = ()
    error: InputError | None = None
    numbering: Numbering | None = None
    is_live: bool = False

    @property
    def is_folder(self) -> bool:
        return self.paths == (self.path,) and self.path.is_dir()

    @property
    def is_locked(self) -> bool:
        """Whether a ckpt command is writing it, or has left a save to be finished."""
        return any(
            os.path.lexists(each.prefix.sidecar / "lock") or is_published(each.prefix) for each in self.locations
        )

    def is_among(self, real_paths: set[Path]) -> bool:
        """Return whether it, or one of its files, is among these absolute paths without links."""
        return any(Path(os.path.realpath(path)) in real_paths for path in (self.path, *self.paths))

    def stamps(self) -> dict[Path, tuple[int, int]]:
        """Return the size and modification time of each of its files. A link counts as itself."""
        stamps, waiting = {}, list(self.paths)
        while waiting:
            with suppress(OSError):  # a trainer may be deleting it
                if (path := waiting.pop()).is_dir() and not disk.is_link(path):
                    waiting += path.iterdir()
                else:
                    status = path.lstat()
                    stamps[path] = (status.st_size, status.st_mtime_ns)
        return stamps


@dataclass(frozen=True)
class Run:
    """A series of checkpoints in one folder, with any unnumbered ones beside them.

    Attributes:
        folder: Where they are.
        name: The pattern of their names or, for DeepFaceLab, the model's `NAME_FAMILY`. None if none is numbered.
        checkpoints: In the order of their numbers, and then the unnumbered ones.
    """

    folder: Path
    name: str | None
    checkpoints: list[RunCheckpoint]

    @property
    def is_deepfacelab(self) -> bool:
        return any(each.is_live or each.path.parent.name.endswith(BACKUPS) for each in self.checkpoints)


def find_runs(folder: Path) -> tuple[list[Run], list[Path]]:
    """Return the runs under a folder, and all the links that were seen there.

    Raises:
        InputError: If `folder` is not a folder that can be listed.
    """
    with read_errors(folder):
        if folder.is_file():
            raise InputError(f"{folder}: this is a file. Give the folder that holds the checkpoints.")
        search = _Search(folder)
        return _grouped(search.under(folder)), search.links


@dataclass
class _Search:
    """One walk through the folders under `top`."""

    top: Path
    links: list[Path] = field(default_factory=list)

    def under(self, folder: Path) -> list[RunCheckpoint]:
        """Return the checkpoints in a folder and in all the folders below it."""
        names, inner = self._entries(folder)
        found = list(_among_files(folder, names))
        for each in inner:
            try:
                found += self.under(each)
            except (OSError, InputError) as error:
                log.warning("%s: left out, as it cannot be read (%s).", each, getattr(error, "strerror", error))
        return [whole] if (whole := _as_one(folder, names, found)) else found

    def _entries(self, folder: Path) -> tuple[list[str], list[Path]]:
        """Return the names of a folder's files, and the folders to enter."""
        names, inner = [], []
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.is_symlink() or (entry.is_dir() and disk.is_link(folder / entry.name)):
                    self.links.append(link := folder / entry.name)
                    # Hugging Face's cache names its files by links. One such as last.ckpt would count twice.
                    if os.path.isfile(link) and not self._reaches(link.resolve()):  # noqa: PTH113
                        names.append(entry.name)
                elif entry.is_file():
                    names.append(entry.name)
                elif entry.is_dir() and not _is_passed_over(folder, entry.name):
                    inner.append(folder / entry.name)
        return names, inner

    def _reaches(self, file: Path) -> bool:
        """Return whether the walk comes to this file, whose path has no links."""
        return file.is_relative_to(self.top.resolve()) and not _is_hub_blobs(file.parent)


def _is_hub_blobs(folder: Path) -> bool:
    """Return whether this is where Hugging Face's cache keeps a repository's files, named by their hashes."""
    return folder.name == BLOBS and cached_repository(folder) == folder.parent


def _is_passed_over(parent: Path, name: str) -> bool:
    if name.startswith(".") or _OTHER_FOLDER.fullmatch(name) or _is_hub_blobs(parent / name):
        return True
    # Users, too, give a folder a name like best_ckpt. ckpt's own holds nothing but these.
    own = {"history", "staging", "keeping", "state.json", "preview.png", "commit.json", "lock"}
    return name.endswith(SIDECAR) and not own.isdisjoint(os.listdir(parent / name))  # noqa: PTH208


def _among_files(folder: Path, names: list[str]) -> Iterator[RunCheckpoint]:
    """Yield the checkpoints that the files of one folder make up."""
    claimed: set[str] = set()
    try:
        for checkpoint in _of_several_files(folder, names):
            if claimed.isdisjoint(own := {path.name for path in checkpoint.paths if path.parent == folder}):
                yield checkpoint
                claimed |= own
    except InputError as error:  # such as a damaged record of one of ckpt's saves
        yield RunCheckpoint(folder, (folder,), error=error)
    # The endings say little, so content decides. In a series with an unknown ending, the first file stands for all.
    is_recognised: dict[str, bool] = {}
    unrecognised = []
    for name in sorted(names, key=lambda name: not name.endswith(".json")):  # an index claims its shards
        if name in claimed or _OTHER_FILE.fullmatch(name) or (name.startswith(".") and not _DCP_FILE.fullmatch(name)):
            continue
        numbering, is_likely = numbering_of(name), name.lower().endswith(_LIKELY_ENDINGS)
        series = numbering.series if numbering else name
        if not is_likely and is_recognised.get(series) is False:
            continue
        try:
            # Any pickle passes for one of DeepFaceLab's weight files.
            locations = [each for each in locations_at(folder / name) if each.format is not LERAS]
            is_recognised[series] = is_recognised.get(series, False) or bool(locations)
            for checkpoint in map(_stored_at, locations):
                if claimed.isdisjoint(path.name for path in checkpoint.paths):
                    yield checkpoint
                    claimed |= {path.name for path in checkpoint.paths}
        except InputError as error:
            is_foreign = isinstance(error, DamageError) and error.code == DamageCode.NOT_A_CHECKPOINT
            if is_foreign:
                is_recognised.setdefault(series, False)
            is_sure = name.lower().endswith(_SURE_ENDINGS) or (is_likely and not is_foreign)
            is_sure = is_sure or HuggingFaceFolder.named_by(folder / name) is not None  # as in a clone without Git LFS
            unrecognised.append((RunCheckpoint(folder / name, (folder / name,), (), error, numbering), series, is_sure))
    for checkpoint, series, is_sure in unrecognised:
        if (is_sure or is_recognised.get(series)) and checkpoint.path.name not in claimed:
            yield checkpoint


def _of_several_files(folder: Path, names: list[str]) -> Iterator[RunCheckpoint]:
    """Yield the checkpoints that are found by their folder, since any one of their files may be missing."""
    if any(name.endswith((".npy", ".dat")) for name in names):
        for model in PortFolder.find(folder) + PortFolder.find_without_state(folder):
            yield replace(_stored_at(model), numbering=None, is_live=bool(model.prefix.stem))
    if (TRAINER_STATE in names or OPTIMIZER in names) and (saved := HuggingFaceFolder.of(folder)):
        # It goes by the name of its weights, as the folder may be that of the whole run.
        yield RunCheckpoint(saved.weights_path, tuple(saved.files().values()), (saved,))
    if any(map(SHARD.search, names)):
        yield from map(_stored_at, Shards.find(folder))


def _stored_at(location: Location) -> RunCheckpoint:
    path = location.path
    # The files of a location that was found through a link lie elsewhere, and are not the run's own.
    paths = (path,) if path.is_symlink() and path.is_file() else tuple(location.files().values())
    is_linked = any(each.is_symlink() for each in paths)
    return RunCheckpoint(path, paths, (location,), numbering=None if is_linked else numbering_of(path.name))


def _as_one(folder: Path, names: list[str], found: list[RunCheckpoint]) -> RunCheckpoint | None:
    """Return a folder as one checkpoint if it is one, such as checkpoint-500. `found` is all that lies in it."""
    # A folder that holds a run of its own is no checkpoint, whatever its name. To check the name may take a reading.
    inner = [(each, each.numbering) for each in found if each.numbering]
    if len({(each.path.parent, its.series) for each, its in inner}) < len(inner):
        return None
    numbering = _folder_numbering(folder, names, found)
    is_marked = any(name in (TRAINER_STATE, "saved_model.pb") or _DCP_FILE.fullmatch(name) for name in names)
    if not found or not (numbering or is_marked):
        return None
    own = numbering.counters if numbering else None
    if any(its.counters != own and its.is_explicit for _, its in inner):
        return None
    if any(each.path.parent.name.endswith(BACKUPS) for each in found if each.path != folder):
        return None
    locations = tuple(location for each in found for location in each.locations)
    return RunCheckpoint(
        folder, (folder,), locations, next((each.error for each in found if each.error), None), numbering
    )


def _folder_numbering(folder: Path, names: list[str], found: list[RunCheckpoint]) -> Numbering | None:
    """Return a folder's place in a series. Runs are numbered too, so a bare number needs proof that it is a step."""
    if folder.parent.name.endswith(BACKUPS):
        # DeepFaceLab numbers its backups from the newest. The MVE fork names them by their time.
        digits = re.sub(r"\D", "", folder.name.partition("_")[0], flags=re.ASCII)
        age = -int(digits) if folder.name == digits else int(digits or 0)
        return Numbering(folder.parent.name.removesuffix(BACKUPS), (age,)) if digits else None
    numbering = numbering_of(folder.name)
    if numbering is None or numbering.is_explicit or any(map(_DCP_FILE.fullmatch, names)):
        return numbering
    locations = (location for each in found if folder in (each.path, each.path.parent) for location in each.locations)
    return numbering if any(progress_of(location).iteration == numbering.step for location in locations) else None


def _grouped(checkpoints: Iterable[RunCheckpoint]) -> list[Run]:
    """Group checkpoints by their folder and their series."""
    folders: dict[Path, dict[str | None, list[RunCheckpoint]]] = defaultdict(lambda: defaultdict(list))
    for each in checkpoints:
        if each.is_live:
            folders[each.path][each.locations[0].full_name].append(each)
        else:
            folder = each.path.parent
            home = folder.parent if each.numbering and folder.name.endswith(BACKUPS) else folder
            folders[home][each.numbering.series if each.numbering else None].append(each)
    return [run for folder in sorted(folders) for run in _runs_in(folder, folders[folder])]


def _runs_in(folder: Path, series: dict[str | None, list[RunCheckpoint]]) -> list[Run]:
    """Return a folder's runs. Beside a single series, last.ckpt and best_epoch_7.pth are unnumbered members of it."""
    for members in series.values():
        members.sort(key=lambda each: (not (its := each.numbering), (its and (its.counters, its.version)) or ()))
    main = [name for name in series if name and not _CHOSEN.search(name)] or list(filter(None, series))
    if len(main) != 1:
        return [Run(folder, name, series[name]) for name in sorted(series, key=lambda name: (not name, name))]
    others = [replace(each, numbering=None) for name in series if name != main[0] for each in series[name]]
    return [Run(folder, main[0], series[main[0]] + others)]
