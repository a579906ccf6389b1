"""A plain description of a device: all that recipes and limit checks may know about it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

Target = Literal["opencl", "cuda", "c"]

MAX_LANES = 16

NATIVE = "native"
"""The id of the device that runs C on this CPU."""


@dataclass(frozen=True, kw_only=True)
class Device:
    """The defaults describe a modest CPU, which stands in when a schedule is made with no device."""

    id: str = "generic"
    """What `device=` takes to open it again, such as ``opencl:0:0``."""
    name: str = "generic CPU"
    vendor: str = ""
    driver: str = ""
    target: Target = "opencl"
    kind: Literal["cpu", "gpu", "simulator"] = "cpu"
    compute_units: int = 4
    vector_bytes: int = 32
    """Width of a vector register on a CPU, and of the widest load on a GPU."""
    sound_vector_bytes: int = 0
    """The widest vector on which an OpenCL driver's built-in functions are right, if wider ones were found wrong."""
    warp_size: int = 1
    max_group_size: int = 1024
    max_group_shape: tuple[int, ...] = (1024, 1024, 64)
    local_bytes: int = 32 << 10
    constant_bytes: int = 64 << 10
    private_bytes: int = 1 << 20
    """Private memory that one work-group may hold in all."""
    item_private_bytes: int | None = None
    """Private memory for one work-item, where that has a limit of its own, as on GPUs."""
    cache_bytes: int = 8 << 20
    max_array_bytes: int = 2 << 30
    global_bytes: int = 8 << 30
    has_double: bool = True
    arch: str = ""
    """The instruction set, such as ``sm_90`` or ``avx2``, where that is known."""
    max_groups: tuple[int, ...] = ()
    """Work-groups along each axis of a launch, where they are limited."""
    unit_groups: int = 0
    """The work-groups that one compute unit holds at once. This and the next three are known under CUDA only."""
    unit_items: int = 0
    unit_registers: int = 0
    unit_local_bytes: int = 0
    vector_registers: int = 0
    """Of one CPU core. This and the next are known on the native device only."""
    core_cache_bytes: int = 0
    """The second-level cache, or a core's share of it."""
    is_integrated: bool = False
    """Whether it is an OpenCL GPU that has no memory of its own."""
    max_constant_arguments: int = 8
    """Of one function, on an OpenCL GPU."""

    @property
    def is_opencl_gpu(self) -> bool:
        return (self.target, self.kind) == ("opencl", "gpu")

    def vector_width(self, dtype: DTypeLike) -> int:
        """Lanes in one vector of `dtype`. Complex parts take a vector each, and half computes as float32."""
        dtype = np.dtype(dtype)
        lane_bytes = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
        return max(2, min(MAX_LANES, self.vector_bytes // max(lane_bytes, 4)))
