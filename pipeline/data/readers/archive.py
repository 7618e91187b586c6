"""Extracts a zip or tar archive into the cache, within limits, and reads it as a directory."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import IO

from pipeline.data.readers import read_path
from pipeline.data.source import Source
from pipeline.errors import InputError, is_disk_full
from pipeline.settings.data import DataSettings

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_MEMBERS = 5_000_000
MAX_EXTRACTED_BYTES = 256 << 30
MAX_EXPANSION = 100
MIN_BYTES_FOR_EXPANSION_CHECK = 256 << 20
MAX_DEPTH = 64
UTF8_FLAG = 0x800


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def read_archive(path: Path, output_directory: Path, settings: DataSettings) -> Source:
    output_directory.mkdir()
    extractor = _Extractor(path, output_directory)
    with _translate_errors(path):
        if path.suffix.lower() == ".zip":
            extractor.extract_zip()
        else:
            extractor.extract_tar()
    try:
        return read_path(output_directory, settings)
    except InputError as error:
        raise InputError(str(error).replace(str(output_directory), str(path))) from error


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError) as error:
        if is_disk_full(error):
            raise
        reason = " ".join(str(error).split())
        raise InputError(f"{path} is truncated, corrupt, encrypted or unreadable ({reason}).") from error


@dataclass
class _Extractor:
    """Writes only regular files, so no member can redirect a later one through a link."""

    path: Path
    output_directory: Path
    member_count: int = 0
    byte_count: int = 0

    def extract_zip(self) -> None:
        with zipfile.ZipFile(self.path) as archive:
            # Every header is checked first. zipfile never returns more bytes than a header declares.
            members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
            targets = [self._register_member(_decode_zip_name(member), member.file_size) for member in members]
            for member, target in zip(members, targets, strict=True):
                with archive.open(member) as content:
                    _write_file(content, target)

    def extract_tar(self) -> None:
        with tarfile.open(self.path) as archive:
            for member in archive:
                if member.islnk():  # tar stores a second name of a file as a hard link to the first.
                    original = self._get_target(member.linkname)
                    with original.open("rb") as linked:
                        _write_file(linked, self._register_member(member.name, original.stat().st_size))
                    continue
                target = self._register_member(member.name, member.size)
                if member.isfile() and (content := archive.extractfile(member)):
                    _write_file(content, target)
                elif not member.isdir():
                    raise InputError(
                        f"{self.path} has the member {member.name!r}, which is a symbolic link or a device. "
                        "Create the archive with tar --dereference, or extract it yourself."
                    )

    def _register_member(self, name: str, size: int) -> Path:
        """Count a member against the limits, and return the path to write it to."""
        self.member_count += 1
        self.byte_count += size
        max_bytes = max(MIN_BYTES_FOR_EXPANSION_CHECK, MAX_EXPANSION * self.path.stat().st_size)
        if self.member_count > MAX_MEMBERS or self.byte_count > min(max_bytes, MAX_EXTRACTED_BYTES):
            raise InputError(
                f"{self.path} is over the limit for an archive: {MAX_MEMBERS:,} members, and an extracted size of "
                f"{MAX_EXTRACTED_BYTES >> 30} GiB or {MAX_EXPANSION} times its own. Extract it and give the directory."
            )
        return self._get_target(name)

    def _get_target(self, name: str) -> Path:
        member = PureWindowsPath(name)  # accepts both separators, and recognises drives
        target = self.output_directory.joinpath(*member.parts)
        is_absolute = bool(member.root) or not target.is_relative_to(self.output_directory)
        if is_absolute or ".." in member.parts or len(member.parts) > MAX_DEPTH:
            raise InputError(f"{self.path} has the member {name!r}, whose path is outside the archive or too deep.")
        return target


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag, and zipfile then decodes them as code page 437."""
    if not member.flag_bits & UTF8_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _write_file(content: IO[bytes], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        shutil.copyfileobj(content, file)
