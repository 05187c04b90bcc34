"""Why a gang that has been placed is kept from its nodes by its claims."""

from dataclasses import dataclass

from berth.model.reasons import Reason


@dataclass(frozen=True)
class DeviceTaken(Reason):
    code = "DeviceTaken"
    claim: str

    def __str__(self) -> str:
        return (
            f"It will be placed again, because another scheduler gave out a device of ResourceClaim {self.claim} too."
        )


@dataclass(frozen=True)
class PreparingDevices(Reason):
    code = "PreparingDevices"
    claim: str
    device: str
    condition: str

    def __str__(self) -> str:
        return f"Waiting for device {self.device} of ResourceClaim {self.claim} to report {self.condition}."


@dataclass(frozen=True)
class PreparingDevicesFailed(Reason):
    code = "PreparingDevicesFailed"
    claim: str
    device: str
    problem: str

    def __str__(self) -> str:
        return f"It will be placed again, because device {self.device} of ResourceClaim {self.claim} {self.problem}."
