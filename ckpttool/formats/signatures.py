"""Telling what a file is from its first bytes, above all to explain why it is not a checkpoint."""

import re

from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.source import Source

_HEAD_BYTES = 256
# The safetensors library allows whitespace in front of the JSON, as padding.
_SAFETENSORS = re.compile(rb".{4}\0{4}([ \t\r\n]*\{|[ \t\r\n]{%d})" % (_HEAD_BYTES - 8), re.DOTALL)
# A protocol 0 pickle has no marker. One that starts by naming a global is passed to the reader, whose error names it.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|c[\w.]+\n[\w.]+\n")
# PyTorch pads the first file of its zip, whichever that is, with an extra field called FB.
_PYTORCH_ZIP = rb"PK\x03\x04.{26}[^/\0]*/(data\.pkl|[\w./]+FB.\0Z)"
_LEGACY_PYTORCH = rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc"
_MISPLACED_PYTORCH = ("a PyTorch checkpoint under the name of another kind of file", "Give ckpt that file alone.")
_FETCH_AGAIN = "Download the file itself."
_CHECK_PATH = "Give a DeepFaceLab model folder, a .safetensors file, a TensorFlow checkpoint or an .npz."
# Files that people mistake for checkpoints: the signature, what the file is, and what to do.
_MISTAKEN = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the file it stands for", "Run `git lfs pull` in the clone."),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", "a web page, as a failed download leaves", _FETCH_AGAIN),
    (rb"\x89HDF", "a Keras .h5 file, as DeepFaceLab 1 wrote, which ckpt does not read", _CHECK_PATH),
    (_PYTORCH_ZIP, *_MISPLACED_PYTORCH),
    (_LEGACY_PYTORCH, *_MISPLACED_PYTORCH),
    (rb"PK\x03\x04", "a zip archive", "Give ckpt the zip itself, or unpack it."),
    (rb"\x93NUMPY", "a NumPy array file, not one of DeepFaceLab's pickles", _CHECK_PATH),
    (rb"\x08.\x12.(tf2)?onnx", "an ONNX export (.dfm), which cannot be trained", "Give the folder it was made from."),
]


def is_zip(source: Source) -> bool:
    """Return whether the file is a zip archive, other than a PyTorch checkpoint."""
    head = source.read(0, _HEAD_BYTES)
    return head.startswith(b"PK") and head[2:4] in (b"\3\4", b"\5\6", b"") and not is_pytorch_zip(source)


def is_pytorch_zip(source: Source) -> bool:
    return re.match(_PYTORCH_ZIP, source.read(0, _HEAD_BYTES), re.DOTALL) is not None


def is_legacy_pytorch(source: Source) -> bool:
    return re.match(_LEGACY_PYTORCH, source.read(0, _HEAD_BYTES), re.DOTALL) is not None


def is_safetensors(source: Source) -> bool:
    return _SAFETENSORS.match(source.read(0, _HEAD_BYTES)) is not None


def is_pickle(source: Source) -> bool:
    """Return whether the file is a pickle, other than a PyTorch checkpoint."""
    head = source.read(0, _HEAD_BYTES)
    return bool(_PICKLE.match(head)) and not _SAFETENSORS.match(head) and not _mistaken_file(head)


def require_content(source: Source) -> None:
    """Raise a `DamageError` if the file is empty, all zeros, or of a kind that people mistake for a checkpoint."""
    head = source.read(0, _HEAD_BYTES)
    if not head:
        raise DamageError(source.path, DamageCode.TRUNCATED, "the file is empty")
    if not any(head):
        cause = "the file is filled with zeros, as a power cut leaves it"
        raise DamageError(source.path, DamageCode.ZERO_FILLED, cause)
    if mistaken := _mistaken_file(head):
        kind, remedy = mistaken
        raise DamageError(source.path, DamageCode.NOT_A_CHECKPOINT, f"this is {kind}", remedy)


def unrecognised(source: Source) -> DamageError:
    """Return the error for a file that no format recognises. It says what the file is, where that can be told."""
    try:
        require_content(source)
    except DamageError as error:
        return error
    cause = "this is not a checkpoint in any format ckpt reads"
    return DamageError(source.path, DamageCode.NOT_A_CHECKPOINT, cause, _CHECK_PATH)


def require_pickle(source: Source) -> None:
    """Raise a `DamageError` that says what a DeepFaceLab file is instead, unless it is a pickle."""
    if is_pickle(source):
        return
    if not is_safetensors(source):
        raise unrecognised(source)
    cause = "this is a safetensors file under the name of a DeepFaceLab file"
    raise DamageError(source.path, DamageCode.NOT_A_CHECKPOINT, cause, "Move it out of the folder, or convert it.")


def _mistaken_file(head: bytes) -> tuple[str, str] | None:
    return next(((kind, remedy) for pattern, kind, remedy in _MISTAKEN if re.match(pattern, head, re.DOTALL)), None)
