"""One small class per mistake. To add one, subclass `base.Rule` and list it here."""

from trainfit.loop.rules import clearing
from trainfit.loop.rules.base import Rule

RULES: tuple[type[Rule], ...] = (
    clearing.GradientsClearedBeforeStep,
    clearing.GradientsNeverCleared,
)
