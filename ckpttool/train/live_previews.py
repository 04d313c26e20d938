"""Previews on request, of a model in training and of its earlier saves."""

import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from ckpttool.data.batches import Batch
from ckpttool.errors import InputError, WorkError
from ckpttool.families.family import PLAIN_VIEW, Family
from ckpttool.store import Location, list_entries
from ckpttool.train.inference import run_model
from ckpttool.train.live_model import LiveModel
from ckpttool.train.preview import encode_preview, preview_samples
from ckpttool.train.requests import Requests

MAX_FACES = 1_000_000
"""The highest number by which other faces can be picked."""

# Training waits while a preview is drawn. These are the shares of the time that drawing may take: to bring a picture
# up to date, which a page keeps asking for, and to draw another view or other faces, which a person is waiting for.
_REFRESH_SHARE, _NEW_SHARE = 0.015, 0.25
_MAX_CACHED = 8
_MAX_SAVES, _MAX_SAVES_BYTES = 64, 64 << 20


@dataclass(frozen=True)
class Picture:
    """A preview as `png` bytes, and the `iteration` of the weights that drew it."""

    iteration: int
    png: bytes


class LivePreviews:
    """Draws previews between two steps, only when asked. Any thread may call `request` and `newest`.

    Attributes:
        views: The names of the family's views, the default first. Empty if the family draws no preview.
        requests: The view and the faces of each picture that is waiting to be drawn.
    """

    def __init__(self, model: Family) -> None:
        self.views = tuple(model.preview_views())
        self.requests: Requests[tuple[str, int], Picture] = Requests()
        self._pictures: dict[tuple[str, int], Picture] = {}
        self._batch: tuple[int, Batch] | None = None
        self._durations = deque([0.0, 0.0], maxlen=2)  # of the last two drawings
        self._drawn_at = 0.0
        self._failed: tuple[str, int] | None = None  # a page keeps asking for it, as for a picture to refresh

    def request(self, view: str = PLAIN_VIEW, faces: int = 0) -> Future[Picture]:
        """Ask for a preview of the current weights.

        Args:
            view: One of `views`.
            faces: Picks the samples. The same number gives the same ones, and 0 those of the saves' previews.

        Returns:
            The picture, once it is drawn. That is put off for as long as it takes to keep drawing from slowing training
            down, which on a CPU can be minutes, so show `newest` meanwhile. The future fails with a `WorkError` if
            drawing does, or if the run ends first.

        Raises:
            InputError: If there is no such view, or `faces` is out of range.
        """
        if view not in self.views:
            raise InputError(f"This model has no preview {view!r}. It has {', '.join(self.views) or 'none'}.")
        if not 0 <= faces <= MAX_FACES:
            raise InputError(f"Faces are picked by a number from 0 to {MAX_FACES:,}.")
        return self.requests.add((view, faces))

    def newest(self, view: str = PLAIN_VIEW, faces: int = 0) -> Picture | None:
        """Return the last picture that was drawn for such a request, if it is still kept. This draws nothing."""
        return self._pictures.get((view, faces))

    def forget_after(self, iteration: int) -> None:
        """In the thread that trains: drop the pictures of weights that a rollback has undone."""
        self._pictures = {key: each for key, each in self._pictures.items() if each.iteration <= iteration}

    def serve(self, live: LiveModel) -> None:
        """In the thread that trains: draw at most one waiting picture, if training has had its share of time."""
        if not self.requests:
            return
        tried = {*self._pictures, self._failed}
        key = min(self.requests.waiting(), key=tried.__contains__)
        share = _REFRESH_SHARE if key in tried else _NEW_SHARE
        # A drawing that was far slower than the one before included one-time work, or the process was suspended.
        before, last = self._durations
        if (started := time.monotonic()) < self._drawn_at + min(last, 2 * before) * (1 / share - 1):
            return
        future = self.requests.take(key)
        try:
            picture = Picture(live.iteration, self._draw(live, *key))
        except Exception as error:  # such as an unreadable face, or too little memory. It must not end the run
            self._failed = key
            future.set_exception(WorkError(f"The preview could not be drawn. {error}"))
        else:
            others = [item for item in self._pictures.items() if item[0] != key]
            self._pictures = dict([*others, (key, picture)][-_MAX_CACHED:])
            future.set_result(picture)
        self._drawn_at = time.monotonic()
        self._durations.append(self._drawn_at - started)

    def _draw(self, live: LiveModel, name: str, faces: int) -> bytes:
        if faces and (self._batch is None or self._batch[0] != faces):
            self._batch = faces, preview_samples(live.source.batch(faces))
        batch = self._batch[1] if faces and self._batch else live.preview_batch
        view = live.model.preview_views()[name]
        return encode_preview(run_model(live.model, live.placement, view.draw, batch), view.headings)


class SavedPreviews:
    """The previews of a model's saves, which all show the same faces. Any thread may use it.

    Those of this run are in memory, and are thinned out evenly as they become too many. Older ones are those that the
    entries of the history have anyway. So no further picture of anyone's face is stored.

    Attributes:
        location: The model whose history is read, once that is known.
    """

    def __init__(self, location: Location | None = None) -> None:
        self.location = location
        self._lock = threading.Lock()
        self._pictures: dict[int, bytes] = {}

    def iterations(self) -> list[int]:
        """Return the iterations that have a preview, in order. This reads the history's records from the disk."""
        return sorted({*self._pictures, *self._in_history()})

    def png(self, iteration: int) -> bytes | None:
        """Return the preview of the save of an iteration, or None if there is none."""
        if png := self._pictures.get(iteration):
            return png
        entry = self._in_history().get(iteration)
        return entry.read_preview() if entry else None

    def add(self, picture: Picture) -> None:
        """Keep the preview of the newest save. It replaces any of later iterations, which a rollback has undone."""
        with self._lock:
            kept = {iteration: png for iteration, png in self._pictures.items() if iteration < picture.iteration}
            kept[picture.iteration] = picture.png
            while len(kept) > 2 and (len(kept) > _MAX_SAVES or sum(map(len, kept.values())) > _MAX_SAVES_BYTES):
                order = list(kept)
                most_crowded = min(range(1, len(order) - 1), key=lambda n: order[n + 1] - order[n - 1])
                del kept[order[most_crowded]]
            self._pictures = kept

    def _in_history(self) -> dict[int, Location]:
        entries = reversed(list_entries(self.location)) if self.location else ()
        copies = {entry.iteration: entry.location for entry in entries if entry.location.preview_path.is_file()}
        return {iteration: copy for iteration, copy in copies.items() if iteration is not None}
