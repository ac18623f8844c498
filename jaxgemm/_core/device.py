"""What planning needs to know about a device, which need not be present."""

import dataclasses
import re
from typing import Any


@dataclasses.dataclass(frozen=True)
class Device:
    kind: str
    cores: int = 0

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def is_hopper(self) -> bool:
        # A device that is only compiled for has a name but no compute capability.
        return re.search(r"\b(G?H[128]00|H20)", self.kind) is not None


CPU = Device("cpu")
H100 = Device("NVIDIA H100", 132)

_BY_NAME = {
    "cpu": CPU,
    "h100": H100,
    "h200": Device("NVIDIA H200", 132),
    "a100": Device("NVIDIA A100", 108),
    "b200": Device("NVIDIA B200", 148),
    "mi300x": Device("AMD Instinct MI300X", 304),
}


def as_device(device: Any) -> Device:
    """Accepts a name, a JAX device or an abstract one."""
    if isinstance(device, str):
        if device.lower() not in _BY_NAME:
            raise ValueError(f"device must be a JAX device or one of {', '.join(_BY_NAME)}, got {device!r}")
        return _BY_NAME[device.lower()]
    if not hasattr(device, "device_kind"):
        raise TypeError(f"device must be a JAX device or a name such as 'h100', got {device!r}")
    cores = getattr(device, "core_count", None) or getattr(device, "num_cores", None)
    return Device(device.device_kind, cores or H100.cores)
