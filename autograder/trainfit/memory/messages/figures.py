"""Read the figures of an allocator's message, in any of its wordings, from squashed text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction

CLUES = ("triedtoallocate", "totalcapac", "allocatedbypytorch", "devicelimit", "invalidbuffer")

# PyTorch's "GB" is 2**30 bytes, like its "GiB".
_SIZE = re.compile(
    r"(?<!\d)(?<!\d\.)(\d{1,3}(?:,\d{3}){1,6}|\d{1,24}(?:\.\d{0,9})?)(?:bytes?|([kmgtp])i?b)"
)
_WRAPPED_AROUND = 2**62  # a negative size_t, or the async back end's "no limit"
_LONGEST_GAP = 400  # between two figures of one message; a stray line may fall there

# A figure is known by the words just before it or, failing that, just after.
_BEFORE = {
    "host_request": ("youtriedtoallocate", "youtriedtoreallocate", "unabletoallocate"),
    "requested": ("triedtoallocate", "requested"),
    "capacity": ("totalcapacityof", "totalcapactyof", "maxallowed", "devicelimit"),
    "allocated": ("mpsallocated", "currentlyallocated"),
    "free": ("(accordingtocuda)", "(accordingtohip)"),
    "allowed": ("memoryfraction)",),
    "this_process": ("thisprocesshas",),
    "metal": ("otherallocations",),
    "buffer_request": ("invalidbuffersize",),
}
_AFTER = {
    "capacity": ("totalcapacity",),
    "allocated": ("alreadyallocated", "isallocatedbypytorch"),
    "free": ("isfree", "free;", "free,", "free)"),
    "unallocated": ("isreservedbypytorchbut", "cached)"),  # "cached" left out allocated bytes
    "reserved": ("reservedintotal",),
    "allowed": ("allowed;",),
    "process": ("memoryinuse",),
    "private_pools": ("allocatedinprivatepools",),
}
_REQUESTS = ("requested", "host_request", "buffer_request")


@dataclass
class Report:
    """The figures of one message, by the names above."""

    position: int
    sizes: dict[str, int] = field(default_factory=dict)
    processes: list[int] = field(default_factory=list)  # one of them may be the failing process
    virtual: bool = False

    @property
    def complete(self) -> bool:
        alone = "host_request" in self.sizes or "buffer_request" in self.sizes
        return alone or {"requested", "capacity", "allocated"} <= self.sizes.keys()

    @property
    def reserved(self) -> int | None:
        if "reserved" not in self.sizes and {"allocated", "unallocated"} <= self.sizes.keys():
            return self.sizes["allocated"] + self.sizes["unallocated"]
        return self.sizes.get("reserved")


def find_reports(text: str) -> list[Report]:
    reports: list[Report] = []
    genuine: set[int] = set()  # a log's own memory statistics are no error
    reached = 0
    for name, size, match in _figures(text):
        tried = text.endswith("allocate", 0, match.start())
        if (
            not reports
            or match.start() - reached > _LONGEST_GAP
            or _opens(reports[-1], name, tried)
        ):
            reports.append(Report(match.start()))
        report, reached = reports[-1], match.end()
        if name == "process":
            report.processes.append(size)
        elif size < _WRAPPED_AROUND or name in _REQUESTS:
            report.sizes[name] = size
        if tried or report.complete or {"capacity", "allocated"} <= report.sizes.keys():
            genuine.add(report.position)
        report.virtual |= "trainfitsvirtualgpu" in text[reached : reached + 80]
    return [report for report in reports if report.position in genuine]


def _opens(report: Report, name: str, tried: bool) -> bool:
    """Whether a figure belongs to a new message. Only MPS says what it tried after the rest."""
    if name in report.sizes or report.sizes.keys() & {"host_request", "buffer_request"}:
        return True
    return name == "buffer_request" or (tried and "metal" not in report.sizes)


def _figures(text: str) -> Iterator[tuple[str, int, re.Match[str]]]:
    for match in _SIZE.finditer(text):
        before = text[max(match.start() - 30, 0) : match.start()].rstrip(":")
        names = [name for name, words in _BEFORE.items() if before.endswith(words)]
        names += [name for name, words in _AFTER.items() if text.startswith(words, match.end())]
        # Other libraries are "unable to allocate" on the GPU. This wording is NumPy's.
        if before.endswith("unabletoallocate") and not text.startswith("foranarray", match.end()):
            continue
        if names:
            unit = 1024 ** ("kmgtp".index(match[2]) + 1) if match[2] else 1
            yield names[0], round(Fraction(match[1].replace(",", "")) * unit), match
