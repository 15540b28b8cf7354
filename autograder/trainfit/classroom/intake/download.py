"""List the files of a zip or a folder. Nothing is unpacked, so no name in it is ever written to."""

import io
import os
import re
import stat
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from trainfit.classroom.course.submissions import File, is_litter
from trainfit.errors import TrainfitError
from trainfit.notebooks.reading import MAX_BYTES, read_bytes
from trainfit.units import GiB, format_bytes

MAX_TOTAL_BYTES = 2 * GiB
MAX_FILES = 20_000
_MAX_INNER_NOTEBOOKS = 40

_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError)


@dataclass
class Download:
    path: Path
    files: list[File] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # a name, and the reason
    _bytes: int = 0

    def add_folder(self) -> None:
        def unreadable(error: OSError) -> None:
            self.skipped.append((str(error.filename), f"cannot be opened: {error.strerror}"))

        for folder, folders, names in os.walk(self.path, onerror=unreadable):
            links = [name for name in folders if Path(folder, name).is_symlink()]
            for path in (Path(folder, name) for name in sorted(names + links)):
                self.add_file(path, path.relative_to(self.path).as_posix())

    def add_file(self, path: Path, name: str) -> None:
        status = path.lstat()
        special = not stat.S_ISREG(status.st_mode)
        self._add(name, status.st_size, partial(read_bytes, path), status.st_mtime, special)

    def add_archive(self, archive: zipfile.ZipFile) -> None:
        for info in archive.infolist():
            if not info.is_dir():
                read = partial(_unpack, archive, info)
                self._add(_name(info), info.file_size, read, _moment(info), _is_link(info))

    def _add(
        self, name: str, size: int, read: Callable[[], bytes], modified: float, special: bool
    ) -> None:
        name = unicodedata.normalize("NFC", name.encode("utf-8", "replace").decode())
        self._count(size)
        if not self._admits(name, special):
            return
        file = File("/".join(p for p in name.split("/") if p not in ("", ".")), read, modified)
        if size > MAX_BYTES:
            self.files.append(File(file.name, partial(_refuse, name, size), modified))
        elif not (name.lower().endswith(".zip") and self._add_inner(file)):
            self.files.append(file)

    def _add_inner(self, outer: File) -> bool:
        """Look inside a zip that a student uploaded, but no deeper. False if it has no notebook."""
        try:
            with zipfile.ZipFile(io.BytesIO(outer.read())) as archive:
                infos = [info for info in archive.infolist() if ".ipynb" in info.filename.lower()]
        except (TrainfitError, *_DAMAGED):
            return False
        # One student's zip must not use up the whole download's allowance.
        if len(infos) > _MAX_INNER_NOTEBOOKS:
            return False
        before = len(self.files)
        for info in infos:
            name = f"{outer.name}/{_name(info)}"
            if not info.is_dir() and self._admits(name, _is_link(info)):
                read = partial(_unpack_inner, outer, info)
                if info.file_size > MAX_BYTES:
                    read = partial(_refuse, name, info.file_size)
                self.files.append(File(name, read, outer.modified))
        return len(self.files) > before

    def _admits(self, name: str, special: bool) -> bool:
        if ".." in name.split("/") or re.match(r"/|[A-Za-z]:/", name):
            reason = "refused, because its path leaves the folder"
        elif special:
            reason = "refused, because it is a link or a device, not a file"
        elif is_litter(name):
            reason = "left by an editor or an operating system"
        else:
            return True
        self.skipped.append((name, reason))
        return False

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_TOTAL_BYTES or len(self.files) + len(self.skipped) >= MAX_FILES:
            raise TrainfitError(
                f"{self.path} holds more than the limit of {format_bytes(MAX_TOTAL_BYTES)} or "
                f"{MAX_FILES:,} files, so nothing was collected. Remove the largest files from it, "
                "or collect it in parts."
            )


@contextmanager
def opened(path: Path) -> Iterator[Download]:
    download = Download(path)
    with ExitStack() as stack:
        if path.is_dir():
            download.add_folder()
        elif not path.is_file():
            raise TrainfitError(f"There is no zip or folder at {path}. Check the path.")
        elif ".ipynb" in path.name.lower() and path.suffix.lower() != ".zip":
            download.add_file(path.resolve(), path.name)
        else:
            try:
                download.add_archive(stack.enter_context(zipfile.ZipFile(path)))
            except _DAMAGED as error:
                raise TrainfitError(
                    f"{path} is not a whole zip archive ({error}). "
                    "Download it again, or unpack it and give the folder."
                ) from error
        yield download


def _name(info: zipfile.ZipInfo) -> str:
    name, says_utf8 = info.filename, info.flag_bits & 0x800
    if not says_utf8:  # macOS and older LMSs write UTF-8 without saying so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode("utf-8")
    return name.replace("\\", "/")


def _moment(info: zipfile.ZipInfo) -> float:
    """A number that sorts by time. An LMS stamps files as it packs them, so seconds are noise."""
    return float("".join(f"{part:02}" for part in info.date_time[:5]))


def _is_link(info: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(info.external_attr >> 16)


def _unpack(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    # Only for these two methods does zipfile unpack no more than it is asked for.
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise TrainfitError(f"{_name(info)} is encrypted or oddly compressed. Unpack it by hand.")
    try:
        with archive.open(info) as file:
            return file.read(MAX_BYTES)
    except _DAMAGED as error:
        raise TrainfitError(f"{_name(info)} is damaged in the zip ({error}).") from error


def _unpack_inner(outer: File, info: zipfile.ZipInfo) -> bytes:
    with zipfile.ZipFile(io.BytesIO(outer.read())) as archive:
        return _unpack(archive, info)


def _refuse(name: str, size: int) -> bytes:
    raise TrainfitError(
        f"{name} is {format_bytes(size)}, and the limit is {format_bytes(MAX_BYTES)}. "
        "Clear its outputs and save it again."
    )
