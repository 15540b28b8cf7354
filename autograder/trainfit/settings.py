"""Environment variables through which a grader steers the checks in a kernel."""

DEVICE_VARIABLE = "TRAINFIT_DEVICE"
DEVICE_CHOICES = ("auto", "cpu", "cuda")

# Any text. It is mixed into every workload's seed, so a course can vary the data.
SECRET_VARIABLE = "TRAINFIT_SECRET"
