import os
import runpy
import subprocess
import sys

import pytest
import torch

from trainfit import content, ranks

SCRIPT = str(content.root() / "course" / "scripts" / "train_ddp.py")

# torchrun's store listens on every interface whatever --master-addr says, unless given a socket.
TORCHRUN = """
import functools, socket, sys
from torch.distributed import run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous as static

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
static.TCPStore = functools.partial(static.TCPStore, master_listen_fd=listener.detach())
run.main(["--master-addr", "127.0.0.1", "--master-port", str(port), *sys.argv[1:]])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="names the loopback interface as POSIX does")
def test_torchrun_resumes_one_process_and_ends_where_it_would_have(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINFIT_DEVICE", "cpu")
    resumed, straight = tmp_path / "resumed.pt", tmp_path / "straight.pt"

    def alone():
        script = runpy.run_path(SCRIPT)
        for epochs, path in [(1, resumed), (2, straight)]:
            sys.argv = [SCRIPT, "--epochs", str(epochs), "--checkpoint", str(path)]
            script["train"](script["parse_options"](), torch.device("cpu"))

    ranks.run(alone, size=1)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    finished = subprocess.run(
        [
            *(sys.executable, "-c", TORCHRUN, "--nproc-per-node", "2"),
            *(SCRIPT, "--epochs", "2", "--checkpoint", str(resumed)),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "-1"},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("epoch 2: loss") == 1
    assert "epoch 1" not in finished.stdout
    got, wanted = (torch.load(path)["model"] for path in (resumed, straight))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-3)
