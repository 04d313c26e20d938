"""How a caller follows training: an `Observer` while it runs, and an `Outcome` at the end."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SaveScore:
    """How a save, or the state from which a run began, did on the held-out data.

    Attributes:
        iteration: The iteration that was scored.
        score: The score, as in `evaluate`. Lower is better.
        losses: The mean of each loss, by name.
        metrics: The mean of each metric, by name.
        is_best: Whether it beat every earlier score on this data, and so was kept as the best save.
    """

    iteration: int
    score: float
    losses: dict[str, float]
    metrics: dict[str, float]
    is_best: bool = False


class Observer:
    """Callbacks for `Session.train`. Subclass it and override any of them, to follow a run or to end it.

    All methods are called in the thread that trains, so a slow one slows training down.
    """

    def started(self, iteration: int, last: int | None, device: str) -> None:
        """Called once, before the first step.

        Args:
            iteration: The model's iteration before that step.
            last: The iteration at which training will end, or None if it continues until it is stopped.
            device: The devices in use, as text to show, such as "gpu:0, gpu:1".
        """

    def stepped(self, iteration: int, losses: Mapping[str, float]) -> None:
        """Called after each step.

        Args:
            iteration: The model's iteration after the step. It goes down again after a rollback.
            losses: The step's losses by name, each a mean over the batch.
        """

    def saved(self, iteration: int) -> None:
        """Called when a save is complete on disk.

        Args:
            iteration: The iteration that was saved. Saves run in the background, so training may be past it.
        """

    def scored(self, result: SaveScore) -> None:
        """Called with the score of the first state and of each save, if the session has held-out data.

        Args:
            result: The score, and whether it is the best so far.
        """

    def wants_stop(self) -> bool:
        """Called before each step.

        Returns:
            True to save and end the run. With several machines, that ends it on all of them.
        """
        return False


@dataclass(frozen=True)
class CollapseReport:
    """A collapse that lasted long enough to be confirmed.

    Attributes:
        iteration: The first iteration of the collapse.
        before: The loss before it.
        after: The loss after it.
        kept: The history id of the last good save, or None if the run's destination had no good save.
    """

    iteration: int
    before: float
    after: float
    kept: str | None


@dataclass(frozen=True)
class BestSave:
    """The save with the lowest score on the held-out data.

    Attributes:
        id: Its id in the history.
        iteration: Its iteration.
        score: Its score.
    """

    id: str
    iteration: int | None
    score: float


@dataclass(frozen=True)
class Outcome:
    """The result of `Session.train`.

    Attributes:
        path: Where the model is saved.
        steps: The number of steps trained, including any that a rollback undid.
        iteration: The model's iteration at the end. If a collapse ended training, that of the last good save.
        losses: The last step's losses by name. Empty if no step was trained.
        saves: The number of saves written. With several machines, only the chief saves.
        preview: The preview picture of the last save, if there is one.
        kept: The history id of the state from before the run, if a save replaced one.
        collapses: The collapses that were confirmed during the run, oldest first.
        engine: The engine: "tensorflow" or "torch".
        device: The devices, such as "gpu:0" or "gpu:0,1". None if there was nothing to do, so that none was set up.
        scores: With held-out data, the scores of the first state and of each save, oldest first.
        best: The best save on that data, which may be from an earlier run.
    """

    path: Path
    steps: int
    iteration: int
    losses: dict[str, float]
    saves: int = 0
    preview: Path | None = None
    kept: str | None = None
    collapses: tuple[CollapseReport, ...] = ()
    engine: str | None = None
    device: str | None = None
    scores: tuple[SaveScore, ...] = ()
    best: BestSave | None = None
