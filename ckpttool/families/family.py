"""The `Family` base class, which describes a kind of model: its networks, its optimizers and their losses."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, TypeVar

from ckpttool.checkpoint import Checkpoint
from ckpttool.data.batches import Batch, FaceRecipe, MaskRecipe
from ckpttool.engines import Value
from ckpttool.errors import InputError
from ckpttool.families.training_options import TrainingOptions
from ckpttool.formats.leras.weights import is_optimizer_name
from ckpttool.nn import Module, Randomness, Saveable
from ckpttool.nn.convolutions import initialize_kernels_with
from ckpttool.optim import Optimizer, Rule
from ckpttool.tensor import Shape

Inputs: TypeAlias = Mapping[str, Value]
S = TypeVar("S", bound=Saveable)
T = TypeVar("T")

LOSS_NAMES = "loss_names"
"""The key in a checkpoint's `extras` under which a user's model stores the names of its losses."""
PLAIN_VIEW = "plain"
"""The name of the view that `Family.preview` draws."""


@dataclass(frozen=True)
class Objective:
    """The losses that one phase computes for a batch.

    Attributes:
        total: The loss to minimise, with one value per sample. The gradient is that of its sum, not its mean.
        reported: Losses or metrics to record, each with one value per sample. The keys are among the family's
            `loss_names`, and the mean of each goes into the loss history.
    """

    total: Value
    reported: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Phase:
    """One optimizer's step within an iteration. It sees the weights as updated by the earlier phases.

    The attributes are the arguments of `Family.add_phase`.
    """

    optimizer: Optimizer
    objective: Callable[[Inputs, Randomness], Objective]
    frozen: Collection[str] = ()


@dataclass(frozen=True)
class OnnxInterface:
    """What `ckpt export` records of a model.

    Attributes:
        inputs: The shape of each input by name, in order. None stands for the batch size.
        compute: A function from the inputs to the outputs by name, in order.
        opset: The version of ONNX's operators: 12 or 13.
        architecture: The name of the model's architecture, for the file's metadata.
    """

    inputs: Mapping[str, tuple[int | None, ...]]
    compute: Callable[[Inputs], Mapping[str, Value]]
    opset: int = 13
    architecture: str | None = None


@dataclass(frozen=True)
class PreviewView:
    """One way to show a model's outputs.

    Attributes:
        draw: A function like `Family.preview`.
        headings: The title of each column, if the picture is a grid of squares with a row for each sample.
    """

    draw: Callable[[Inputs], Value]
    headings: tuple[str, ...] = ()


class Family(ABC):
    """The base class for a kind of model. An instance is one model: its networks, optimizers and training phases.

    To define a family, subclass this class, set `inputs` and write `build`. Building only declares names and shapes,
    so it is fast and needs no engine. `ckpttool.load_model` returns an instance with its stored weights.
    docs/own-model.md has two complete examples.

    Args:
        options: The model's options, as an instance of `options_type`.

    Attributes:
        name: The family's name, in letters and digits. It is part of each file name. Defaults to the class's name.
        options_type: The subclass of `TrainingOptions` that declares the family's options.
        loss_names: The keys of all phases' `Objective.reported`, in the order of the loss history's columns.
        metric_names: Those of `loss_names` that are not losses, such as an accuracy. A rise in one of them is never
            reported as a collapse.
        inputs: For each array of a batch, the shape of one sample. The arrays arrive as float32.
        options: The model's options.
    """

    name: ClassVar[str]
    options_type: ClassVar[type[TrainingOptions]] = TrainingOptions
    loss_names: ClassVar[tuple[str, ...]] = ("loss",)
    metric_names: ClassVar[tuple[str, ...]] = ()
    inputs: Mapping[str, Shape]
    options: Any

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(self, options: TrainingOptions) -> None:
        self.options = options
        self.parts: dict[str, Saveable] = {}
        self.phases: list[Phase] = []
        self.build()

    @abstractmethod
    def build(self) -> None:
        """Declare the model. The constructor calls this once.

        Call `add` for each network, `add_optimizer` for each optimizer, and `add_phase` for each step of an iteration.
        """

    def add(self, holder: S, part: str | None = None) -> S:
        """Register a network as a part of the model, so that it is saved and loaded. Each part is one file.

        Args:
            holder: The network. It may also be an `Optimizer`, which the model's options then do not affect.
            part: The part's name, in letters, digits and underscores. Defaults to `holder.name`.

        Returns:
            `holder`.

        Raises:
            InputError: If the name is invalid or taken, or if a network is named `opt` or `NAME_opt`, which are
                reserved for optimizers.
        """
        part = part or holder.name or ""
        if not re.fullmatch(r"\w+", part, re.ASCII) or part.lower() in map(str.lower, self.parts):
            raise InputError(
                f"{self.name} has a part named {part!r}.", remedy="Give each its own name, of letters, digits and _."
            )
        if is_optimizer_name(part) and not isinstance(holder, Optimizer):  # `repair` would reset it if damaged
            raise InputError(
                f"{self.name} has a network named {part!r}.",
                remedy="Only an optimizer may be named `opt` or `NAME_opt`.",
            )
        holder.name = holder.name or part
        if isinstance(holder, Module) and self.options.conv_init:
            initialize_kernels_with(holder, self.options.conv_init)
        self.parts[part] = holder
        return holder

    def add_optimizer(
        self, name: str, *networks: Module, rule: str | Rule, part: str | None = None, **settings: Any
    ) -> Optimizer:
        """Create an optimizer and register it as a part of the model.

        Args:
            name: The optimizer's name.
            *networks: The networks whose weights it trains.
            rule: The update rule: a built-in rule's name, or a `Rule`. The model's `optimizer` option overrides it.
            part: The part's name. Defaults to `name`.
            **settings: Arguments for `Optimizer`, such as `lr`. The model's options override these too.

        Returns:
            The optimizer, to pass to `add_phase`.

        Raises:
            InputError: If the name, the rule or a setting is invalid.
        """
        weights = {key: weight for network in networks for key, weight in network.weights.items()}
        rule, settings = self.options.override_optimizer(rule, settings, weights)
        return self.add(Optimizer(rule, weights, name=name, **settings), part)

    def add_phase(
        self, optimizer: Optimizer, objective: Callable[[Inputs, Randomness], Objective], frozen: Collection[str] = ()
    ) -> None:
        """Add an optimizer step to every iteration. Phases run in the order in which they were added.

        Args:
            optimizer: An optimizer that is a part of this model.
            objective: A function that takes a batch and a `Randomness`, and returns the `Objective` to minimise.
                TensorFlow traces it once and PyTorch calls it at each step, so it must not branch on a tensor's values.
            frozen: The full names of weights that this phase does not update. They keep their optimizer slots.
        """
        self.phases.append(Phase(optimizer, objective, frozen))

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimizers, by part name."""
        return {name: part for name, part in self.parts.items() if isinstance(part, Optimizer)}

    @property
    def networks(self) -> dict[str, Saveable]:
        """The networks, by part name."""
        return {name: part for name, part in self.parts.items() if not isinstance(part, Optimizer)}

    def in_loss_order(self, losses: Mapping[str, T]) -> dict[str, T]:
        """Return what the phases reported in the order of `loss_names`, and refuse any other set of names."""
        if losses.keys() != set(self.loss_names):
            raise InputError(
                f"{self.name} reports the losses {tuple(losses)}, but its loss_names are {self.loss_names}."
            )
        return {name: losses[name] for name in self.loss_names}

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Return a context manager in which the model computes with the moving averages of its weights.

        Raises:
            InputError: If no optimizer keeps averages, which takes the setting `ema_decay`.
        """
        averaging = [optimizer for optimizer in self.optimizers.values() if optimizer.stages.ema_decay]
        if not averaging:
            raise InputError(
                f"This {self.name} model keeps no averaged weights.", remedy="Train it with --set ema_decay=0.999."
            )
        with ExitStack() as stack:
            for optimizer in averaging:
                stack.enter_context(optimizer.averaged())
            yield

    # Hooks that a user's family may override.

    def predict(self, inputs: Inputs) -> dict[str, Value]:
        """Run the model without training it. `ckpt export` records this method, and `inspect --graph` traces it.

        Args:
            inputs: A batch, with the keys of `self.inputs`.

        Returns:
            The outputs by name. By default there are none.
        """
        return {}

    def metrics(self, inputs: Inputs) -> dict[str, Value]:
        """Measure the model on held-out samples. `ckpt eval` reports the mean of each metric beside the losses.

        Args:
            inputs: A batch, with the keys of `self.inputs`.

        Returns:
            The metrics by name, each with one value per sample. By default there are none.
        """
        return {}

    def preview(self, inputs: Inputs) -> Value | None:
        """Draw the picture that is written with each save.

        Args:
            inputs: A batch of up to four samples.

        Returns:
            One grey or BGR picture with values in [0, 1]. By default None, for no picture.
        """
        return None

    def batch_number(self, iteration: int) -> int:
        """Choose the batch for an iteration. Override this to use a batch more than once, for example.

        Args:
            iteration: The iteration that is about to run.

        Returns:
            An index into the data's endless sequence of batches. By default, `iteration`.
        """
        return iteration

    def adjust_batch(self, batch: Batch, iteration: int) -> Batch:
        """Change a batch before the model trains on it.

        Args:
            batch: NumPy arrays, with the keys of `self.inputs`.
            iteration: The iteration that is about to run.

        Returns:
            The batch to train on. By default, `batch`.
        """
        return batch

    def restarted_parts(self, previous: Mapping[str, Any]) -> Collection[str] | None:
        """Decide whether a change of options restarts the training, as the end of pretraining does.

        A restart resets the iteration and clears the loss history.

        Args:
            previous: The values of the options before the change. `self.options` has the new ones.

        Returns:
            For a restart, the names of the parts to reinitialize, which may be empty. By default None, for no restart.
        """
        return None

    def notices(self, stored: Checkpoint) -> list[str]:
        """List the warnings to log when a model is created or loaded.

        Args:
            stored: The checkpoint that is being created or loaded.

        Returns:
            The text of each warning. By default there are none.
        """
        return []

    @classmethod
    def upgrade(cls, checkpoint: Checkpoint) -> Checkpoint:
        """Convert a checkpoint that an earlier version of the family saved, before the model is built from it.

        Args:
            checkpoint: The stored checkpoint, which may already be in the current form.

        Returns:
            A checkpoint with the current options, parts and keys. By default, `checkpoint`.

        Raises:
            InputError: If it cannot be converted.
        """
        return checkpoint

    @classmethod
    def may_be_deleted(cls, part: str) -> bool:
        """Tell whether users delete a network's file on purpose, to reinitialize it.

        Args:
            part: The network's part name.

        Returns:
            True if a missing file of this network is not an error. By default False.
        """
        return False

    # Hooks for the built-in families. They are not part of the public API.

    has_model_name: ClassVar[bool] = True
    """Whether the file names start with the name of the model, before that of the family."""

    @property
    def slots_on_host(self) -> bool:
        """Whether the optimizers' state stays in main memory when the networks are on a GPU."""
        return not self.options.values.get("models_opt_on_gpu", True)

    def face_recipe(self) -> FaceRecipe | MaskRecipe | None:
        """Return how to make batches from aligned faces, or None if the model does not train on faces."""
        return None

    def preview_views(self) -> dict[str, PreviewView]:
        """Return the views in which a run can be watched, by name. By default `preview`, if the family has one."""
        is_default = getattr(self.preview, "__func__", None) is Family.preview
        return {} if is_default else {PLAIN_VIEW: PreviewView(self.preview)}

    def onnx_interface(self) -> OnnxInterface:
        """Return what `ckpt export` records. By default, `predict` for a batch of any size."""
        return OnnxInterface({name: (None, *shape) for name, shape in self.inputs.items()}, self.predict)

    @classmethod
    def check_model_name(cls, name: str) -> None:
        """Raise an InputError if a model of this family cannot have this name."""
        if not name or re.search(r"[/\\:\x00-\x1f]", name):
            raise InputError(
                f"{name!r} cannot be part of a file name.", remedy="Choose a name without slashes or colons."
            )

    @classmethod
    def initial_extras(cls) -> dict[str, Any]:
        """Return the `extras` of a new model's checkpoint."""
        return {LOSS_NAMES: list(cls.loss_names)}
