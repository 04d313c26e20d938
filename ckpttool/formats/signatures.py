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
_HDF5 = rb"\x89HDF"
# ONNX has no marker either. It starts with its IR version, which is at least 3, and another field of a ModelProto.
_ONNX = rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a\x42\x72]"
_FETCH_AGAIN = "Download the file itself."
_CHECK_PATH = "Check the path. `ckpt inspect --help` lists what ckpt reads."
_GIVE_SOURCE = "Give the checkpoint that it was made from."
_UNPACK = "Unpack it, and give the checkpoint itself."
# Files that people mistake for checkpoints: the signature, what the file is, and what to do.
_MISTAKEN = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the file it stands for", "Run `git lfs pull` in the clone."),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", "a web page, as a failed download leaves", _FETCH_AGAIN),
    (_HDF5, "a Keras .h5 file, as DeepFaceLab 1 wrote, which cannot be trained", "Give that file alone to read it."),
    (_PYTORCH_ZIP, *_MISPLACED_PYTORCH),
    (_LEGACY_PYTORCH, *_MISPLACED_PYTORCH),
    (rb"PK\x03\x04", "a zip archive", "Give ckpt the zip itself, or unpack it."),
    (rb"\x93NUMPY", "a NumPy array file, not one of DeepFaceLab's pickles", _CHECK_PATH),
    (_ONNX, "an ONNX export (.dfm), which cannot be trained", "Give the folder it was made from."),
    (rb"GGUF", "a GGUF file, as llama.cpp loads, which ckpt does not read", _GIVE_SOURCE),
    (rb"lmgg|fmgg|tjgg|algg", "a GGML file, the forerunner of GGUF, which ckpt does not read", _GIVE_SOURCE),
    (rb".{4}TFL3", "a TensorFlow Lite model, which ckpt does not read", _GIVE_SOURCE),
    (rb".{4}ORTM", "an ONNX Runtime .ort model, which ckpt does not read", _GIVE_SOURCE),
    (rb".{4}ET\d\d", "an ExecuTorch program, which ckpt does not read", _GIVE_SOURCE),
    (rb"[\x81-\x8f][\xa1-\xbf]\w", "a MessagePack file, as Flax writes, which ckpt does not read", _CHECK_PATH),
    (rb"\x1f\x8b\x08", "a gzip archive", _UNPACK),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _UNPACK),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK),
    (rb"\xfd7zXZ", "an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", _UNPACK),
    (rb".{100}[0-7 \0]{48}[0-7]{6}\0 ", "a tar archive", _UNPACK),  # a name, then numbers and a checksum in octal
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


def is_hdf5(source: Source) -> bool:
    return re.match(_HDF5, source.read(0, _HEAD_BYTES)) is not None


def is_onnx(source: Source) -> bool:
    return re.match(_ONNX, source.read(0, _HEAD_BYTES)) is not None and not is_safetensors(source)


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
    if _SAFETENSORS.match(head):  # it starts with a length, which may be any bytes
        return None
    return next(((kind, remedy) for pattern, kind, remedy in _MISTAKEN if re.match(pattern, head, re.DOTALL)), None)
