"""Finds a context's cluster and user in kubeconfig files, as kubectl does.

kubernetes_asyncio can do this, but importing it would double the time that a short command takes.
"""

import base64
import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from berth.model.errors import BadInput, quoted


class Entry(NamedTuple):
    """A cluster, a user or a context."""

    fields: dict[str, Any]
    file: Path = Path()
    name: str = ""

    @property
    def directory(self) -> Path:
        """Its paths are resolved against this."""
        return self.file.parent

    def content(self, key: str) -> bytes | None:
        """What is given in `KEY-data`, or else in the file that `KEY` names."""
        if data := self.fields.get(f"{key}-data"):
            return base64.b64decode(data)
        return (self.directory / name).read_bytes() if (name := self.fields.get(key)) else None


class Context(NamedTuple):
    cluster: Entry
    user: Entry
    namespace: str


def existing(paths: str) -> list[Path]:
    """`paths` is as in KUBECONFIG."""
    return [path for each in paths.split(os.pathsep) if each and (path := Path(each).expanduser()).exists()]


def read_context(paths: str, name: str | None) -> Context:
    """Where several files set one thing, the first counts."""
    files = _read(existing(paths))
    name = name or next(filter(None, (document.get("current-context") for document in files.values())), None)
    if not name:
        raise BadInput("it has no current-context, or is not a kubeconfig; choose a context with --context")
    if not (context := _find(files, "context", name)):
        raise BadInput(f"it has no context {quoted(name)}; see `kubectl config get-contexts`")
    if not (cluster := _find(files, "cluster", context.fields["cluster"])):
        raise BadInput(f"it has no cluster {quoted(context.fields['cluster'])}, which its context names")
    user = _find(files, "user", context.fields.get("user")) or Entry({})
    return Context(cluster, user, str(context.fields.get("namespace") or "default"))


def read_again(user: Entry) -> Entry:
    """It is empty if its file no longer has it."""
    return _find(_read([user.file]), "user", user.name) or Entry({})


def _read(paths: list[Path]) -> dict[Path, Any]:
    documents = {path.absolute(): yaml.safe_load(path.read_text()) for path in paths}
    return {path: document for path, document in documents.items() if document is not None}


def _find(files: dict[Path, Any], kind: str, name: str | None) -> Entry | None:
    for path, document in files.items():
        for each in document.get(f"{kind}s") or ():
            if each["name"] == name:
                if kind not in each:
                    raise BadInput(f"the {kind} {quoted(str(name))} lacks the key {kind}; check the indentation")
                return Entry(each[kind] or {}, path, each["name"])
    return None
