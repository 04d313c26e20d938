"""What a page shows and steers: the `Subject` interface, and its form for a run of ckpt's own."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.families.family import PLAIN_VIEW, Family
from ckpttool.store import Entry
from ckpttool.train.control import RunControl, Status
from ckpttool.train.live_model import LiveModel
from ckpttool.train.live_previews import MAX_FACES, Picture
from ckpttool.train.loss_history import LossHistory, Mark

T = TypeVar("T")


@dataclass(frozen=True)
class Description:
    """What changes at most with a save.

    Attributes:
        name: The model's name.
        family: Its family, if known.
        options: Its options, by name.
        views: The headings of each preview's columns, by the preview's name, the default first.
            Empty if there is no preview.
        face_sets: How many different sets of faces a preview can show.
        no_preview: Why there is no preview, if there is none.
        is_watched: Whether another program trains it, so that ckpt cannot save it.
    """

    name: str
    family: str | None
    options: Mapping[str, Any]
    views: Mapping[str, Sequence[str]] = field(default_factory=dict)
    face_sets: int = 1
    no_preview: str | None = None
    is_watched: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, path: Path, **others: Any) -> Self:
        return cls(checkpoint.name or path.resolve().name, checkpoint.family, checkpoint.options, **others)


class Subject(Protocol):
    """A run, as the server's thread sees it. No method waits for the run. Those without a text are as in `RunControl`.

    A request that cannot be served raises a `CkptError`, or its future does.
    """

    description: Description

    def status(self) -> Status: ...

    def history(self) -> LossHistory: ...

    def marks(self) -> list[Mark]: ...

    def preview(self, view: str, faces: int) -> Future[Picture]:
        """Ask for a preview of the newest weights."""

    def last_preview(self, view: str, faces: int) -> Picture | None:
        """Return the newest such preview that is already drawn."""

    def saves(self) -> list[int]:
        """Return the iterations for which there is a `saved_preview`, in order."""

    def saved_preview(self, iteration: int) -> Future[Picture]:
        """Ask for the plain preview of a save."""

    def save(self) -> Future[int]: ...

    def snapshot(self, label: str | None) -> Future[Entry]: ...

    def stop(self) -> None: ...


class TrainedRun:
    """The `Subject` for the run of a `Session`, whose model is saved at `path`."""

    def __init__(self, control: RunControl, live: LiveModel, path: Path) -> None:
        self._live, self._saved = control.previews, control.saved_previews
        views = headings_by_view(live.model)
        no_preview = None if views else "This family draws no preview."
        self.description = Description.of(live.state, path, views=views, face_sets=MAX_FACES, no_preview=no_preview)
        self._control = control

    def status(self) -> Status:
        return self._control.status()

    def history(self) -> LossHistory:
        return self._control.history()

    def marks(self) -> list[Mark]:
        return self._control.marks()

    def preview(self, view: str, faces: int) -> Future[Picture]:
        return self._live.request(view, faces)

    def last_preview(self, view: str, faces: int) -> Picture | None:
        drawn, saved = self._live.newest(view, faces), self.status().saved_iteration
        if (view, faces) != (PLAIN_VIEW, 0) or saved is None or (drawn and drawn.iteration >= saved):
            return drawn
        return Picture(saved, png) if (png := self._saved.png(saved)) else drawn

    def saves(self) -> list[int]:
        return self._saved.iterations()

    def saved_preview(self, iteration: int) -> Future[Picture]:
        if (png := self._saved.png(iteration)) is None:
            raise no_saved_preview(iteration)
        return finished(Picture(iteration, png))

    def save(self) -> Future[int]:
        return self._control.save()

    def snapshot(self, label: str | None) -> Future[Entry]:
        return self._control.snapshot(label)

    def stop(self) -> None:
        self._control.stop()


def headings_by_view(model: Family) -> dict[str, Sequence[str]]:
    return {name: view.headings for name, view in model.preview_views().items()}


def no_saved_preview(iteration: int) -> InputError:
    return InputError(f"No preview is kept of iteration {iteration:,}.")


def finished(result: T) -> Future[T]:
    """Return a future that already has its result."""
    future: Future[T] = Future()
    future.set_result(result)
    return future
