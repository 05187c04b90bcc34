"""How a sandbox fails. Each message is one line for the user."""


class SandboxError(Exception):
    """The sandbox did not start or stop."""


class SandboxUnavailable(SandboxError):
    """The control plane cannot be had on this machine: it has no build for it, or cannot download one."""
