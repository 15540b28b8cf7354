"""The doctor: the course's recorder, rules and meter, pointed at the user's own code.

The package has another name so that `trainfit.doctor` is the function, whatever is imported first.
Names load on first use, because a script's settings must be made before torch is imported.
"""

from typing import TYPE_CHECKING

from trainfit.lazy import lazy_names

if TYPE_CHECKING:
    from trainfit.checkup.report import Report
    from trainfit.checkup.session import doctor

__all__ = ["Report", "doctor"]
__getattr__, __dir__ = lazy_names(
    globals(), {"trainfit.checkup.report": ["Report"], "trainfit.checkup.session": ["doctor"]}
)
