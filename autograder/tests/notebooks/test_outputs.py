import sys
import sysconfig
from pathlib import Path

import pytest
from nbformat.v4 import new_output

from trainfit.notebooks.outputs import scrubber, tidy


def stream(text, name="stdout"):
    return new_output("stream", name=name, text=text)


def test_streams_merge_across_widgets_but_not_across_figures():
    widget = new_output("display_data", {"application/vnd.jupyter.widget-view+json": {}})
    figure = new_output("display_data", {"image/png": "AAAA"})
    outputs = [stream("!", "stderr"), stream("a"), widget, stream("b"), figure, stream("c")]
    assert tidy(outputs, str) == [stream("ab"), stream("!", "stderr"), figure, stream("c")]


def test_a_progress_bar_keeps_its_last_state():
    outputs = [stream("go\r\n\r1%"), stream("\r50%\r100%\ndone\n")]
    assert tidy(outputs, str) == [stream("go\n100%\ndone\n")]


def test_image_data_is_never_scrubbed():
    figure = new_output("display_data", {"image/png": "abcd", "text/plain": "abcd"})
    figure.metadata = {"image/png": {"alt": "a"}}
    (kept,) = tidy([figure], lambda text: text.replace("b", "-"))
    assert kept.data == {"image/png": "abcd", "text/plain": "a-cd"}
    assert kept.metadata == figure.metadata


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("{scratch}/ipykernel_71/4093.py:3: Warning", "<cell>:3: Warning"),
        ("saved {scratch}/tmpab_3k9zq/model.pt", "saved <cwd>/tmp/model.pt"),
        ("\x1b[32m{packages}/torch/nn.py", "\x1b[32m<site-packages>/torch/nn.py"),
        ("in {prefix}.", "in <python>."),
        ("<Foo object at 0x7f3a9c0012b0>", "<Foo object at 0x...>"),
        ("bits 0x3f800000 in a/tmp and /tmpfs", "bits 0x3f800000 in a/tmp and /tmpfs"),
    ],
)
def test_scrubbing(tmp_path, text, scrubbed):
    packages = Path(sysconfig.get_path("purelib"))
    text = text.format(scratch=tmp_path, packages=packages, prefix=sys.prefix)
    assert scrubber(tmp_path)(text) == scrubbed
