"""One small class per mistake. To add one, subclass `base.Rule` and list it here."""

from trainfit.loop.rules import accumulation, clearing, clipping, modes, parameters, schedules
from trainfit.loop.rules.base import Rule

# Findings of equal severity come in this order: causes before their symptoms.
RULES: tuple[type[Rule], ...] = (
    clearing.GradientsClearedBeforeStep,
    clearing.GradientsNeverCleared,
    accumulation.MicroBatchesDiscarded,
    accumulation.MeanOfMeans,
    accumulation.MeansNotDivided,
    accumulation.LastWindowNeverStepped,
    accumulation.ShortWindowUnderweighted,
    clipping.ClippingHasNoEffect,
    clipping.ClippedPerTensor,
    clipping.ClippedPerMicroBatch,
    parameters.ParametersNotInOptimizer,
    parameters.ParametersGetNoGradient,
    modes.TrainingInEvalMode,
    modes.ValidationInTrainMode,
    modes.GraphsBuiltInValidation,
    schedules.SchedulerTooFast,
    schedules.SchedulerTooSlow,
    schedules.SchedulerBeforeOptimizer,
    parameters.ParametersNeverChange,
)
