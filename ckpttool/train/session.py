"""A model that is loaded to be trained on, and the training loop."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.data.batches import Batch, prefetch
from ckpttool.data.order import Sampling
from ckpttool.errors import InputError, WorkError
from ckpttool.families.registry import AnyFamily
from ckpttool.store.access import AnyPath
from ckpttool.store.locate import destination, find
from ckpttool.store.location import Location
from ckpttool.store.writer import Writer, writing
from ckpttool.tensor import in_memory
from ckpttool.text import some_of
from ckpttool.train.devices import choose_device
from ckpttool.train.loading import read_stored
from ckpttool.train.preview import PREVIEW_NAME, as_png, preview_batch
from ckpttool.train.restore import restore
from ckpttool.train.schedule import DEFAULT_SAVE_EVERY, SaveSchedule
from ckpttool.train.sources import batch_source
from ckpttool.train.trainer import Trainer


class Observer:
    """Subclass this to follow a run, or to end it."""

    def started(self, iteration: int, last: int | None, device: str) -> None: ...

    def stepped(self, iteration: int, losses: Mapping[str, float]) -> None: ...

    def saved(self, iteration: int) -> None: ...

    def wants_stop(self) -> bool:
        """Asked before each step. True saves and ends the run."""
        return False


@dataclass(frozen=True)
class Outcome:
    path: Path
    steps: int
    iteration: int
    saves: int
    preview: Path | None
    kept: Path | None
    """Where the state from before the run has gone."""


class Session:
    """Loads a model with its optimizers and opens its data. Nothing on disk changes before `train`.

    The data is aligned faces (`src`, `dst`) or an `.npz` (`data`). `options` are set and later saved, and the
    parts in `reinit` start afresh with their slots.
    """

    def __init__(
        self,
        path: AnyPath,
        *,
        model: str | None = None,
        family: AnyFamily | None = None,
        src: AnyPath | None = None,
        dst: AnyPath | None = None,
        data: AnyPath | None = None,
        shuffle: bool = True,
        options: Mapping[str, Any] | None = None,
        reinit: Collection[str] = (),
        seed: int | None = None,
        device: str = "auto",
    ) -> None:
        self._location = find(Path(path), model)
        self._stamps = self._location.stamps()
        stored = read_stored(self._location, options, reinit)
        restored = restore(stored, self._location, options=options or {}, reinit=reinit, seed=seed, family=family)
        self._model, self._state, self._seed = restored.model, _detached(restored.state), restored.seed
        self._new_losses: list[list[float]] = []
        self._is_unsaved = bool(options or reinit or seed is not None)
        self._device = device
        in_order_from = None if shuffle else self._model.batch_number(self.iteration)
        sampling = Sampling(self._seed, self._model.options.batch_size, in_order_from)
        self._source = batch_source(self._model, sampling, *(Path(each) if each else None for each in (src, dst, data)))

    @property
    def iteration(self) -> int:
        return (self._state.iteration or 0) + len(self._new_losses)

    def dry_run(self) -> dict[str, float]:
        """The losses of the batch that the next step would get."""
        batch = self._source.batch(self.iteration)
        losses = self._trainer.evaluate(batch, self.iteration)
        self._require_finite(losses, batch)
        return losses

    def preview(self) -> bytes | None:
        """A PNG picture of what the model makes of a few fixed samples, if its family draws one."""
        picture = self._trainer.preview(self._preview_batch)
        return None if picture is None else as_png(picture)

    def train(
        self,
        *,
        steps: int | None = None,
        until: int | None = None,
        output: AnyPath | None = None,
        force: bool = False,
        save_every: int | timedelta = DEFAULT_SAVE_EVERY,
        observer: Observer | None = None,
    ) -> Outcome:
        """Train `steps` more or up to iteration `until`, whichever comes first; with neither, up to `target_iter`.

        Saves in place, having kept the state from before, or to `output`.
        """
        first = self.iteration
        bounds = [bound for bound in (None if steps is None else first + steps, until) if bound is not None]
        last = min(bounds, default=self._model.options.target_iter or None)
        target = self._location if output is None else self._output(Path(output))
        in_place = target.site.is_same(self._location.site)
        with writing(target, overwrite=force or output is None, keep=True) as writer:
            if in_place and writer.stamps != self._stamps:
                raise InputError(f"{target.path}: the model changed while it was loaded. Close DeepFaceLab and retry.")
            self._is_unsaved |= not in_place
            if self._is_unsaved or last is None or first < last:
                self._loop(writer, last, SaveSchedule(save_every), observer or Observer())
        preview = target.site.sidecar / PREVIEW_NAME
        shown = preview if writer.saves and preview.is_file() else None
        return Outcome(target.path, self.iteration - first, self.iteration, writer.saves, shown, writer.kept)

    @cached_property
    def _trainer(self) -> Trainer:
        return Trainer(self._model, self._seed, choose_device(self._device))

    @cached_property
    def _preview_batch(self) -> Batch:
        return preview_batch(self._source)

    def _output(self, path: Path) -> Location:
        return destination(path, self._state, "safetensors" if self._location.format == "safetensors" else None)

    def _loop(self, writer: Writer, last: int | None, schedule: SaveSchedule, observer: Observer) -> None:
        first = self.iteration
        _ = self._preview_batch  # now, so that a face that turns unreadable later cannot stand in the way of a save
        observer.started(first, last, self._trainer.device)
        try:
            with prefetch(self._source, first) as batches:
                while (last is None or self.iteration < last) and not observer.wants_stop():
                    losses = self._step(next(batches))
                    observer.stepped(self.iteration, losses)
                    schedule.count_step()
                    if schedule.is_due:
                        self._save(writer, observer)
                        schedule.restart()
        except (InputError, OSError) as error:
            # The data or the terminal failed between two steps. The model is sound, so its progress is saved.
            if self.iteration == first:
                raise
            self._save(writer, Observer())
            raise WorkError(f"{error} Training stopped at iteration {self.iteration:,}, which is saved.") from error
        self._save(writer, observer)

    def _step(self, batch: Batch) -> dict[str, float]:
        result = self._trainer.step(batch, self.iteration)
        self._require_finite(result.losses | result.objectives, batch)
        self._new_losses.append(list(result.losses.values()))
        self._is_unsaved = True
        return result.losses

    def _require_finite(self, losses: Mapping[str, float], batch: Batch) -> None:
        if all(map(math.isfinite, losses.values())):
            return
        arrays = [name for name, array in batch.items() if not np.isfinite(array).all()]
        advice = (
            f"The data holds NaN or infinity in {some_of(arrays)}; fix that."
            if arrays
            else "Look for NaN with `ckpt inspect --stats`, or try --set clipgrad=true."
        )
        raise WorkError(
            f"{self._location.path}: the loss is not finite at iteration {self.iteration:,}, "
            f"so training stopped and the last save is intact. {advice}"
        )

    def _save(self, writer: Writer, observer: Observer) -> None:
        if not self._is_unsaved:
            return
        history = self._state.loss_history.extended(self._new_losses)
        self._state, self._new_losses = replace(self._state, iteration=self.iteration, loss_history=history), []
        picture = self.preview()
        writer.save(self._checkpoint(writer.location), {PREVIEW_NAME: picture} if picture else {}, finite_only=True)
        if writer.site.is_same(self._location.site):
            self._stamps = writer.stamps
        self._is_unsaved = False
        observer.saved(self.iteration)

    def _checkpoint(self, target: Location) -> Checkpoint:
        live = [holder.as_part(name) for name, holder in self._model.parts.items()]
        checkpoint = self._state.with_parts([*live, *self._state.parts.values()])
        # As in `convert`: training pictures do not slip into a file that is made to be shared.
        is_export = target.format == "safetensors" and self._location.format != "safetensors"
        return replace(checkpoint, previews=None) if is_export else checkpoint


def _detached(state: Checkpoint) -> Checkpoint:
    """Saving in place replaces the files from which lazy tensors would be read."""
    state = state.map(lambda _part, _key, tensor: in_memory(tensor))
    return replace(
        state, options=in_memory(state.options), previews=in_memory(state.previews), extras=in_memory(state.extras)
    )
