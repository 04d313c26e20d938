"""From a path that a user gave to the place of one checkpoint."""

import unicodedata
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.detect import Format, detect
from ckpttool.formats.source import reading
from ckpttool.store import discovery
from ckpttool.store.location import Location
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.single_files import SafetensorsFile, WeightFile
from ckpttool.store.site import Site


def find_all(path: Path, model: str | None = None) -> list[Location]:
    """The checkpoints that `path` may mean: at least one. `model` is a name, or name and family."""
    with reading(path):
        if path.is_dir():
            return [*_models_in(path, model)]
        for suffix in (discovery.DATA, discovery.SUMMARY):
            if path.name.endswith(suffix) and path.is_file():
                return [ModelFolder(Site(path.parent, path.name.removesuffix(suffix)))]
        file = WeightFile(_file_site(path))
        return [file if detect(file.source()) == "leras" else SafetensorsFile(file.site)]


def find(path: Path, model: str | None = None) -> Location:
    location, *others = find_all(path, model)
    if others:
        choices = _choices([each.site.stem for each in (location, *others)])
        raise InputError(f"{path}: the folder holds several models. Pick one with --model: {choices}.")
    return location


def destination(path: Path, checkpoint: Checkpoint, to: Format | None = None) -> Location:
    """Where `checkpoint` would go under `path`. Without `to`, the path's ending decides."""
    ending = path.suffix.lower()
    if to == "safetensors" or ending == ".npy" or (to is None and ending == ".safetensors"):
        return file_destination(path, to)
    if checkpoint.family is None and not discovery.are_stock_parts(checkpoint.parts):
        raise InputError(f"{path}: these tensors are not a model, so they make no model folder. Give a .npy file name.")
    with reading(path):
        if path.is_file():
            raise InputError(f"{path}: this is a file, but a DeepFaceLab model needs a folder. Choose another path.")
    return ModelFolder(Site(path, discovery.join_stem(checkpoint.name, checkpoint.family)))


def file_destination(path: Path, to: Format | None = None) -> Location:
    with reading(path):
        if path.is_dir():
            raise InputError(f"{path}: this is a folder, but one file is to be written. Give a file name.")
    is_safetensors = to == "safetensors" or (to is None and path.suffix.lower() == ".safetensors")
    return (SafetensorsFile if is_safetensors else WeightFile)(_file_site(path))


def file_exists(path: Path) -> bool:
    """True also for a file whose save is committed but not yet finished."""
    return path.exists() or bool(WeightFile(_file_site(path)).files())


def _file_site(path: Path) -> Site:
    # Saving must replace the file that a link leads to, not the link.
    return Site.of_file(path.resolve() if path.is_symlink() else path)


def _models_in(folder: Path, model: str | None) -> list[ModelFolder]:
    names = discovery.visible_files(folder)
    stems = list(discovery.group_by_model(names))
    if not stems:
        raise InputError(f"{folder}: the folder holds no DeepFaceLab model. {_where_else(folder, list(names))}")
    # Loose parts, such as pretrained ones, count as a model only where there is no other.
    stems = [stem for stem in stems if stem] or stems
    if model is not None:
        exact = [stem for stem in stems if _same_name(stem, model)]
        chosen = exact or [stem for stem in stems if _same_name(discovery.split_stem(stem)[0], model)]
        if not chosen:
            raise InputError(f"{folder}: there is no model {model!r}. Pick one with --model: {_choices(stems)}.")
        stems = chosen
    return [ModelFolder(Site(folder, stem)) for stem in stems]


def _where_else(folder: Path, names: list[str]) -> str:
    for inner in (folder / "model", folder / "workspace" / "model"):
        if inner.is_dir():
            return f"Did you mean {inner}?"
    if single := next((name for name in sorted(names) if name.endswith((".safetensors", ".npy"))), None):
        return f"To open one file, name it, as in {folder / single}."
    if any(name.endswith(".h5") for name in names):
        return "Its Keras .h5 files are from DeepFaceLab 1, which ckpt does not read."
    return "Give the folder with the files named like NAME_SAEHD_data.dat."


def _same_name(stored: str | None, given: str) -> bool:
    # macOS stores accents decomposed, while keyboards type them composed.
    return stored is not None and unicodedata.normalize("NFC", stored) == unicodedata.normalize("NFC", given)


def _choices(stems: list[str]) -> str:
    return ", ".join(f'"{stem}"' for stem in stems)
