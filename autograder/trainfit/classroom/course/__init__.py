"""A course folder: its sheets, students, submissions and gradebook."""
