"""What a Hugging Face folder holds beside its weights: the files' names, `config.json` and `trainer_state.json`."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint, Table
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import MALFORMED, read_json, require_depth, require_options
from ckpttool.formats.signatures import require_content
from ckpttool.formats.source import Source

CONFIG = "config.json"
MODULES = "modules.json"
TRAINER_STATE = "trainer_state.json"
OPTIMIZER = "optimizer.pt"

MARKERS = (CONFIG, "adapter_config.json", TRAINER_STATE)
"""Any of these files shows that a folder is Hugging Face's."""

PYTORCH_STEMS = {
    "model": "pytorch_model",
    "adapter_model": "adapter_model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
}
"""The name of the weights in a `.bin` file, by their name as safetensors: for Transformers, PEFT and Diffusers."""

RESUME_FILES = re.compile(r"(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth")
"""What a Trainer needs only to train on."""

MODEL_FILES = re.compile(
    r"((adapter|generation|tokenizer|preprocessor|processor|video_preprocessor)_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|normalizer|modules|trainer_state)\.json"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|(vocab|merges)\.txt|chat_template\.jinja|training_args\.bin"
    rf"|{RESUME_FILES.pattern}"
)
"""The files that the libraries pick up by name. One that is left over from another model would be loaded too."""

WEIGHT_FILES = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|keras|msgpack|ot|onnx|onnx_data|gguf|tflite|mlmodel|npz|pb|distcp)"
    r"(\.index(\.\w+)?\.json)?",
    re.IGNORECASE | re.DOTALL,
)
"""Weights in any of the formats that a repository of the hub may offer, and the indexes of their shards."""

BLOBS, _SNAPSHOTS = "blobs", "snapshots"
"""The two halves of a repository in the hub's cache: files named by their hashes, and links to them by name."""

_DTYPE_KEYS = ("dtype", "torch_dtype")
_SHOWN_STATE = ("epoch", "max_steps", "best_metric", "best_model_checkpoint")

log = logging.getLogger(__name__)


def cached_repository(folder: Path) -> Path | None:
    """Return the repository in the hub's cache whose blobs or snapshots hold this folder, if there is one."""
    halves = (BLOBS, _SNAPSHOTS)
    repositories = (each.parent for each in (folder, *folder.parents) if each.name in halves)
    return next((each for each in repositories if all((each / half).is_dir() for half in halves)), None)


def config_with_dtype(source: Source, dtype: str) -> bytes:
    """Return the content of a `config.json` with `dtype` wherever it states the weights' type.

    A config that states none is returned as it is, since Transformers then goes by the weights.
    """
    with _parsing(source) as config:
        changed = _with_dtype(config, dtype)
    if config.get("quantization_config"):
        log.warning(
            "%s: the model is quantized, and a cast changes its scales too. It may no longer load.", source.path
        )
    return source.read(0, source.size) if changed == config else f"{json.dumps(changed, indent=2)}\n".encode()


def states_other_dtype(source: Source, dtype: str) -> bool:
    """Return whether a `config.json` would be wrong about weights of this type."""
    with _parsing(source) as config:
        return bool(_with_dtype(config, dtype) != config)


def _with_dtype(config: dict[str, Any], dtype: str, depth: int = 0) -> dict[str, Any]:
    require_depth(depth)
    changed: dict[str, Any] = {}
    for key, value in config.items():
        # A model of several networks has a config for each, such as "text_config" or "encoder".
        is_network = isinstance(value, dict) and ("model_type" in value or key.endswith("_config"))
        if is_network and key != "quantization_config":
            changed[key] = _with_dtype(value, dtype, depth + 1)
        elif key in _DTYPE_KEYS and isinstance(value, str):
            changed[key] = dtype
    return config | changed


def module_folders(source: Source) -> set[str]:
    """Return the subfolders that Sentence Transformers loads, by its `modules.json`."""
    with _parsing(source) as modules:
        return {module["path"].partition("/")[0] for module in modules}


def read_trainer_state(source: Source) -> Checkpoint:
    """Read a Trainer's iteration and losses into a checkpoint without parts.

    Its options are the epoch, the last step, the best metric, and the name of the best checkpoint's folder.
    """
    with _parsing(source) as state:
        step = _step(state["global_step"])
        options = {key: state[key] for key in _SHOWN_STATE if state.get(key) is not None}
        if best := options.get("best_model_checkpoint"):
            options["best_model_checkpoint"] = PureWindowsPath(best).name  # the run may have moved, from any system
        require_options(options)
        return Checkpoint({}, iteration=step, options=options, loss_history=_losses(state.get("log_history"), step))


def _losses(log_history: Any, last_step: int) -> Table:
    """Return a loss for each step. A Trainer logs the mean since its last log, which stands for each of those steps."""
    entries = (entry for entry in log_history or () if "loss" in entry and "step" in entry)
    logged = {_step(entry["step"]): np.nan if entry["loss"] is None else float(entry["loss"]) for entry in entries}
    steps = sorted(step for step in logged if 0 < step <= last_step)
    if not steps:
        return Table()
    # The steps since the last log repeat it, so that the last row is that of the checkpoint's own step.
    edges = np.array([0, *steps[:-1], last_step]).clip(last_step - limits.TRAINER_STEPS)
    return Table(np.repeat([logged[step] for step in steps], np.diff(edges))[:, None])


def _step(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("a step is not a whole number")
    return value


@contextmanager
def _parsing(source: Source) -> Iterator[Any]:
    """Yield a JSON file's content, and turn the errors from an unexpected structure into a `DamageError`."""
    require_content(source)
    try:
        yield read_json(source)
    except MALFORMED as error:
        reason = str(error) if isinstance(error, ValueError) else "an entry is missing or of the wrong type"
        cause = f"the file is damaged ({reason})"
        raise DamageError(source.path, DamageCode.MALFORMED, cause, "Copy or download it again.") from error
