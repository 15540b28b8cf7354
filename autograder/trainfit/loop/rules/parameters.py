"""Trainable parameters that are not being trained."""

from dataclasses import dataclass

from trainfit.loop import events
from trainfit.loop.rules.base import Recent, Rule, counted, named


@dataclass
class _History:
    last: events.Step | None = None
    steps: int = 0
    useful_steps: int = 0
    models: tuple[events.Model, ...] = ()  # those that the last backward before it went through


def _pushed(parameters: events.Parameters) -> set[events.Parameter]:
    """Less those whose gradient is only rounding noise, such as a bias before a normalisation."""
    noise = 1e-4 * max((p.largest_gradient for p in parameters), default=0)
    return {p for p in parameters if p.largest_gradient > noise}


class _OptimizerRule(Rule):
    """Judges each optimizer at the end, when it is known what moved and what never did."""

    def __init__(self) -> None:
        super().__init__()
        self.optimizers: Recent[events.Optimizer, _History] = Recent(_History)
        self.models: tuple[events.Model, ...] = ()

    def on_backward(self, event: events.Backward) -> None:
        self.models = tuple({forward.model: None for forward in event.forwards}) or self.models

    def on_step(self, event: events.Step) -> None:
        history = self.optimizers[event.optimizer]
        history.last, history.models = event, self.models
        history.steps += 1
        history.useful_steps += bool(event.live)

    def on_end(self, event: events.End) -> None:
        for history in self.optimizers.values():
            if history.last and not history.last.opaque:
                self.judge(history.last, history)

    def judge(self, step: events.Step, history: _History) -> None:
        raise NotImplementedError


class ParametersNotInOptimizer(_OptimizerRule):
    """Leaving a backbone out is a way to freeze it. Holding its discarded twin is not."""

    name = "parameters-not-in-optimizer"

    def judge(self, step: events.Step, history: _History) -> None:
        orphans = {p for p in step.held - step.live if not p.in_model}
        for model in history.models:
            left_out = {p for p in _pushed(model.parameters) if not (p.held or p.moved)}
            if not left_out:
                continue
            evidence = f"{model.name} computes gradients for {named(left_out)}"
            shapes = {parameter.shape[1:] for parameter in orphans}
            replaced = any(parameter.shape[1:] in shapes for parameter in left_out)
            if replaced and (model.parameters & step.held or orphans == step.held):
                self.report(
                    step.site,
                    f"{evidence}, but this optimizer holds {counted(len(orphans), 'tensor')} that "
                    "the model does not use instead. Build the optimizer after replacing a layer, "
                    "copying the model or loading with assign=True.",
                    certain=True,
                )
            else:
                self.report(
                    step.site,
                    f"{evidence}, which no optimizer stepped and which never changed. Give them "
                    "to the optimizer, or freeze them with requires_grad_(False) and save the "
                    "memory.",
                    certain=False,
                )


class ParametersGetNoGradient(_OptimizerRule):
    name = "parameters-get-no-gradient"

    def judge(self, step: events.Step, history: _History) -> None:
        starved = {p for p in step.held if p.in_model and not p.received}
        if starved and not self.models:
            self.report(
                step.site,
                f"This optimizer took {counted(history.steps, 'step')}, and no backward went "
                "through the model. Call loss.backward() before the step, on a loss that was not "
                "detached or computed under no_grad.",
                certain=False,
            )
        elif starved:
            self.report(
                step.site,
                f"In {counted(history.steps, 'step')}, no gradient reached {named(starved)}. If "
                "they should learn, look for a detach(), an item() or a no_grad between them and "
                "the loss; if not, freeze them.",
                certain=False,
            )


class ParametersNeverChange(_OptimizerRule):
    name = "parameters-never-change"

    def __init__(self) -> None:
        super().__init__()
        self.rated_steps: Recent[events.Optimizer, int] = Recent(int)

    def on_step(self, event: events.Step) -> None:
        super().on_step(event)
        self.rated_steps[event.optimizer] += bool(event.rate and event.live)

    def judge(self, step: events.Step, history: _History) -> None:
        still = {parameter for parameter in _pushed(step.live) if not parameter.moved}
        if not still or history.useful_steps < 3:
            return
        everything = not any(parameter.moved for parameter in step.held)
        # An optimizer may gather a few steps before it moves, and a rate of zero may be meant.
        self.report(
            step.site,
            f"After {counted(history.useful_steps, 'step')} with gradients, "
            f"not one bit of {'any parameter' if everything else named(still)} had changed. "
            "Check that the learning rate is not zero, or too small for the weights' dtype.",
            certain=everything and self.rated_steps[step.optimizer] >= 20,
        )
