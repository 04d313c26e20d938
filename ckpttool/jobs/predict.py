"""`ckpt predict`: running models on pictures or arrays, and writing the outputs as pictures, a sheet or an .npz."""

import io
import logging
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np

from ckpttool import limits
from ckpttool.data.arrays import read_arrays
from ckpttool.data.batches import Batch, FaceRecipe, MaskRecipe, sample_count
from ckpttool.data.pictures import Picture, open_pictures, picture_files
from ckpttool.engines import Value
from ckpttool.engines.placement import Placement
from ckpttool.errors import InputError
from ckpttool.families.dfl.amp import Amp
from ckpttool.families.family import Family, Inputs
from ckpttool.families.registry import AnyFamily
from ckpttool.formats.source import holding_files, read_errors, real_path
from ckpttool.jobs.running import OpenModel, find_models, on_device
from ckpttool.jobs.saving import check_output
from ckpttool.options import integer, number, validate
from ckpttool.progress import OnProgress, ProgressCounter
from ckpttool.store import AnyPath, refuse_entry, write_atomically, write_folder
from ckpttool.tensor import Array
from ckpttool.train.inference import batch_rows, run_model
from ckpttool.train.sheet import labelled_sheet, to_png

DEFAULT_MORPH = 0.65  # DeepFaceLab's, when it merges
DEFAULT_ROWS = 16

_LONGEST_NAME = 200  # bytes, of the 255 that a file's name may have
_NOT_FOR_FACES = (".npz", ".jpg", ".jpeg")  # nobody means a folder by these

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """What `predict` wrote.

    Attributes:
        path: The folder, the sheet or the .npz.
        samples: The number of pictures or samples on which each model ran.
    """

    path: Path
    samples: int


@holding_files()
def predict(
    paths: AnyPath | Sequence[AnyPath],
    output: AnyPath,
    *,
    faces: AnyPath | None = None,
    data: AnyPath | None = None,
    model: str | Sequence[str] | None = None,
    family: AnyFamily | None = None,
    limit: int | None = None,
    morph: float | None = None,
    force: bool = False,
    engine: str | None = None,
    device: str = "auto",
    on_progress: OnProgress | None = None,
) -> Prediction:
    """Run a model on pictures or arrays and write its outputs, or put several models side by side on one sheet.

    A face-swapping model gives the swapped face and its mask. XSeg gives the picture under its mask, and that mask.
    A picture that cannot be read is logged and left out.

    Args:
        paths: One model, or several for a sheet, each as in `open_checkpoint`. They need no optimizer state.
        output: With `faces`, a folder for NAME.png and NAME_mask.png, or a .png for a labelled sheet. With `data`, an
            .npz for the outputs of the family's `predict` by name.
        faces: A faceset, a folder of square JPEGs or PNGs, or one such picture.
        data: An .npz file with the inputs that the family's `predict` reads, used instead of faces.
        model: The name of one of several models in a folder: one for all paths, or one for each.
        family: The class of a model of your own, or its name as "MODULE:CLASS".
        limit: Use only the first so many samples. By default all, or for a sheet 16 at equal distances.
        morph: How far an AMP model moves the face from dst (0) to src (1). By default 0.65.
        force: Replace an existing file, or earlier outputs in a folder that is not empty. Never an input.
        engine: "tensorflow", "torch" or "auto", as in `Session`.
        device: "auto" (the first GPU, or else the CPU), "cpu", "gpu", or a numbered device such as "gpu:1".
        on_progress: Called with the samples done and the total, over all models.

    Returns:
        Where the outputs are, and for how many samples.

    Raises:
        InputError: If a model or the input cannot be used, or `output` is not a place for it. Nothing is changed.
        WorkError: If the device fails or the disk is full.
    """
    morph_value = DEFAULT_MORPH if morph is None else validate("morph", morph, number(0, 1))
    if limit is not None:
        validate("limit", limit, integer(1))
    if bool(faces) == bool(data):
        raise InputError("Give either pictures (--faces) or arrays (--data).")
    found, target, source = find_models(paths, model), Path(output), Path(faces or data or "")
    _check_ending(target, len(found), is_arrays=bool(data))
    _check_place(target, picture_files(source), [location.path for _, location in found], force)

    def run(placement: Placement) -> Prediction:
        models = [OpenModel.at(path, location, family) for path, location in found]
        amps = [each.model for each in models if isinstance(each.model, Amp)]
        for amp in amps:
            amp.options.values["morph_value"] = morph_value
        if morph is not None and not amps:
            log.warning("--morph has no effect: only an AMP model morphs.", extra={"once": True})
        job = _Job(placement, source, limit, target, on_progress)
        write = job.write_arrays if data else job.write_sheet if _is_sheet(target) else job.write_pictures
        return Prediction(target, write(models))

    return on_device(engine, device, run)


