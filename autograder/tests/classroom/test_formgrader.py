"""The real Formgrader shows a graded submission, and its marks reach the export."""

import json
import os
import subprocess
import sys
import time

import pytest
import requests

RETRY = requests.adapters.Retry(connect=10, backoff_factor=0.1)


@pytest.fixture
def formgrader(classroom, tmp_path):
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    options = ["--ip=127.0.0.1", "--no-browser", "--allow-root", "--port-retries=500"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyter_server", *options],
        env=os.environ | dict.fromkeys(folders, str(tmp_path / "jupyter")),
    )
    try:
        while not (files := [f for f in tmp_path.glob("jupyter/jpserver-*.json") if f.read_text()]):
            assert server.poll() is None
            time.sleep(0.1)
        info = json.loads(files[0].read_text())
        with requests.Session() as session:
            session.trust_env = False
            session.headers["Authorization"] = f"token {info['token']}"
            session.mount("http://", requests.adapters.HTTPAdapter(max_retries=RETRY))
            yield lambda method, path, **more: session.request(
                method, f"{info['url']}formgrader/{path}", timeout=120, **more
            )
    finally:
        server.kill()
        server.wait()


def test_marking_in_formgrader(classroom, solved, formgrader):
    solved["why"].source = "Because. <script>alert(1)</script>"
    classroom.hand_in("one", solved)
    classroom.grade()

    [notebook] = formgrader("GET", "api/submitted_notebooks/toy/extoy").json()
    assert (notebook["score"], notebook["needs_manual_grade"]) == (7, True)
    page = formgrader("GET", f"submissions/{notebook['id']}/").text
    assert "Because." in page and "<script>alert" not in page

    grades = formgrader("GET", "api/grades", params={"submission_id": notebook["id"]}).json()
    [written] = [grade for grade in grades if grade["needs_manual_grade"]]
    formgrader("PUT", f"api/grade/{written['id']}", json={"manual_score": 4, "extra_credit": 0.5})
    assert classroom.scores() == {"one": ("11.5", "graded")}
