"""Grade all the submissions of a sheet, on this machine or on a Ray cluster."""