def _is_sheet(output: Path) -> bool:
    return output.suffix.lower() == ".png"


def _check_ending(output: Path, models: int, *, is_arrays: bool) -> None:
    if is_arrays and output.suffix.lower() != ".npz":
        raise InputError(f"{output}: the outputs for --data are arrays. Give a name that ends in .npz.")
    if not is_arrays and output.suffix.lower() in _NOT_FOR_FACES:
        raise InputError(f"{output}: the outputs for --faces are PNGs. Give a folder, or a .png for one sheet.")
    if models > 1 and not _is_sheet(output):
        raise InputError(f"{output}: only a sheet holds several models. Give one model, or --faces and a .png.")


def _check_place(output: Path, inputs: list[Path], models: list[Path], force: bool) -> None:
    """Refuse an output that is a model or an input or, for a folder, that holds an input or what one links to."""
    refuse_entry(output)
    if is_folder := output.suffix.lower() not in (".png", ".npz"):
        inputs = list({each.parent for file in inputs for each in (file, real_path(file))})
    check_output(output, [*inputs, *models], force, is_folder=is_folder)


def _refuse_other_pictures(folder: Path, names: Iterable[str]) -> None:
    """Refuse to replace a picture that is no earlier output. Facesets and frames share their numbered names."""
    with read_errors(folder):
        for name in names:
            if (path := folder / f"{name}.png").exists() and not (folder / f"{name}_mask.png").exists():
                raise InputError(
                    f"{path}: this picture has no mask beside it, so it is not an earlier output, "
                    "and predict never replaces it. Choose another folder."
                )


@dataclass(frozen=True)
class _Job:
    """One way to write the outputs for each kind of `output`. Each returns the number of samples."""

    placement: Placement
    source: Path
    limit: int | None
    output: Path
    on_progress: OnProgress | None

    def write_pictures(self, models: list[OpenModel]) -> int:
        [opened] = models
        recipe, pictures = _recipe_of(opened), open_pictures(self.source, self.limit, spread=False)
        names = list(_output_names(pictures))
        _refuse_other_pictures(self.output, names)
        outputs = self._outputs(opened, recipe, pictures, ProgressCounter(self.on_progress, len(pictures)))

        def files() -> Iterator[tuple[str, bytes]]:
            for name, (picture, mask) in zip(names, outputs, strict=True):
                yield f"{name}.png", to_png(picture)
                yield f"{name}_mask.png", to_png(mask)

        write_folder(self.output, files())
        return len(pictures)

    def write_sheet(self, models: list[OpenModel]) -> int:
        recipes = list(map(_recipe_of, models))
        if (self.limit or 0) > limits.SHEET_ROWS:
            raise InputError(
                f"{self.output}: a sheet has at most {limits.SHEET_ROWS:,} rows. Write to a folder instead."
            )
        pictures = open_pictures(self.source, self.limit or DEFAULT_ROWS, spread=self.limit is None)
        largest = max(recipes, key=lambda recipe: recipe.resolution)
        columns, headings = [[picture.input_for(largest) for picture in pictures]], [["input"]]
        counter = ProgressCounter(self.on_progress, len(models) * len(pictures))
        for opened, recipe in zip(models, recipes, strict=True):
            columns.append([picture for picture, _ in self._outputs(opened, recipe, pictures, counter)])
            headings.append(
                [opened.path, f"iteration {opened.iteration or 0:,}", f"{opened.model.name}, {recipe.resolution} px"]
            )
            opened.unload()
        labels = [picture.file.path.name for picture in pictures]
        write_atomically(self.output, to_png(labelled_sheet(columns, headings, labels)))
        return len(pictures)

    def write_arrays(self, models: list[OpenModel]) -> int:
        [model] = (each.model for each in models)
        arrays = read_arrays(self.source, model.inputs, may_lack=True)
        count = min(sample_count(arrays), self.limit or sample_count(arrays))
        counter, batches = ProgressCounter(self.on_progress, count), []

        def outputs_of(inputs: Inputs) -> dict[str, Value]:
            return model.predict(_PartialInputs(inputs, self.source))

        for rows in batch_rows(count, model.inputs):
            outputs = run_model(model, self.placement, outputs_of, {name: x[rows] for name, x in arrays.items()})
            _check_outputs(model, outputs, len(rows))
            batches.append(outputs)
            counter.add(len(rows))
        write_atomically(
            self.output, _npz({name: np.concatenate([each[name] for each in batches]) for name in batches[0]})
        )
        return count

    def _outputs(
        self, opened: OpenModel, recipe: FaceRecipe | MaskRecipe, pictures: Sequence[Picture], counter: ProgressCounter
    ) -> Iterator[tuple[Array, Array]]:
        """Yield each picture's output and mask, as an export of the model computes them."""
        model, interface = opened.model, opened.model.onnx_interface()
        morph = {"morph_value:0": np.array([model.options.morph_value], np.float32)} if isinstance(model, Amp) else {}
        for rows in batch_rows(len(pictures), model.inputs):
            faces = np.stack([pictures[row].input_for(recipe) for row in rows])
            outputs = run_model(model, self.placement, interface.compute, {"in_face:0": faces, **morph})
            if not all(np.isfinite(output).all() for output in outputs.values()):
                raise InputError(
                    f"{opened.path}: the model's outputs are NaN or infinite. `ckpt verify` finds out why."
                )
            counter.add(len(rows))
            if isinstance(recipe, MaskRecipe):
                yield from zip(faces * outputs["out_mask:0"], outputs["out_mask:0"], strict=True)
            else:
                yield from zip(outputs["out_celeb_face:0"], outputs["out_celeb_face_mask:0"], strict=True)


