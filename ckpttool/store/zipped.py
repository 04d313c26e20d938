"""Finding the model folder in a zip."""

from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.formats.detect import is_zip
from ckpttool.formats.registry import format_of
from ckpttool.formats.source import Source
from ckpttool.formats.zips import ZipPath
from ckpttool.store import discovery
from ckpttool.store.site import SIDECAR
from ckpttool.text import some_of

_COPIES = (discovery.BACKUPS, SIDECAR)


def through_zip(path: Path) -> Path:
    """For a zip, the model folder in it; for a path that leads into one, that place; any other path as it is."""
    inside = ZipPath(path)
    archive = inside.archive_path()
    if archive is None or not is_zip(source := Source.at(archive)) or format_of(source):
        return path
    return _model_folder(inside) if inside.is_dir() else inside


def _model_folder(top: ZipPath) -> ZipPath:
    """The shallowest that has a model. Loose parts, such as pretrained ones, count only where there is no model."""
    level, loose = [top], None
    while level:
        stems = {folder: list(discovery.group_by_model(discovery.visible_files(folder))) for folder in level}
        match [folder for folder in level if any(stems[folder])]:
            case [folder]:
                return folder
            case [first, *_] as folders:
                names = some_of([str(folder.relative_to(top)) for folder in folders])
                raise InputError(f"{top}: it holds several model folders ({names}). Give one, as in {first}.")
        loose = loose or next((folder for folder in level if stems[folder]), None)
        inner = (path for folder in level for path in folder.iterdir())
        level = sorted(path for path in inner if not path.name.endswith(_COPIES) and path.is_dir())
    if loose is None:
        raise InputError(f"{top}: the zip holds no DeepFaceLab model. Unpack it, and give the checkpoint itself.")
    return loose
