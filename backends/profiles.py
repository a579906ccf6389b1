"""Descriptions of devices that need not be there, so that recipes and limits can be worked out for them."""

from dataclasses import replace
from typing import Any

from loopwright.backends.device import Device

# A GPU reserves this much for every thread that it can hold at once, which comes to gigabytes.
GPU_ITEM_PRIVATE_BYTES = 16 << 10

_GPU = Device(
    kind="gpu",
    driver="profile",
    vector_bytes=16,
    private_bytes=1024 * GPU_ITEM_PRIVATE_BYTES,
    item_private_bytes=GPU_ITEM_PRIVATE_BYTES,
)


def nvidia_gpu(*, global_bytes: int, **fields: Any) -> Device:
    """The defaults are what all of NVIDIA's current GPUs have in common."""
    common = replace(_GPU, vendor="NVIDIA", target="cuda", warp_size=32, max_groups=(2**31 - 1, 65535, 65535))
    return replace(
        common, global_bytes=global_bytes, max_array_bytes=global_bytes, **{"unit_registers": 65536, **fields}
    )


def _nvidia(arch: str, name: str, units: int, shared_kib: int, cache_mib: int, gib: int) -> Device:
    return nvidia_gpu(
        id=arch,
        arch=arch,
        name=f"{arch} profile ({name})",
        compute_units=units,
        local_bytes=(shared_kib - 1) << 10,
        cache_bytes=cache_mib << 20,
        global_bytes=gib << 30,
        unit_groups=32,
        unit_items=2048,
        unit_local_bytes=shared_kib << 10,
    )


PROFILES = {
    profile.id: profile
    for profile in (
        _nvidia("sm_80", "A100", units=108, shared_kib=164, cache_mib=40, gib=40),
        _nvidia("sm_90", "H100", units=132, shared_kib=228, cache_mib=50, gib=80),
        replace(
            _GPU,
            id="gfx90a",
            arch="gfx90a",
            name="gfx90a profile (MI210)",
            vendor="AMD",
            compute_units=104,
            warp_size=64,
            max_group_size=256,
            local_bytes=64 << 10,
            max_array_bytes=48 << 30,
            global_bytes=64 << 30,
        ),
    )
}

EMULATOR = replace(PROFILES["sm_90"], id="cuda-cpu", name="CUDA emulator", driver="g++", kind="simulator")
"""Runs CUDA source on the host, within the limits of sm_90."""
