import pytest
from click.testing import CliRunner

from trainfit.cli import main

SHEET = """\
# %% [markdown]
# # A tiny sheet, naïvely

# %%
OFFSET = 0

# %% [markdown]
# ## Double it

# %% starter="double"
def double(x):
    return x + 2  # repair me

# %% answer="double"
def double(x):
    return x * 2  # ANSWER-TEXT

# %% check="double" points=1
assert double(3) == 6 + OFFSET

# %% hidden="double" points=2
assert double(-7) == -14  # HIDDEN-TEXT

# %% wrong="double" fails="hidden" says="negative"
def double(x):
    return abs(x) * 2  # WRONG-TEXT

# %% right="double"
def double(x):
    return x + x  # RIGHT-TEXT

# %% [markdown]
# ## Explain

# %% [markdown] manual="why" points=4
# Replace this with your reason.
"""


@pytest.fixture
def sheet_text():
    return SHEET


@pytest.fixture
def course(tmp_path, monkeypatch):
    """A course with one sheet, not yet built, as the working folder."""
    root = tmp_path / "clone"
    for part in ("course", "solutions"):
        (root / part / "src").mkdir(parents=True)
    (root / "solutions/src/07_tiny.py").write_text(SHEET, encoding="utf-8")
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def cli():
    return lambda *args: CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
