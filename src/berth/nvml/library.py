"""Opens NVML, and turns its many kinds of "not available" into None."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref
from typing import Any, NamedTuple, TypeAlias

from berth.model.errors import BadInput

Handle: TypeAlias = Any
"""NVML's pointer to one GPU."""

_RECOVERY_ACTION = 230
"""NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings do not name."""


class NoNvml(BadInput):
    """This machine's GPUs cannot be read at all."""


class Memory(NamedTuple):
    total: int
    reserved: int
    """The part of the total that the driver keeps for itself."""
    used: int


class Nvml:
    def __init__(self, api: Any) -> None:
        self.api = api
        """The `pynvml` module, which is an optional dependency."""
        self.count: int = api.nvmlDeviceGetCount()

    def ask(self, question: str, *arguments: object) -> Any:
        """What `nvmlDeviceGet<question>` answers, or None where the card or the driver cannot say."""
        try:
            return getattr(self.api, f"nvmlDeviceGet{question}")(*arguments)
        except (self.api.NVMLError, UnicodeDecodeError):  # Some drivers return a name that is not valid text.
            return None

    def handles(self) -> list[Handle | None]:
        return [self.ask("HandleByIndex", index) for index in range(self.count)]

    def driver_version(self) -> str:
        with suppress(self.api.NVMLError):
            return str(self.api.nvmlSystemGetDriverVersion())
        return ""

    def memory(self, handle: Handle) -> Memory | None:
        if memory := self.ask("MemoryInfo", handle, self.api.nvmlMemory_v2):
            return Memory(memory.total, memory.reserved, memory.used)
        # Drivers before 510 have only this form. Their total already leaves out what they reserve.
        memory = self.ask("MemoryInfo", handle)
        return Memory(memory.total, 0, memory.used) if memory else None

    def recovery_action(self, handle: Handle) -> int | None:
        """What the driver says must be done to the card, 0 for nothing. Older drivers do not say."""
        values = self.ask("FieldValues", handle, [_RECOVERY_ACTION])
        return values[0].value.uiVal if values and not values[0].nvmlReturn else None

    def fabric(self, handle: Handle) -> Any:
        if not hasattr(self.api, "c_nvmlGpuFabricInfoV_t"):  # older bindings
            return None
        info = self.api.c_nvmlGpuFabricInfoV_t()
        return None if self.ask("GpuFabricInfoV", handle, byref(info)) is None else info


@contextmanager
def open_nvml() -> Iterator[Nvml]:
    try:
        import pynvml
    except ImportError:
        raise NoNvml(
            "reading this machine's GPUs needs nvidia-ml-py; run `pip install 'berth-scheduler[agent]'`"
        ) from None
    try:
        try:
            pynvml.nvmlInit()
            nvml = Nvml(pynvml)
        except pynvml.NVMLError as error:
            raise NoNvml(_advice(pynvml, error)) from None
        yield nvml
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _advice(api: Any, error: Any) -> str:
    known = {
        api.NVML_ERROR_LIBRARY_NOT_FOUND: (
            "NVIDIA's library libnvidia-ml.so.1 was not found; install the NVIDIA driver or, in a container, "
            "mount the driver's libraries and put them on LD_LIBRARY_PATH"
        ),
        api.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded; check that `nvidia-smi` works here",
        api.NVML_ERROR_NO_PERMISSION: "the NVIDIA driver refused access; check that this user can open /dev/nvidiactl",
        api.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
            "the NVIDIA library and the loaded driver differ in version, as after an upgrade; reboot the machine"
        ),
    }
    return known.get(error.value, f"NVML did not start ({error}); check that `nvidia-smi` works here")
