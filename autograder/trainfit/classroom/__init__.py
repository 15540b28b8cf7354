"""Grade notebooks through nbgrader. `grader.Grader` is the way in."""
