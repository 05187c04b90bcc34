"""A sandbox's directory, and the record in it of what was started."""

import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from berth.model.errors import BadInput
from berth.sandbox.processes import Process


class Record(msgspec.Struct):
    made_directory: bool
    processes: list[Process] = []
    ready: bool = False


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.kubeconfig = self.path / "kubeconfig"
        self.data = self.path / "data"
        self.logs = self.path / "logs"
        self._record = self.path / "berth-sandbox.json"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def read(self) -> Record | None:
        """None if this is not a sandbox's directory."""
        try:
            return msgspec.json.decode(self._record.read_bytes(), type=Record)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise BadInput(f"{self._record} is damaged ({error}); use another --dir") from None

    def write(self, record: Record) -> None:
        draft = self._record.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(record))
        draft.replace(self._record)

    def claim(self, made_directory: bool) -> Record:
        """Take an empty directory. Refusing any other makes sure that no file of the user's is deleted."""
        if any(self.path.iterdir()):
            raise BadInput(f"{self.path} holds other files; give --dir an empty or new directory")
        self.path.chmod(0o700)
        record = Record(made_directory)
        self.write(record)
        return record

    def delete_cluster(self) -> None:
        self.kubeconfig.unlink(missing_ok=True)
        _delete_tree(self.data)

    def delete_logs(self) -> None:
        _delete_tree(self.logs)

    def release(self, record: Record) -> None:
        self._record.unlink()
        if record.made_directory:
            with suppress(OSError):  # The user has put something there.
                self.path.rmdir()


def _delete_tree(path: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path)
