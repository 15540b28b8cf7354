"""Run a notebook's function on several processes, joined by real `torch.distributed`."""

from trainfit.ranks.failures import Hang, RankFailed
from trainfit.ranks.launch import Rank, backend, run
from trainfit.ranks.processes import shutdown
from trainfit.ranks.records import Collective, collectives

__all__ = ["Collective", "Hang", "Rank", "RankFailed", "backend", "collectives", "run", "shutdown"]
