"""Runs a kubeconfig's credential plugin, as kubectl does."""

import asyncio
import os
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Annotated, Any, Literal

import msgspec

from berth.model.errors import BadInput

_UNATTENDED_SECONDS = 60
"""A plugin that has the terminal takes as long as its user does."""


class _Variable(msgspec.Struct):
    name: str
    value: str = ""


class _Config(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"


class Credential(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None

    @property
    def expired(self) -> bool:
        return self.expiration_timestamp is not None and datetime.now(UTC) >= self.expiration_timestamp


class _Answer(msgspec.Struct, rename="camel"):
    api_version: str
    status: Credential


class ExecPlugin:
    def __init__(self, entry: object, directory: Path, cluster: dict[str, Any]) -> None:
        """`entry` is a user's `exec`, `directory` has its kubeconfig, and `cluster` is for `provideClusterInfo`."""
        try:
            self._config = config = msgspec.convert(entry, _Config)
        except msgspec.ValidationError as error:
            raise BadInput(f"the user's exec: {error}") from None
        self._command = str(directory / config.command) if os.sep in config.command else config.command
        self._cluster = {"cluster": cluster} if config.provide_cluster_info else {}

    async def run(self) -> Credential:
        try:
            return self._read(await self._output())
        except BadInput as error:
            raise BadInput(f"the credential plugin {self._command} {error}") from None

    async def _output(self) -> bytes:
        config = self._config
        interactive = config.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
        if config.interactive_mode == "Always" and not interactive:
            raise BadInput("needs a terminal, and standard input is not one")
        spec = {"interactive": interactive, **self._cluster}
        info = msgspec.json.encode({"kind": "ExecCredential", "apiVersion": config.api_version, "spec": spec}).decode()
        env = {**os.environ, **{each.name: each.value for each in config.env or ()}, "KUBERNETES_EXEC_INFO": info}
        try:  # It keeps our standard error, where it prints its prompts and the address to log in at.
            process = await asyncio.create_subprocess_exec(
                self._command, *config.args or (), stdin=None if interactive else DEVNULL, stdout=PIPE, env=env
            )
        except FileNotFoundError:
            hint = "".join(each for each in config.install_hint if each.isprintable() or each.isspace())
            raise BadInput(f"is not installed. {hint}".strip()) from None
        except OSError as error:
            raise BadInput(f"cannot be run: {error.strerror}") from None
        try:
            async with asyncio.timeout(None if interactive else _UNATTENDED_SECONDS):
                output, _ = await process.communicate()
        except TimeoutError:
            raise BadInput(f"gave no answer in {_UNATTENDED_SECONDS} s") from None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        if process.returncode:
            raise BadInput(f"failed with exit code {process.returncode}")
        return output

    def _read(self, output: bytes) -> Credential:
        """No error quotes the output, which is a secret."""
        try:
            answer = msgspec.json.decode(output, type=_Answer)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise BadInput("printed no ExecCredential with a status") from None
        credential = answer.status
        if answer.api_version != self._config.api_version:
            raise BadInput(f"did not answer in {self._config.api_version}; correct the apiVersion under exec")
        if bool(credential.client_certificate_data) != bool(credential.client_key_data):
            raise BadInput("gave only one of a certificate and its key")
        if not credential.token and not credential.client_key_data:
            raise BadInput("gave neither a token nor a certificate")
        return credential
