import math

import pytest

from trainfit.units import GiB, KiB, MiB, format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (0, 0),
        (512.9, 512),
        ("100", 100),
        ("64MiB", 67_108_864),
        (" 1.5 gb ", 1_500_000_000),
        (".5KiB", 512),
        ("2 TiB", 2**41),
    ],
)
def test_parse_bytes(size, expected):
    assert parse_bytes(size) == expected


@pytest.mark.parametrize("size", [-1, math.nan, math.inf, True, None, "", "MiB", "-1MB", "3 pints"])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(ValueError, match="is not a size"):
        parse_bytes(size)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 bytes"),
        (1023, "1023 bytes"),
        (KiB, "1.00 KiB"),
        (20 * MiB, "20.00 MiB"),
        (-1.5 * GiB, "-1.50 GiB"),
    ],
)
def test_format_bytes(size, text):
    assert format_bytes(size) == text
