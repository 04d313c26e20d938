"""Logging a run's losses, learning rates, held-out scores and previews for TensorBoard."""

import logging
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckpttool.errors import InputError
from ckpttool.train.observer import SaveScore
from ckpttool.train.saver import SaveResult

_FLUSH_SECONDS = 10

log = logging.getLogger(__name__)


class TensorBoardLog:
    """A TensorBoard event file for a run that starts at `iteration`. TensorBoard's step is the model's iteration.

    TensorBoard hides the points after `iteration` that an earlier run logged but never saved.
    """

    def __init__(self, folder: Path, iteration: int) -> None:
        try:
            # SummaryWriter is unsuitable: on a full disk its thread dies, and later calls block forever.
            from tensorboardX.event_file_writer import EventsWriter
        except ImportError as error:
            raise InputError("--tensorboard needs more packages. Install ckpt with its `tensorboard` extra.") from error
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads files in name order. The counter orders those created in the same second.
            self._writer = EventsWriter(str(folder / "events"), f".{len(list(folder.iterdir())):06}")
        except OSError as error:
            raise InputError(f"{folder}: cannot be written ({error.strerror}). Give a folder for the logs.") from error
        self._folder, self._flushed, self._has_failed = folder, time.monotonic(), False
        self._write(iteration + 1, session_log={"status": "START"})

    def stepped(self, iteration: int, losses: Mapping[str, float], rates: Mapping[str, float]) -> None:
        self._write_scalars(iteration, {"loss": losses, "rate": rates})

    def scored(self, result: SaveScore) -> None:
        self._write_scalars(result.iteration, {"eval": {**result.losses, **result.metrics, "score": result.score}})

    def saved(self, saved: SaveResult) -> None:
        if picture := saved.preview.png:
            width, height = struct.unpack_from(">II", picture, 16)  # in the PNG's IHDR chunk
            image = {"width": width, "height": height, "encoded_image_string": picture}
            self._write(saved.iteration, summary={"value": [{"tag": "preview", "image": image}]})

    def close(self) -> None:
        with self._disable_on_error():
            self._writer.close()

    def _write_scalars(self, iteration: int, groups: Mapping[str, Mapping[str, float]]) -> None:
        values = [
            {"tag": f"{group}/{name}", "simple_value": value}
            for group in groups
            for name, value in groups[group].items()
        ]
        self._write(iteration, summary={"value": values})

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        if self._has_failed:
            return
        with self._disable_on_error():
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
            if time.monotonic() - self._flushed >= _FLUSH_SECONDS:
                self._writer.flush()
                self._flushed = time.monotonic()

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        """Turn a write error into one warning and stop logging, so that training continues."""
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                log.warning("%s: cannot be written (%s), so TensorBoard logging stops.", self._folder, error.strerror)
            self._has_failed = True
