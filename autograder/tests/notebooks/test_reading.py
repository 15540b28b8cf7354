import json

import nbformat
import pytest

from trainfit.errors import TrainfitError
from trainfit.notebooks import reading

CELL = {"cell_type": "code", "id": "same", "source": ["name = 'Zoë'\r\n", "name"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings_and_duplicate_ids(encoding):
    text = json.dumps({"cells": [CELL, CELL]}, ensure_ascii=False)
    notebook = reading.parse_notebook(text.encode(encoding))
    assert [cell.source for cell in notebook.cells] == ["name = 'Zoë'\nname"] * 2
    assert len({cell.id for cell in notebook.cells}) == 2
    nbformat.validate(notebook)


def test_format_3():
    cells = [{"cell_type": "heading", "source": "Title"}, {"cell_type": "code", "input": ["1"]}]
    notebook = reading.parse_notebook(json.dumps({"worksheets": [{"cells": cells}]}).encode())
    assert [(c.cell_type, c.source) for c in notebook.cells] == [
        ("markdown", "Title"),
        ("code", "1"),
    ]


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"", "empty"),
        (b'{"cells": [', "cut short"),
        (b"%PDF-1.7", "a PDF"),
        (b"print(1)", "not a notebook"),
        (b"[1]", "no list of notebook cells"),
        (b'{"cells": [3]}', "Cell 1 of work.ipynb is damaged"),
        (b"{\n<<<<<<< HEAD\n", "merge conflict"),
    ],
)
def test_errors_name_the_cause(data, says):
    with pytest.raises(TrainfitError, match=says):
        reading.parse_notebook(data, "work.ipynb")


def test_files_that_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 10)
    (tmp_path / "large").write_bytes(b" " * 11)
    for name, says in (("large", "larger than"), ("absent", "Cannot read"), (".", "folder")):
        with pytest.raises(TrainfitError, match=says):
            reading.read_bytes(tmp_path / name)
