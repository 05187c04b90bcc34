"""Why a gang waits for storage. More nodes would help with none of these."""

from dataclasses import dataclass

from berth.model.reasons import Reason
from berth.translate.objects import names


@dataclass(frozen=True)
class StorageMissing(Reason):
    code = "StorageMissing"
    pod: str
    what: str
    problem: str = "does not exist"

    def __str__(self) -> str:
        return f"Pod {self.pod} needs {self.what}, which {self.problem}."


@dataclass(frozen=True)
class ClaimReason(Reason):
    pod: str
    claim: str

    def _which(self, problem: str) -> str:
        return f"Pod {self.pod} needs PersistentVolumeClaim {self.claim}, which {problem}."


@dataclass(frozen=True)
class ClaimTerminating(ClaimReason):
    code = "ClaimTerminating"

    def __str__(self) -> str:
        return self._which("is being deleted")


@dataclass(frozen=True)
class ClaimNotOwned(ClaimReason):
    code = "ClaimNotOwned"

    def __str__(self) -> str:
        return self._which("has the name of its ephemeral volume's claim but was not created for it")


@dataclass(frozen=True)
class ClaimUnbound(ClaimReason):
    code = "ClaimUnbound"

    def __str__(self) -> str:
        return self._which("must first be bound to a volume, as it does not wait for its first consumer")


@dataclass(frozen=True)
class ClaimInUse(ClaimReason):
    code = "ClaimInUse"
    user: str

    def __str__(self) -> str:
        return self._which(f"is ReadWriteOncePod and is also named by pod {self.user}")


@dataclass(frozen=True)
class ClaimShared(ClaimReason):
    code = "ClaimShared"

    def __str__(self) -> str:
        return self._which(
            "is ReadWriteOnce and is shared by members that could land on different nodes; "
            f"use ReadWriteMany, or annotate those pods with {names.REQUIRE_TOPOLOGY}: node"
        )


@dataclass(frozen=True)
class Provisioning(ClaimReason):
    code = "Provisioning"
    provisioner: str

    def __str__(self) -> str:
        return self._which(f"{self.provisioner} has been asked to provision")


@dataclass(frozen=True)
class ProvisioningFailed(ClaimReason):
    code = "ProvisioningFailed"
    cause: str

    def __str__(self) -> str:
        return self._which(f"could not be provisioned: {self.cause}")


@dataclass(frozen=True)
class ProvisioningOverdue(ClaimReason):
    code = "ProvisioningOverdue"
    provisioner: str
    seconds: float

    def __str__(self) -> str:
        return self._which(
            f"{self.provisioner} did not provision in {self.seconds:g} s; check that it runs, and the claim's events"
        )


@dataclass(frozen=True)
class VolumeOutOfReach(ClaimReason):
    code = "VolumeOutOfReach"
    node: str

    def __str__(self) -> str:
        return self._which(f"was given a volume that node {self.node} cannot reach")


@dataclass(frozen=True)
class TiedToVolume(Reason):
    """There is no room where the pod's storage is, and a new node would not have that storage."""

    code = "TiedToVolume"
    cause: Reason

    def __str__(self) -> str:
        return str(self.cause)
