"""Grade notebooks through nbgrader.

The modules here grade one notebook, and `grader.Grader` is the way in. The subpackages run a class:
`course` keeps its folder, `intake` fills it, `batch` grades it and `reports` gives the results.
"""
