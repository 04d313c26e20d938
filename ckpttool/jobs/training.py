"""Training a stored model on."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, get_args

from ckpttool.data.order import Sampling
from ckpttool.errors import InputError, suggest
from ckpttool.families.registry import AnyFamily
from ckpttool.jobs.adapting import carried_over
from ckpttool.jobs.opening import find_source
from ckpttool.store.access import AnyPath
from ckpttool.store.destinations import training_destination
from ckpttool.store.location import Location
from ckpttool.store.references import refuse_entry
from ckpttool.store.site import PREVIEW
from ckpttool.store.writer import Writer, writing
from ckpttool.train.live_model import LiveModel
from ckpttool.train.loading import read_stored
from ckpttool.train.observer import Observer, Outcome
from ckpttool.train.placement import Placement
from ckpttool.train.precision import Precision
from ckpttool.train.restore import Restored, restore
from ckpttool.train.run import Run
from ckpttool.train.schedule import DEFAULT_SAVE_EVERY, SaveSchedule
from ckpttool.train.sources import batch_source

log = logging.getLogger(__name__)


class Session:
    """Loads a model with its optimizers and opens its data. Nothing on disk changes before `train`.

    The data is aligned faces (`src`, `dst`) or an `.npz` (`data`). `options` are set and later saved, and the
    parts in `reinit` start afresh with their slots. Each device takes its share of a batch in `accumulate` pieces.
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
        precision: Precision = "float32",
        accumulate: int = 1,
    ) -> None:
        if precision not in get_args(Precision):
            raise InputError(f"There is no precision {precision!r}. {suggest(precision, get_args(Precision))}")
        placement = Placement(device)
        self._path, self._location = Path(path), find_source(path, model)
        self._stamps = self._location.stamps()
        stored = read_stored(self._location, options, reinit)
        restored = restore(stored, self._location, options=options or {}, reinit=reinit, seed=seed, family=family)
        restored = _with_even_batch(restored, placement.replicas, accumulate)
        built, cluster = restored.model, placement.cluster
        in_order_from = None if shuffle else built.batch_number(restored.state.iteration or 0)
        sampling = Sampling(restored.seed, built.options.batch_size, in_order_from, cluster.rank, cluster.workers)
        source = batch_source(built, sampling, *(Path(each) if each else None for each in (src, dst, data)))
        self._live = LiveModel(self._location.path, restored, source, placement, precision, accumulate)
        self._is_unsaved = bool(options or reinit or seed is not None)

    @property
    def iteration(self) -> int:
        return self._live.iteration

    def dry_run(self) -> dict[str, float]:
        """The losses of the batch that the next step would get."""
        return self._live.evaluate()

    def preview(self) -> bytes | None:
        """A PNG picture of what the model makes of a few fixed samples, if its family draws one."""
        return self._live.preview()

    def train(
        self,
        *,
        steps: int | None = None,
        until: int | None = None,
        output: AnyPath | None = None,
        force: bool = False,
        save_every: int | timedelta = DEFAULT_SAVE_EVERY,
        keep: int = 2,
        background: bool = True,
        tensorboard: AnyPath | None = None,
        observer: Observer | None = None,
    ) -> Outcome:
        """Train `steps` more or up to iteration `until`, whichever comes first; with neither, up to `target_iter`.

        Saves in place or to `output`, in the `background` where memory allows. The history gets the state from
        before the run, and the run's last `keep` earlier saves.
        """
        live, first = self._live, self.iteration
        if live.is_torn:
            raise InputError(f"{self._path}: this session's last step broke off midway. Start a new one.")
        bounds = [bound for bound in (None if steps is None else first + steps, until) if bound is not None]
        last = min(bounds, default=live.model.options.target_iter or None)
        target = self._target(output)
        # Taking the lock finishes an interrupted save, which moves the files that the weights are yet to come from.
        # And workers that have met learn at once if the chief then refuses.
        if self._location.site.manifest.exists() or live.placement.cluster.workers > 1:
            _ = live.trainer
        with self._writing(target, overwrite=force or output is None, keep=keep) as writer:
            is_unsaved = self._is_unsaved or not target.site.is_same(self._location.site)
            drops_previews = carried_over(live.state, self._location, target).previews is None
            logs, schedule = Path(tensorboard) if tensorboard else None, SaveSchedule(save_every)
            run = Run(
                live, last, writer, schedule, observer or Observer(), is_unsaved, drops_previews, background, logs
            )
            if is_unsaved or last is None or first < last:
                self._is_unsaved = True
                run.train()
                self._is_unsaved = not target.site.is_same(self._location.site)
        outcome = Outcome(target.path, self.iteration - first, self.iteration, run.losses)
        if writer is None or not writer.saves:
            return outcome
        preview = target.site.path(PREVIEW)
        return replace(outcome, saves=writer.saves, preview=preview if preview.is_file() else None, kept=writer.kept)

    def _target(self, output: AnyPath | None) -> Location:
        refuse_entry(self._path if output is None else Path(output))
        if output is None:
            return self._location
        return training_destination(Path(output), self._live.state, self._location.format)

    @contextmanager
    def _writing(self, target: Location, *, overwrite: bool, keep: int) -> Iterator[Writer | None]:
        if not self._live.placement.cluster.is_chief:
            yield None
            return
        in_place = target.site.is_same(self._location.site)
        with writing(target, overwrite=overwrite, keep=True, recent=keep) as writer:
            if in_place and writer.stamps != self._stamps:
                raise InputError(f"{target.path}: the model changed while it was loaded. Close DeepFaceLab and retry.")
            try:
                yield writer
            finally:
                if in_place:
                    self._stamps = writer.stamps


def _with_even_batch(restored: Restored, replicas: int, pieces: int) -> Restored:
    """As in DeepFaceLab, each device gets the same number of samples, and the batch size is rewritten to match."""
    options = restored.model.options
    each = max(1, options.batch_size // replicas)
    if pieces < 1 or each % pieces:
        raise InputError(
            f"A device gets {each} samples of each batch, which --accumulate cannot cut into {pieces} equal pieces. "
            "Give a divisor, or --set another batch_size."
        )
    if each * replicas == options.batch_size:
        return restored
    log.warning("batch_size changes from %d to %d, to suit %d devices.", options.batch_size, each * replicas, replicas)
    options.values["batch_size"] = each * replicas
    state = replace(restored.state, options=restored.state.options | {"batch_size": each * replicas})
    return replace(restored, state=state)
