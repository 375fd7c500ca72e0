"""What a remedy says about itself. The search goes by these traits, and knows no remedy by name."""

from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from dlprof_jupyter.base.errors import DlprofWarning
from dlprof_jupyter.optimization.changes import Changes
from dlprof_jupyter.optimization.equivalence import EXACT, Tolerance
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.optimization.survey import Survey
from dlprof_jupyter.optimization.work_shares import Shares

_Found = TypeVar("_Found")


class NotApplicable(Exception):
    """Why a remedy has nothing to work on."""


class RemedyGaveUp(DlprofWarning):
    """The original code runs instead. In a trial, that counts as a failure."""


class Stage(Enum):
    """What a remedy acts on. Stages are tried in this order, with STEP and LAYERS as one."""

    PROCESS = auto()
    GRADIENTS = auto()
    """Which gradients are computed. The step is surveyed again after these."""
    ENGINE = auto()
    """Calls of inference, which may leave the others nothing to act on. These are tried first."""
    STEP = auto()
    """The optimizer, the loss, or the outside of the model's call."""
    LAYERS = auto()
    GRAPH = auto()
    """The model's call as a whole. These are slow to set up, and come after all second tries."""


class Footprint(NamedTuple):
    """Of one side of a race."""

    step_ms: float
    setup_seconds: float
    resident_bytes: int


class Remedy:
    """Changes how a call is computed and nothing else, unless `side_effect` says so.

    Settings are plain data, which a result's `.code` prints, so their form is public.
    """

    name: ClassVar[str]
    family: ClassVar[str | None] = None
    """Another name that selects it in `only` and `skip`."""
    summary: ClassVar[str]
    """A sentence for the comment in `.code`."""
    stage: ClassVar[Stage] = Stage.LAYERS
    saves: ClassVar[Shares] = Shares()
    """The part of each kind of work that it saves when it wins. This only orders the trials."""
    trial_cost: ClassVar[float] = 1
    """How long its trial takes, beside the usual one."""
    needs_model: ClassVar[bool] = True
    acts_on_process: ClassVar[bool] = False
    """Whether it changes the operators of every model, so that it is searched only once."""
    looks_into_step: ClassVar[bool] = False
    """Whether it acts on what the step reaches outside the model. It may get an empty survey."""
    excludes: ClassVar[Collection[str | Stage]] = ()
    """Remedies, or whole stages, that cannot act on a call together with this one."""
    stacks_on: ClassVar[Collection[str]] = ()
    """Remedies of an excluded stage with which it does act."""
    helped_by: ClassVar[Collection[str]] = ()
    """If it lost and one of these is kept later, it is tried again."""
    outdone_by: ClassVar[str | None] = None
    """A remedy that does the same and more. Once that has been timed, this one is left out."""
    tolerance: ClassVar[Tolerance] = EXACT
    side_effect: ClassVar[str | None] = None
    """What else it changes. The search then takes it only if the user allows it."""
    consent: ClassVar[str | None] = None
    """The name that allows it, if that is not its own."""
    lasting_effect: ClassVar[str | None] = None
    """What stays after undoing. Its worker then serves only candidates that have this remedy."""
    steadies_times: ClassVar[bool] = False
    """Whether equal copies differ less with it, so that the others are best compared on top."""
    sets_up_in_calls: ClassVar[bool] = False
    """Whether its first calls take so long that a short job would not win that back."""
    taints_process: ClassVar[bool] = False
    """Whether it leaves threads or caches behind, so that its worker is not used again."""

    def plan(self, subject: Subject, survey: Survey) -> Any:
        """Its settings for the surveyed step. It runs in a worker, and may raise NotApplicable."""
        return True

    def everything(self, subject: Subject) -> Any:
        """The settings that `True` stands for: all that fits, without running a step."""
        return True

    def in_code(self, subject: Subject, settings: Any) -> Any:
        """The shortest way to write these settings."""
        return True if settings == self.everything(subject) else settings

    def artifact(self, subject: Subject, settings: Any) -> Any:
        """What `apply` needs and is costly to make, such as an exported model.

        It is made once, and pickled to each trial and to the user. By default, the settings.
        """
        return settings

    def prepared(self, subject: Subject, survey: Survey, settings: Any) -> "Choice":
        """In a worker, where making the artifact may run the step. May raise NotApplicable."""
        return Choice.of(self, subject, settings)

    def apply(self, subject: Subject, artifact: Any, changes: Changes) -> None:
        raise NotImplementedError

    def needs_consent(self, settings: Any) -> bool:
        return self.side_effect is not None

    def tolerance_with(self, artifact: Any) -> Tolerance:
        return self.tolerance

    def leaves_of(self, other: "Choice", artifact: Any) -> "Choice | None":
        """What is left to do for a remedy that was kept earlier, once this one is added."""
        return (
            None if other.remedy.name == self.name or self.conflicts_with(other.remedy) else other
        )

    def takes_all_calls(self, artifact: Any) -> bool:
        """Whether the model's layers no longer run."""
        return False

    def compares_with_others(self, settings: Any) -> bool:
        """Whether `prepared` needs the remedies kept so far to be in force."""
        return False

    def more_careful(self, subject: Subject, survey: Survey, settings: Any, excess: float) -> Any:
        """Settings that lose less, after these lost `excess` times too much quality; or None."""
        return None

    def for_any_call(self, artifact: Any) -> Any:
        """The artifact for the user's score, which may call the model in other ways."""
        return artifact

    def has_acted(self, subject: Subject) -> bool:
        """False if it is known to have left every call so far to the user's code."""
        return True

    def describe(self, artifact: Any) -> str:
        return ""

    def saved(self, artifact: Any, folder: Path) -> Any:
        """Writes its files there, and returns data for JSON. None if the settings are enough."""
        return None

    def restored(self, data: Any, folder: Path) -> Any:
        """The artifact, from what `saved` returned."""
        raise NotImplementedError

    def cost(self, before: Footprint, after: Footprint) -> str:
        """What the user should know beside its speed."""
        return ""

    def conflicts_with(self, other: "Remedy") -> bool:
        pairs = ((self, other), (other, self))
        excluded = (
            {b.name, b.stage} & {*a.excludes} for a, b in pairs if b.name not in a.stacks_on
        )
        return other.name != self.name and any(excluded)


class Choice(NamedTuple):
    """A remedy that is ready to be applied, here or in a worker."""

    remedy: Remedy
    settings: Any
    artifact: Any

    @staticmethod
    def of(remedy: Remedy, subject: Subject, settings: Any) -> "Choice":
        in_full = remedy.everything(subject) if settings is True else settings
        return Choice(remedy, settings, remedy.artifact(subject, in_full))

    @property
    def tolerance(self) -> Tolerance:
        return self.remedy.tolerance_with(self.artifact)

    def apply_to(self, objects: tuple[Any, ...]) -> Changes:
        with Changes() as changes:
            self.remedy.apply(Subject(*objects), self.artifact, changes)
            return changes.pop_all()


def some(found: _Found, otherwise: str) -> _Found:
    if not found:
        raise NotApplicable(otherwise)
    return found
