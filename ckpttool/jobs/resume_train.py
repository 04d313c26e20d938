"""`ckpt resume-train`: loading a stored model with its data, and continuing its training."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from ckpttool.data.batches import Sampling
from ckpttool.engines import TensorFlowOnlyError, is_installed, load_engine, use_engine
from ckpttool.engines.choice import choose_engine, requested_name
from ckpttool.engines.devices import DeviceRequest
from ckpttool.errors import InputError
from ckpttool.families.family import Family
from ckpttool.families.registry import AnyFamily
from ckpttool.jobs.opening import find_source
from ckpttool.jobs.saving import carried_over
from ckpttool.models.loading import LoadedModel, load_weights, read_for_loading
from ckpttool.models.portability import tensorflow_use_explained, trace_training
from ckpttool.options import exact_choice, integer, validate
from ckpttool.store import (
    AnyPath,
    Location,
    Writer,
    answering_requests,
    open_writer,
    refuse_entry,
    training_destination,
)
from ckpttool.train.batches import batch_source, data_digest
from ckpttool.train.best_save import SaveScorer
from ckpttool.train.control import RunControl
from ckpttool.train.guard import OnCollapse
from ckpttool.train.last_data import last_data, remember_data, state_digest
from ckpttool.train.live_model import LiveModel
from ckpttool.train.monitor import LossMonitor
from ckpttool.train.observer import Observer, Outcome
from ckpttool.train.precision import Precision
from ckpttool.train.rollback import CollapseError, RollbackLoop
from ckpttool.train.run import Run
from ckpttool.train.saver import DEFAULT_SAVE_EVERY, Saver, SaveSettings
from ckpttool.verification.collapse import conditions_digest
from ckpttool.web.subject import TrainedRun

if TYPE_CHECKING:
    from ckpttool.web.server import PageServer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Start:
    """Where to load the model from, and the changes to make to it before training."""

    location: Location
    options: Mapping[str, Any] = field(default_factory=dict)
    reinit: Collection[str] = ()


class Session:
    """A stored model, loaded with its optimizers and its data and ready to train.

    Nothing on disk changes until `train` is called. The data is either aligned faces (`src` and `dst`) or ready
    arrays (`data`). With neither, it is that of the model's last run on this machine, and a warning says so.

    Args:
        path: The model: a DeepFaceLab folder, a safetensors file, or a history entry as PATH@REF.
        model: Which model to load, as "name" or "name_FAMILY", if the folder holds several.
        family: The class of a model of your own, or its name as "MODULE:CLASS".
        src: The aligned src faces: a folder of JPGs, a faceset.pak or a faceset.zip.
        dst: The aligned dst faces, likewise.
        data: An .npz file with one array for each of the family's inputs, used instead of faces.
        shuffle: Whether to draw the samples at random. If False, they are taken in order from the first.
        options: Options to change. They are saved with the model.
        reinit: The names of parts to initialise afresh, along with their optimizer slots.
        seed: A new seed for every random draw. It is saved with the model. By default, the stored one is used.
        device: "auto" (the first GPU, or else the CPU), "cpu", "gpu", or numbered devices such as "gpu:0,1".
        precision: The dtype in which layers multiply: "float32", "bfloat16", "float16", or "mixed" for bfloat16
            where the devices have it and float16 elsewhere. Weights stay float32.
        accumulate: The number of pieces into which each device splits its share of a batch, to use less memory.
        engine: "tensorflow", "torch", or "auto" for the one that sees a GPU, and TensorFlow if both or neither do.
            "auto" also takes TensorFlow for a model that cannot run on PyTorch. By default, the value of the variable
            CKPT_ENGINE, or else "auto".
        eval_src: Held-out src faces. Each save is then scored as by `evaluate`, and the best one is kept in the
            history under the label "best". Scoring does not change the training.
        eval_dst: Held-out dst faces, likewise.
        eval_data: Held-out arrays, used instead of faces.
        eval_samples: Score on only this many samples, or faces of each side. By default all.

    Raises:
        InputError: The model or the data cannot be used, or an argument is invalid.
        DamageError: A file of the model or the data is damaged. This is a kind of `InputError`.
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
        engine: str | None = None,
        eval_src: AnyPath | None = None,
        eval_dst: AnyPath | None = None,
        eval_data: AnyPath | None = None,
        eval_samples: int | None = None,
    ) -> None:
        validate("precision", precision, exact_choice(get_args(Precision)))
        request = DeviceRequest.parse(device)
        self._placement = choose_engine(engine, request).placement(request)
        self._precision, self._accumulate = precision, accumulate
        self._family, self._shuffle = family, shuffle
        self._data = [Path(each) if each else None for each in (src, dst, data)]
        self._path, self._location = Path(path), find_source(path, model)
        self._stamps = self._location.stamps()
        self._start = _Start(self._location, options or {}, reinit)
        self._may_change_engine = requested_name(engine) == "auto" and is_installed("tensorflow")
        try:
            self._live = self._load(self._start, seed)
        except TensorFlowOnlyError as error:
            if not self._may_change_engine:
                raise
            log.warning("Training with TensorFlow, although only PyTorch sees the GPU: the model uses %s.", error.name)
            self._placement = load_engine("tensorflow").placement(request)
            self._live = self._load(self._start, seed)
        self._is_unsaved = bool(options or reinit or seed is not None)
        self._scorer = self._open_scorer(eval_src, eval_dst, eval_data, eval_samples)
        self.control = RunControl(self._live)  # for ckpt's own commands. It is not part of the public API

    @property
    def iteration(self) -> int:
        """The model's current iteration: the stored one, plus the steps trained since."""
        return self._live.iteration

    @property
    def workers(self) -> int:
        """The number of processes that train this model together."""
        return self._placement.cluster.workers

    @property
    def engine(self) -> str:
        """The engine that computes: "tensorflow" or "torch"."""
        return self._placement.engine.name

    @property
    def device(self) -> str:
        """The devices of this process, as a value of the argument `device`. Reading this sets them up."""
        first, *others = (device.name for device in self._placement.devices)
        return ",".join([first, *(name.partition(":")[2] for name in others)])

    def dry_run(self) -> dict[str, float]:
        """Compute the losses of the next batch, without changing the model.

        Returns:
            The losses by name, each a mean over the batch.

        Raises:
            InputError: The device is not available, or the batch cannot be read.
            WorkError: A loss is not finite, or the device ran out of memory.
        """
        return self._live.evaluate()

    def preview(self) -> bytes | None:
        """Draw the model's outputs for a few fixed samples.

        Returns:
            The bytes of a PNG picture, or None if the family draws no preview.

        Raises:
            InputError: The device is not available, or the samples cannot be read.
        """
        return self._live.preview().png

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
        on_collapse: OnCollapse | None = None,
        server: "PageServer | None" = None,
    ) -> Outcome:
        """Train the model, saving it at intervals and at the end.

        Training ends after `steps` or at `until`, whichever comes first. With neither, it ends at the model's
        `target_iter`, or runs until it is stopped if there is none. The state from before the run is kept in the
        model's history. Ctrl-C raises `KeyboardInterrupt` without a save, so end a run early through
        `Observer.wants_stop`. The option `batch_size` may be changed to suit the number of devices.

        It can be called again, unless a step failed midway or a collapse ended training.

        Args:
            steps: The number of iterations to train.
            until: The iteration at which to end.
            output: Where to save. By default, where the model was loaded from. Required if that was `PATH@REF`.
            force: Whether to replace a model that already exists at `output`.
            save_every: The number of steps, or the time, between saves.
            keep: How many of this run's earlier saves to keep in the history.
            background: Whether training continues during a save, if there is memory for a copy of the model.
            tensorboard: A folder in which to log losses, learning rates and previews for TensorBoard.
            observer: Is told of each step and save, and can end the run.
            on_collapse: What to do when a collapse lasts. "stop" restores the last good save and raises `WorkError`,
                "rollback" restores it and trains again with other batches, and "continue" only keeps it in the
                history. The default is "stop" for DeepFaceLab's families, and "continue" for your own.
            server: Shows the run on its page, whose buttons can save, take a snapshot and stop.

        Returns:
            How far training got, and what was saved.

        Raises:
            InputError: The run was refused, and nothing has changed.
            WorkError: A step or a save failed, or a collapse ended training. The last good save is intact.
        """
        first = self.iteration
        if self._live.is_unusable:
            raise InputError(f"{self._path}: this session's last step broke off midway or collapsed. Start a new one.")
        on_collapse = self._collapse_policy(on_collapse)
        bounds = [bound for bound in (None if steps is None else first + steps, until) if bound is not None]
        last = min(bounds, default=self._live.model.options.target_iter or None)
        target = self._destination(output)
        # Two cases need the trainer before the lock. Taking the lock finishes an interrupted save, which moves the
        # files that the weights are read from. And workers that are connected find out at once if the chief refuses.
        if self._location.prefix.manifest.exists() or self._placement.cluster.workers > 1:
            _ = self._live.trainer
        with ExitStack() as stack:
            writer = stack.enter_context(self._open_writer(target, overwrite=force or output is None, keep=keep))
            started_here = target.prefix.is_same(self._start.location.prefix)
            settings = SaveSettings(
                every=save_every,
                background=background,
                keeps_earlier=keep > 0,
                drops_previews=carried_over(self._live.state, self._location, target).previews is None,
                is_unsaved=self._is_unsaved or not self._was_loaded_from(target),
                started_here=started_here,
                has_first_weights=started_here and not self._start.reinit,
                on_collapse=on_collapse,
                scorer=self._scorer,
            )
            control, board = self.control, Path(tensorboard) if tensorboard else None
            stack.enter_context(control.running(first, last, target if writer else None, is_saved=started_here))
            if writer:
                stack.enter_context(answering_requests(target, control.snapshot))
            digests = [self._stored_digest, self._live.monitor.record.segments[-1].conditions]
            remember_data(target, self._data, digests, replace=True)
            remember_data(self._location, self._data, digests, replace=False)  # `output` leaves that model as it is
            if server:
                server.show(TrainedRun(control, self._live, target.path))

            def new_run() -> Run:
                saver = Saver(self._live, writer, settings, control) if writer else None
                return Run(self._live, last, saver, observer or Observer(), control, board)

            outcome, failure = Outcome(target.path, 0, first, {}, engine=self.engine), None
            if settings.is_unsaved or last is None or first < last:
                self._is_unsaved = True  # stays so if training raises
                outcome, failure = RollbackLoop(new_run, self._reload, self._location, self._path).train(outcome)
                outcome = replace(outcome, device=self.device)
                self._is_unsaved = not self._was_loaded_from(target)
        if writer and writer.saves:
            self._start, preview = _Start(target), target.preview_path
            preview_path = preview if preview.is_file() else None
            outcome = replace(outcome, saves=writer.saves, preview=preview_path, kept=writer.kept)
        if writer and self._scorer:
            outcome = replace(outcome, best=self._scorer.best(target))
        if failure:
            self._live.is_unusable = True
            if best := outcome.best:
                failure += (
                    f" The save with the best held-out score, of iteration {best.iteration or 0:,}, is {best.id}."
                )
            control.update(state="failed", error=f"{target.path}: {failure}")
            raise CollapseError(f"{target.path}: {failure}", outcome)
        return outcome

    def _load(self, start: _Start, seed: int | None) -> LiveModel:
        """Load the model with the changes in `start`, and open its data."""
        location, options, reinit, placement = start.location, start.options, start.reinit, self._placement
        stored = read_for_loading(location, options, reinit)
        self._stored_digest = state_digest(stored)
        if not any(self._data):
            self._data = last_data(location, stored)
        with use_engine(placement.engine), tensorflow_use_explained():
            loaded = load_weights(stored, location, options=options, reinit=reinit, seed=seed, family=self._family)
            if self.engine != "tensorflow":
                self._require_portable(loaded.model)
        loaded = _with_even_batch(loaded, placement.replicas, self._accumulate)
        built, state, cluster = loaded.model, loaded.state, placement.cluster
        in_order_from = None if self._shuffle else built.batch_number(state.iteration or 0)
        sampling = Sampling(loaded.seed, built.options.batch_size, in_order_from, cluster.rank, cluster.workers)
        source = batch_source(built, sampling, *self._data)
        conditions = conditions_digest(state.options, data_digest(self._data))
        restarts = any(part in built.networks for part in reinit)
        monitor = LossMonitor(built, state, conditions, restarts=restarts)
        return LiveModel(location.path, loaded, source, placement, self._precision, self._accumulate, monitor)

    def _open_scorer(
        self, src: AnyPath | None, dst: AnyPath | None, data: AnyPath | None, count: int | None
    ) -> SaveScorer | None:
        """Open the held-out data, if there is any. Only the chief saves, so only it scores."""
        if count is not None:
            validate("eval_samples", count, integer(1))
        if not ((src or dst or data or count) and self._placement.cluster.is_chief):
            return None
        src, dst, data = (Path(each) if each else None for each in (src, dst, data))
        return SaveScorer(self._live.model, src, dst, data, count)

    def _require_portable(self, model: Family) -> None:
        """Raise a `TensorFlowOnlyError` if the model uses TensorFlow, or fails on PyTorch and may change engine."""
        try:
            trace_training(model)
        except TensorFlowOnlyError:
            raise
        except Exception as error:  # such as `x.shape.as_list()`. If the engine stays, the first step reports it
            if self._may_change_engine:
                raise TensorFlowOnlyError(f"code that fails on PyTorch ({type(error).__name__}: {error})") from error

    def _reload(self, save: Location | None, seed: int) -> None:
        """Load the model again for a rollback: from `save`, or else as it was when this run began."""
        preview_batch = self._live.preview_batch
        self._live = self._load(self._start if save is None else _Start(save), seed)
        self._live.preview_batch = preview_batch  # the new seed would pick other faces than the earlier saves show

    def _collapse_policy(self, on_collapse: OnCollapse | None) -> OnCollapse:
        """Check the caller's choice, or return the family's default."""
        if on_collapse is not None:
            validate("on_collapse", on_collapse, exact_choice(get_args(OnCollapse)))
        if on_collapse == "rollback" and self._placement.cluster.workers > 1:
            raise InputError("A rollback needs the chief's saves, which other machines lack. Use --on-collapse stop.")
        return on_collapse or ("stop" if self._live.can_check_outputs else "continue")

    def _was_loaded_from(self, target: Location) -> bool:
        return target.prefix.is_same(self._location.prefix)

    def _destination(self, output: AnyPath | None) -> Location:
        refuse_entry(self._path if output is None else Path(output))
        if output is None:
            return self._location
        return training_destination(output, self._live.state, self._location.format)

    @contextmanager
    def _open_writer(self, target: Location, *, overwrite: bool, keep: int) -> Iterator[Writer | None]:
        """Lock `target` and yield its writer. Yield None on a worker other than the chief, which saves nothing."""
        if not self._live.placement.cluster.is_chief:
            yield None
            return
        replaces_source = self._was_loaded_from(target)
        # Even with keep=0, one earlier save is kept until the next has proved healthy.
        with open_writer(target, overwrite=overwrite, keep=True, recent=max(keep, 1)) as writer:
            if replaces_source and writer.stamps != self._stamps:
                raise InputError(f"{target.path}: the model changed while it was loaded. Close DeepFaceLab and retry.")
            try:
                yield writer
                # If a collapse went back to the state from before the run, the earlier save is all that it has left.
                if not (keep or writer.copy_of_original):
                    writer.drop_saves()
            finally:
                if replaces_source:
                    self._stamps = writer.stamps


def _with_even_batch(loaded: LoadedModel, replicas: int, pieces: int) -> LoadedModel:
    """Adjust the batch size so that every device gets the same number of samples, as DeepFaceLab does."""
    options = loaded.model.options
    each = max(1, options.batch_size // replicas)
    if pieces < 1 or each % pieces:
        raise InputError(
            f"A device gets {each} samples of each batch, which --accumulate cannot cut into {pieces} equal pieces. "
            "Give a divisor, or --set another batch_size."
        )
    if each * replicas == options.batch_size:
        return loaded
    log.warning("batch_size changes from %d to %d, to suit %d devices.", options.batch_size, each * replicas, replicas)
    options.values["batch_size"] = each * replicas
    state = replace(loaded.state, options=loaded.state.options | {"batch_size": each * replicas})
    return replace(loaded, state=state)
