"""The prelude that calls built-in functions on halves changes no result, and mends a real mismatch."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from loopwright.backends.devices import resolve
from loopwright.backends.opencl import halves
from loopwright.backends.opencl.halves import prelude, widest_vector
from loopwright.common.errors import BuildError, DeviceError

cl = pytest.importorskip("pyopencl")

# One of each kind of signature. x and y are float16, k is int16, and `at` holds x.
CALLS = """sin(x); atan2(x, y); fmax(x, 0.5f); mix(x, y, 0.25f); step(0.5f, x); smoothstep(0.f, 1.f, x); pown(y, k);
    ldexp(x, 2); ilogb(x); sincos(x, &t) + t; frexp(x, &m) + convert_float16(m); isless(x, y); abs(k); max(k, 1);
    clamp(k, -1, 2); upsample(convert_short16(k), (ushort16) 1); select(x, y, k); (int16) (any(k) + 2 * all(k));
    convert_uchar16_sat_rte(100 * x); vload16(1, at); shuffle(x, as_uint16(k)); shuffle2(x.lo, y.hi, as_uint16(k));
    (vstore16(x, 0, own), vload16(0, own)); (vstore_half16_rtz(x, 0, (half *) own), vload_half16(0, (half *) own))"""


@pytest.fixture(scope="module")
def cpu():
    try:
        device = resolve("opencl")
    except DeviceError as error:
        pytest.skip(f"no OpenCL device works: {error}")
    if not device.driver.startswith("PoCL") or device.kind != "cpu":
        pytest.skip("the prelude is tested on PoCL")
    return device


def built(device, source):
    from loopwright.backends.opencl.build import OPTIONS, build
    from loopwright.backends.opencl.devices import open_queue

    queue = open_queue(device)
    return queue, build(queue.context, queue.device, source, OPTIONS)


@pytest.mark.parametrize(
    ("source", "nbytes"),
    [
        ("float x; long n16;", 0),
        ("float8 x; convert_long8(m)", 64),
        ("convert_int16_sat(x)", 64),
        ("LW_UNALIGNED(double, 16)", 128),
        ("vstore_half16(vload_half16(0, p), 0, q)", 64),
        ("__global double const *p; vstore8(vload8(0, p), 0, q)", 64),
        ("double3 x;", 32),
    ],
)
def test_the_widest_vector(source, nbytes):
    assert widest_vector(source) == nbytes


def test_halves_give_what_whole_vectors_do(cpu):
    calls = CALLS.split(";")
    lines = "".join(f"  out[{row}] = convert_float16({call});\n" for row, call in enumerate(calls))
    source = f"""__kernel void calls(__global float16 *in, __global float16 *out) {{
        __global float *at = (__global float *) in; float own[16];
        float16 x = in[0], y = in[1], t; int16 k = convert_int16(3 * x), m;\n{lines}}}"""
    given, results = np.concatenate([np.linspace(-2, 2, 16), np.linspace(0.5, 1.5, 16)]).astype("f4"), []
    for sound_bytes in (cpu.sound_vector_bytes, 16):
        queue, program = built(cpu, prelude(source, sound_bytes) + source)
        results.append(np.zeros((len(calls), 16), "f4"))
        buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a) for a in (given, results[-1])]
        cl.Kernel(program, "calls")(queue, (1,), (1,), *buffers)
        cl.enqueue_copy(queue, results[-1], buffers[1])
    np.testing.assert_allclose(results[1], results[0], rtol=1e-5, atol=1e-6)


def test_every_overload_compiles_and_what_has_no_halves_is_refused(cpu):
    names = " ".join(f"{name}()" for name in halves._SIGNATURES)
    source = f"// {names} vload3() vloada_half8() vstorea_half16() convert_long3() convert_double16_rtn()\n"
    built(cpu, prelude(source, 16) + "__kernel void nothing() {}")
    source = "__kernel void norm(__global double4 *x) { *x = length(*x); }"
    with pytest.raises(BuildError, match="wrong on wide vectors on this driver"):
        built(cpu, prelude(source, 16) + source)


MISMATCHED = """
import json, numpy as np, loopy as lp, loopwright as lw
knl = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = exp(x[i]) * z[i] if z[i] > 0 else x[i]", lang_version=(2018, 2))
s = lw.Schedule(lp.add_dtypes(knl, {"x": "f4", "z": "f8"}), device="opencl").vectorize("i", width=16)
x, z = np.linspace(-2, 2, 99, dtype="f4"), np.cos(np.arange(99.0))
is_right = np.allclose(s.compile()(x=x, z=z)["y"], np.where(z > 0, np.exp(x) * z, x))
print(json.dumps([s.device.vector_bytes, s.device.sound_vector_bytes, is_right]))
"""


@pytest.mark.slow
def test_a_library_built_for_narrower_registers_than_the_kernels(cpu, tmp_path):
    """The fault of Zen 4, one size down: the wheel's own SSE2 library in place of its AVX2 one."""
    site = Path(cl.__file__).parent.parent
    wheel = site / "pocl_binary_distribution" / ".libs"
    if not (wheel.is_dir() and cpu.driver.startswith("PoCL 3.0") and platform.machine() == "x86_64"):
        pytest.skip("it is made from the files of the PoCL wheel")
    if cpu.vector_bytes < 32:
        pytest.skip("this CPU has no AVX")
    for path in (*(site / "pyopencl" / ".libs").glob("libpocl*"), *wheel.glob("lib*"), *wheel.glob("share/pocl/*")):
        link = tmp_path / path.relative_to(site)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(next(wheel.rglob("*-sse2.bc")) if path.suffix == ".bc" else path)
    (tmp_path / "pocl.icd").write_text(f"{next(tmp_path.rglob('libpocl*'))}\n")
    folders = dict.fromkeys(("LOOPWRIGHT_CACHE_DIR", "POCL_CACHE_DIR"), str(tmp_path / "cache"))
    environment = os.environ | folders | {"OCL_ICD_VENDORS": str(tmp_path / "pocl.icd")}
    done = subprocess.run([sys.executable, "-c", MISMATCHED], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [16, 16, True]
