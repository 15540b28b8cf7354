"""Judge an answer by what it does, and say what is wrong with it."""

from trainfit.lazy import lazy_names

__getattr__, __dir__ = lazy_names(globals())
