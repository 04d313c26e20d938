"""`ckpt export`: checking a model, and writing it as an ONNX file. `models/recording.py` makes the graph."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ckpttool import limits
from ckpttool.errors import InputError
from ckpttool.families.registry import AnyFamily
from ckpttool.formats.onnx.writer import declared_shape
from ckpttool.formats.source import Sink, holding_files, read_errors
from ckpttool.jobs.opening import find_source
from ckpttool.jobs.saving import check_output
from ckpttool.models.recording import record_model
from ckpttool.options import choice, validate
from ckpttool.progress import OnProgress, ProgressCounter
from ckpttool.store import AnyPath, write_atomically
from ckpttool.verification.checks import read_undamaged

_ENDINGS = (".dfm", ".onnx")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """What `export` wrote.

    Attributes:
        path: The file.
        nbytes: Its size.
        inputs: The shape of each input by name, in the file's order. "N" stands for the batch size.
        outputs: The same for the outputs.
    """

    path: Path
    nbytes: int
    inputs: dict[str, list[int | str]]
    outputs: dict[str, list[int | str]]


@holding_files()
def export(
    path: AnyPath,
    output: AnyPath,
    *,
    model: str | None = None,
    family: AnyFamily | None = None,
    dtype: str = "float32",
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Export:
    """Write a model as an ONNX file, such as the .dfm that DeepFaceLive loads. No engine is imported.

    Args:
        path: As in `open_checkpoint`. The optimizers need not be stored.
        output: The file to write. Its name must end in .dfm or .onnx, and the content is the same.
        model: The name of one of several models in a folder.
        family: The model's class, or "MODULE:CLASS", if it is not built in. Its `predict` is exported.
        dtype: "float32", or "float16" for weights and convolutions of half the size. The inputs stay float32.
        force: Replace an existing file.
        on_progress: Called with the bytes done and the total, first for checking the model and then for writing.

    Returns:
        The file's size, inputs and outputs.

    Raises:
        InputError: If the model is damaged, cannot be recorded, overflows `dtype` or is too large, or `output` is not a
            place for a new file. Nothing is changed.
        WorkError: If the disk is full. An earlier file is then intact.
    """
    output, dtype = Path(output), validate("dtype", dtype, choice("float32", "float16"))
    with read_errors(output):
        if output.suffix.lower() not in _ENDINGS or output.is_dir():
            raise InputError(f"{output}: an export is one file. Give a name that ends in .dfm or .onnx.")
    location = find_source(path, model)
    check_output(output, [location.path], force)
    file = record_model(read_undamaged(location, on_progress, reads_optimizers=False), location, family, dtype)
    if file.nbytes > limits.ONNX_BYTES:
        fits_in_half = dtype == "float32" and file.nbytes < 2 * limits.ONNX_BYTES
        raise InputError(
            f"{output}: it would take {file.nbytes / 1e9:.2f} GB, and an ONNX file holds at most 2 GiB.",
            remedy="Halve it with --dtype float16." if fits_in_half else "Even with --dtype float16 it is too large.",
        )

    def write(sink: Sink) -> None:
        progress = ProgressCounter(on_progress, file.nbytes)
        for chunk in file.chunks():
            sink.write(chunk)
            progress.add(len(chunk))

    write_atomically(output, write)
    if output.suffix.lower() == ".dfm" and "out_celeb_face:0" not in file.outputs:
        log.warning("This model swaps no faces, so DeepFaceLive cannot use it. The usual ending for it is .onnx.")
    inputs, outputs = ({name: declared_shape(node) for name, node in of.items()} for of in (file.inputs, file.outputs))
    return Export(output, file.nbytes, inputs, outputs)
