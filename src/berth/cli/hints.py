"""Completes the commands that messages suggest, so that a pasted one reaches the same cluster and namespace."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

# A suggested command is in backquotes, or ends its line after a colon.
_COMMAND = r"(?:kubectl|berth (?:doctor|explain|install|list|logs|plan --live|status|uninstall))\b"
_SUGGESTED = re.compile(rf"(?<=`){_COMMAND}[^`\n]*(?=`)|(?<=: ){_COMMAND}[^`\n]*$", re.MULTILINE)
_NAMESPACED = re.compile(r"berth (explain|list|logs|status)\b|kubectl (delete|wait) ")


@dataclass(frozen=True)
class Hints:
    """The flags as the user gave them. What was left out has the same default in the suggested command."""

    kubeconfig: Path | None = None
    context: str | None = None
    namespace: str | None = None

    def complete(self, message: str) -> str:
        return _SUGGESTED.sub(lambda found: self._with_flags(found[0]), message)

    def _with_flags(self, command: str) -> str:
        flags = {
            "-n": self.namespace if _NAMESPACED.match(command) else None,
            "--context": None if command.startswith("kubectl config") else self.context,
            "--kubeconfig": self.kubeconfig,
        }
        return command + "".join(f" {flag} {shlex.quote(str(value))}" for flag, value in flags.items() if value)
