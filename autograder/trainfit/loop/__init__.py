"""Record what a training loop really does, and name its mistakes.

`recorder` turns PyTorch's calls into the plain `events`; each class in `rules` reads that stream.
"""

from trainfit.loop.findings import Finding
from trainfit.loop.recorder import StepLimit
from trainfit.loop.recording import Counts, Recording, record

__all__ = ["Counts", "Finding", "Recording", "StepLimit", "record"]
