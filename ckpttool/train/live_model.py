"""A model in training: its weights, the rest of its checkpoint, its batches and its devices."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.data.batches import Batch, BatchSource
from ckpttool.engines.allocator import sparing_memory
from ckpttool.engines.placement import Placement
from ckpttool.errors import InputError, WorkError
from ckpttool.families.dfl.base import DflFamily
from ckpttool.models.loading import LoadedModel
from ckpttool.seeding import derive
from ckpttool.tensor import Array, in_memory
from ckpttool.text import some_of
from ckpttool.train.frozen_weights import FrozenModel, freeze_weights
from ckpttool.train.loss_history import LossHistory
from ckpttool.train.monitor import LossMonitor
from ckpttool.train.precision import SCALES_KEY, Precision, dtype_for
from ckpttool.train.preview import Preview, Previewer, preview_samples
from ckpttool.train.trainer import Setup, Trainer


class NonFiniteLossError(WorkError):
    """The loss turned NaN or infinite although the batch was finite."""


@dataclass(frozen=True)
class Capture:
    """A `checkpoint` to save, a function to `draw` its preview, and one to `release` it once the save has ended."""

    checkpoint: Checkpoint
    draw: Callable[[], Preview]
    release: Callable[[], None] = lambda: None


class LiveModel:
    """A model in training.

    Args:
        path: Where it was loaded from, for messages.
        loaded: The model with its weights, and the rest of its checkpoint.
        source: Its batches.
        placement: The devices that it trains on.
        precision: The precision in which it multiplies.
        pieces: The number of pieces into which each device splits its share of a batch.
        monitor: Receives the losses of each step.

    Attributes:
        model: The networks and optimizers, which hold the weights.
        state: The rest of the checkpoint. It lags behind training until `current_state` is called.
        is_unusable: Whether a step failed midway, so that the weights belong to no iteration, or the model collapsed.
            It must then be neither saved nor trained further.
    """

    def __init__(
        self,
        path: Path,
        loaded: LoadedModel,
        source: BatchSource,
        placement: Placement,
        precision: Precision,
        pieces: int,
        monitor: LossMonitor,
    ) -> None:
        self.model, self.state = loaded.model, _load_into_memory(loaded.state)
        self.source, self.placement, self.monitor = source, placement, monitor
        self._path, self.seed, self._precision, self._pieces = path, loaded.seed, precision, pieces
        self._new_losses, self._new_steps = self._loss_buffer(), 0
        self.is_unusable = False

    @property
    def iteration(self) -> int:
        return (self.state.iteration or 0) + self._new_steps

    @property
    def nbytes(self) -> int:
        return sum(holder.as_part(name).nbytes for name, holder in self.model.parts.items())

    @property
    def can_check_outputs(self) -> bool:
        """Whether ckpt can recognise a collapse in this family's previews."""
        return isinstance(self.model, DflFamily)

    @cached_property
    def trainer(self) -> Trainer:
        """The trainer. Its first use imports the engine, waits for the other workers and creates the variables."""
        dtype = dtype_for(self._precision, self.placement.devices)
        self._require_workers_agree(dtype)
        slots_on_host = self.model.slots_on_host and not self.placement.is_single_cpu
        setup = Setup(self.placement, self.seed, self._pieces, dtype, slots_on_host)
        scales = self.state.extras.get(SCALES_KEY)
        return Trainer(self.model, setup, scales if isinstance(scales, dict) else None)

    @cached_property
    def preview_batch(self) -> Batch:
        """The samples of every save's preview."""
        return preview_samples(self.source.batch(0))

    @cached_property
    def previewer(self) -> Previewer:
        return Previewer(self.placement.engine, self.model, self.preview_batch)

    def evaluate(self) -> dict[str, float]:
        """Return the losses of the next batch, without changing the model."""
        batch = self.source.batch(self.iteration)
        losses = self.trainer.evaluate(batch, self.iteration)
        self._require_finite(losses, batch)
        return losses

    def step(self, batch: Batch) -> dict[str, float]:
        """Train one iteration on `batch`, and return its losses."""
        self.is_unusable = True
        result = self.trainer.step(batch, self.iteration)
        self._require_finite(result.losses | result.objectives, batch)
        row = list(result.losses.values())
        if self._new_steps == len(self._new_losses):
            self._new_losses = np.concatenate([self._new_losses, np.empty_like(self._new_losses)])
        self._new_losses[self._new_steps] = row
        self._new_steps += 1
        self.monitor.add(row)
        self.is_unusable = False
        return result.losses

    def rates(self) -> dict[str, float]:
        """Return the learning rate of each optimizer's last step."""
        return {name: each.rate(max(int(each.iters.read()) - 1, 0)) for name, each in self.model.optimizers.items()}

    def current_state(self) -> Checkpoint:
        """Update `state` with the current iteration, loss history and training record, and return it."""
        state = self.state
        if self._new_steps:
            history = state.loss_history.extended(self._new_losses[: self._new_steps])
            state = replace(state, iteration=self.iteration, loss_history=history)
        self.state = self.monitor.record.stored_in(state)
        self._new_losses, self._new_steps = self._loss_buffer(), 0
        return self.state

    def loss_history(self) -> LossHistory:
        """Return the losses of every iteration so far, without copying them."""
        recent = self._new_losses[: self._new_steps]
        return LossHistory(self.model.loss_names, self.iteration, self.state.loss_history, recent)

    def preview(self) -> Preview:
        """Draw a preview of the current weights."""
        _ = self.trainer  # creates the variables on their devices
        with self.placement.failures_explained(), self.placement.on_first_device():
            weights = freeze_weights(self.placement.engine, self.model.networks.values())
            return self.previewer.draw(weights, self.current_state())

    def capture(self, *, frozen: bool) -> Capture:
        """Return a checkpoint to save, and a function that draws its preview.

        With `frozen`, both survive further training, but saving uses up the frozen weights, so draw the preview first.
        Without `frozen`, both read the live variables and must be used before the next step.
        """
        state = self.current_state()
        if scales := self.trainer.loss_scales:
            state = replace(state, extras=state.extras | {SCALES_KEY: scales})
        if not frozen:  # reads one weight at a time, because memory may be short
            return Capture(LoadedModel(self.model, state, self.seed).checkpoint(), self.preview)
        engine = self.placement.engine
        with self.placement.failures_explained():
            model = FrozenModel(engine, self.model)
        until_saved = ExitStack()
        if self.placement.is_single_cpu:
            until_saved.enter_context(sparing_memory())
            # Here the frozen values share the variables' memory, so an update would copy all that is not yet saved.
            # The save has the time of a forward and a backward pass to get ahead, which a fast disk makes enough.
            self.trainer.before_update = model.wait_until_mostly_read
        until_saved.callback(model.release)

        def draw_on_host() -> Preview:
            with engine.on_host():
                return self.previewer.draw(model.values, state)

        return Capture(state.with_parts([*model.parts(), *state.parts.values()]), draw_on_host, until_saved.close)

    def _loss_buffer(self) -> Array:
        """Return a new buffer for the losses that `state` lacks. Another thread may still be reading the old one."""
        return np.empty((256, len(self.model.loss_names)))

    def _require_workers_agree(self, dtype: str) -> None:
        """Refuse to train unless all workers have the same model and settings."""
        last_losses = self.state.loss_history.values[-1:].tobytes().hex()
        facts = (self.iteration, self.seed, last_losses, repr(self.state.options), self._pieces, dtype)
        if len(set(self.placement.gather(derive(self.placement.replicas, *facts)))) > 1:
            raise InputError(
                f"{self._path}: the workers differ in the model's iteration, seed or options, or in their flags. "
                "Give each the same model and the same command."
            )

    def _require_finite(self, losses: Mapping[str, float], batch: Batch) -> None:
        """Raise an error that suggests the likely cause if any loss is NaN or infinite."""
        if all(map(math.isfinite, losses.values())):
            return
        if arrays := [name for name, array in batch.items() if not np.isfinite(array).all()]:
            advice = f"The data holds NaN or infinity in {some_of(arrays)}; fix that."
        elif self._precision != "float32":
            advice = "Try --precision float32, or look for NaN with `ckpt verify`."
        else:
            advice = "Look for NaN with `ckpt verify`, or try --set clipnorm=1."
        raise (WorkError if arrays else NonFiniteLossError)(
            f"{self._path}: the loss is not finite at iteration {self.iteration + 1:,}, "
            f"so training stopped and the last save is intact. {advice}"
        )


def _load_into_memory(state: Checkpoint) -> Checkpoint:
    """Read every lazy tensor of `state` into memory, because a save may replace the files that they come from."""
    state = state.map(lambda _part, _key, tensor: in_memory(tensor))
    return replace(
        state, options=in_memory(state.options), previews=in_memory(state.previews), extras=in_memory(state.extras)
    )
