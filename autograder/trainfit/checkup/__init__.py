"""The doctor: the course's recorder, rules and meter, pointed at the user's own code.

The package has another name so that `trainfit.doctor` is the function, whatever is imported first.
"""

from trainfit.checkup.report import Report
from trainfit.checkup.session import doctor

__all__ = ["Report", "doctor"]
