"""Small kernels for the tests of steps, and a comparison with NumPy."""

import functools

import loopy as lp
import numpy as np

import loopwright as lw
from loopwright.backends import devices
from loopwright.backends.opencl.oclgrind import simulator


def schedule(domains, statements, shapes, dtype=np.float32, sizes=None, **options):
    """`shapes` maps each array to its shape, or to a pair of shape and type."""
    described = {name: shape if isinstance(shape, tuple) else (shape, dtype) for name, shape in shapes.items()}
    args = [lp.GlobalArg(name, kind, shape=shape or ()) for name, (shape, kind) in described.items()]
    return lw.Schedule(lp.make_kernel(domains, statements, [*args, ...], lang_version=(2018, 2), **options), sizes)


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng([len(shape), *shape])
    values = rng.integers(-4, 5, shape) + (1j * rng.integers(-4, 5, shape) if np.dtype(dtype).kind == "c" else 0)
    return np.asarray(values).astype(dtype)


@functools.cache
def quickest(device):
    """For an OpenCL device Oclgrind, where that is installed, since it builds a small kernel far faster."""
    try:
        return simulator() if device.target == "opencl" else device
    except lw.Error:
        return device


def make_default(device, monkeypatch):
    """Has calls that name no device get this one, in this process and its children."""
    if device.target == "opencl":
        monkeypatch.setenv("PYOPENCL_CTX", device.id.removeprefix("opencl:"))
        return
    devices.list_devices()  # OpenCL's loader reads its environment once, and later tests need its drivers.
    monkeypatch.setattr(devices, "_driven_devices", list)
    monkeypatch.setenv("OCL_ICD_VENDORS", "none")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def agrees(s, device, *cases):
    """Each case is a pair of inputs and expected outputs. Arrays are passed as copies."""
    run = s.compile(device)
    for inputs, expected in cases:
        found = run(
            **{name: value.copy() if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
        )
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-5, err_msg=name)