def _recipe_of(opened: OpenModel) -> FaceRecipe | MaskRecipe:
    if recipe := opened.model.face_recipe():
        return recipe
    raise InputError(f"{opened.path}: {opened.model.name} takes arrays, not faces. Give them with --data FILE.npz.")


def _output_names(pictures: Sequence[Picture]) -> Iterator[str]:
    """Yield each picture's name without its ending, with a number added if an earlier picture's output has it.

    A pack may hold any text as a name, so each is also made valid on Windows, and unable to leave the folder.
    """
    taken: set[str] = set()
    for picture in pictures:
        stem = re.sub(r'[<>:"|?*\x00-\x1f\ud800-\udfff]', "_", PureWindowsPath(picture.file.path).stem)
        name = stem = stem.encode()[:_LONGEST_NAME].decode(errors="ignore")
        copy = 1
        while not taken.isdisjoint(files := {name.casefold(), f"{name}_mask".casefold()}):
            name = f"{stem}-{(copy := copy + 1)}"
        if name != stem:
            log.warning("%s: its output is named %s.png, because the name is taken.", picture.file.path, name)
        taken |= files
        yield name


class _PartialInputs(dict[str, Value]):
    """The inputs that a file has. It need not have those that only training reads, such as labels."""

    def __init__(self, inputs: Inputs, file: Path) -> None:
        super().__init__(inputs)
        self._file = file

    def __missing__(self, name: str) -> Value:
        raise InputError(
            f"{self._file}: the model needs the array {name} too. Add it, as in numpy.savez(file, {name}=...)."
        )


def _check_outputs(model: Family, outputs: object, count: int) -> None:
    if not (outputs and isinstance(outputs, dict)):
        raise InputError(f"{model.name} has no outputs by name. Give its class a `predict` method that returns a dict.")
    for name, output in outputs.items():
        if np.shape(output)[:1] != (count,):
            raise InputError(
                f"{model.name}'s output {name} has the shape {np.shape(output)} for {count} samples. "
                "Make the samples its first axis."
            )


def _npz(arrays: Batch) -> bytes:
    """Return an .npz file's bytes. `numpy.savez` would take an array named "file" for its own argument."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return buffer.getvalue()
