"""Record what a training loop really does, and name its mistakes.

The parts that `recorder` joins turn PyTorch's calls into the plain `events`; each class in `rules`
reads that stream.
"""

from trainfit.loop.findings import Finding
from trainfit.loop.recording import Counts, Recording, record
from trainfit.loop.updates import StepLimit

__all__ = ["Counts", "Finding", "Recording", "StepLimit", "record"]
