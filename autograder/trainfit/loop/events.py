"""What the recorder tells the rules: plain data, with no tensor, graph or module in it."""

from dataclasses import dataclass, field

from trainfit.callsite import Line


@dataclass(frozen=True, slots=True)
class Site:
    """The user's line, and a hash of the user's lines that led to it."""

    line: Line
    path: int


@dataclass(eq=False, slots=True)
class Parameter:
    """Stands for one tensor that could be trained. The recorder keeps its fields up to date."""

    name: str
    shape: tuple[int, ...]
    in_model: bool = False  # part of a model that ran, and not since replaced there
    held: bool = False  # by an optimizer that has stepped
    received: bool = False  # has had a gradient
    moved: bool = False  # its values have changed since its first gradient


Parameters = frozenset[Parameter]


@dataclass(eq=False, slots=True)
class Model:
    """Stands for a module that was called from outside any other."""

    name: str
    parameters: Parameters = field(default_factory=frozenset)


@dataclass(eq=False, slots=True)
class Optimizer:
    name: str


@dataclass(eq=False, slots=True)
class Scheduler:
    name: str
    optimizer: Optimizer
    horizon: int | None  # the number of its own steps that it was sized for, if it says


@dataclass(frozen=True, slots=True)
class Mean:
    """A loss that is `weight` times a mean over `count` terms, out of `size` with the padding."""

    weight: float
    count: int
    size: int


@dataclass(frozen=True, slots=True)
class Event:
    site: Site


@dataclass(frozen=True, slots=True)
class Forward(Event):
    model: Model
    training: bool
    mode_just_set: bool  # train() or eval() was called on it since its last forward
    layers_training: frozenset[str]  # kinds of mode-dependent layer that ran in training mode
    layers_evaluating: frozenset[str]
    grad_enabled: bool
    inputs: int | None  # a checksum, taken only without grad and with layers in training mode
    output_ignored: bool  # likewise: the call was a statement of its own


@dataclass(frozen=True, slots=True)
class UnusedGraph(Event):
    """A forward built a graph, and nothing was differentiated through it in time to matter."""

    forward: Forward
    backwards_before: int


@dataclass(frozen=True, slots=True)
class Backward(Event):
    received: Parameters
    forwards: tuple[Forward, ...]  # those it was the first to go through, oldest first
    mean: Mean | None
    finite: bool
    in_closure: bool


@dataclass(frozen=True, slots=True)
class Cleared(Event):
    """Gradients became None or zero. Without a `zero_grad` call, the site is where it showed."""

    parameters: Parameters


@dataclass(frozen=True, slots=True)
class Edited(Event):
    """Gradients were set or changed by something other than backward, clipping or a step."""

    parameters: Parameters
    factor: float | None  # if all were multiplied by the same number


@dataclass(frozen=True, slots=True)
class Gone(Event):
    """These tensors no longer exist, so a rule that collects parameters can let them go."""

    parameters: Parameters


@dataclass(frozen=True, slots=True)
class Clip(Event):
    parameters: Parameters
    limit: float
    by_norm: bool
    opaque: bool  # some of its tensors cannot be watched, such as sharded ones


@dataclass(frozen=True, slots=True)
class Step(Event):
    optimizer: Optimizer
    held: Parameters  # those that require grad
    live: Parameters  # those with a gradient that is not all zeros
    rate: float | None  # the largest learning rate
    opaque: bool
    nested: bool  # called by another optimizer's step


@dataclass(frozen=True, slots=True)
class SchedulerStep(Event):
    scheduler: Scheduler
    position: int
    given_position: bool  # the caller said where in the schedule to be
    optimizer_has_stepped: bool  # also before the recording


@dataclass(frozen=True, slots=True)
class LoaderPass(Event):
    """A pass over a DataLoader began."""


@dataclass(frozen=True, slots=True)
class Interrupted(Event):
    """A forward or a backward raised. The loop may go on, and drop its partial work."""


@dataclass(frozen=True, slots=True)
class End(Event):
    completed: bool  # False if an exception ended the block
