"""Packs a directory for `--workdir`. Git lists its files, so that every ignore rule means what it does there."""

import io
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from berth.model.errors import BadInput, quoted

MOST_BYTES = 4_000_000
"""Compressed. It is kept in the cluster's etcd for as long as the job is."""

_MOST_NAMED = 5
_LIST = "ls-files", "-z", "--cached", "--others", "--exclude-standard"


class _TooLarge(Exception):
    pass


class _Bounded(io.BytesIO):
    def write(self, data: bytes) -> int:  # type: ignore[override]
        if self.tell() + len(data) > MOST_BYTES:
            raise _TooLarge
        return super().write(data)


def pack(directory: Path) -> bytes:
    """A gzipped tar archive. A symbolic link stays a link, so nothing outside the directory is sent."""
    if not directory.is_dir():
        raise BadInput(f"{quoted(str(directory))} is not a directory; check the path")
    try:
        if not (files := sorted(set(_files(directory)))):
            raise BadInput(f"{quoted(str(directory))} has no files that git does not ignore")
        with tarfile.open(fileobj=(packed := _Bounded()), mode="w:gz", compresslevel=6) as archive:
            for file in files:
                archive.add(file, str(file.relative_to(directory)), recursive=False, filter=_for_any_user)
    except _TooLarge:
        sizes = sorted(((file.lstat().st_size, str(file.relative_to(directory))) for file in files), reverse=True)
        largest = ", ".join(f"{quoted(name)} ({size / 1e6:.1f} MB)" for size, name in sizes[:_MOST_NAMED])
        raise BadInput(
            f"compressed, it is over the limit of {MOST_BYTES / 1e6:g} MB. Its largest files are {largest}; "
            "add them to .gitignore and untrack them, and keep data on a --volume"
        ) from None
    except OSError as error:
        raise BadInput(f"{quoted(str(error.filename))} cannot be read ({error.strerror})") from None
    return packed.getvalue()


def _for_any_user(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    entry.mode, entry.mtime = 0o755 if entry.mode & 0o100 else 0o644, int(entry.mtime)
    return entry


def _files(directory: Path) -> Iterator[Path]:
    for path in (directory / name for name in _listed(directory)):
        if path.is_symlink() or path.is_file():
            yield path
        elif path != directory and (path / ".git").exists():  # A submodule, or another repository.
            yield from _files(path)


def _listed(directory: Path) -> list[str]:
    done = _git(directory, *_LIST)
    if done.returncode and b"not a git repository" in done.stderr:
        with tempfile.TemporaryDirectory() as empty:  # A .gitignore counts all the same.
            _git(Path(empty), "init", "--bare", "--template=")
            done = _git(directory, f"--git-dir={empty}", "--work-tree=.", *_LIST)
    if done.returncode:
        raise BadInput(f"git cannot list its files: {' '.join(done.stderr.decode(errors='replace').split())}")
    return [os.fsdecode(name) for name in done.stdout.split(b"\0") if name]


def _git(directory: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    # In a hook, these would point at another repository.
    own = {
        name: text for name, text in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    try:
        return subprocess.run(["git", "-C", directory, *arguments], env=own | {"LC_ALL": "C"}, capture_output=True)
    except FileNotFoundError:
        raise BadInput("it takes git to read .gitignore; install git") from None
