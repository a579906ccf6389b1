"""The probe's other process: it runs a sample of OpenCL's functions on vectors of one width after another."""

import json
import signal
import sys
import time
from collections.abc import Iterator

import numpy as np
import pyopencl as cl

from loopwright.backends.opencl.build import OPTIONS, build
from loopwright.backends.opencl.devices import discover, open_queue
from loopwright.backends.opencl.halves import prelude
from loopwright.common.errors import BuildError

_MOST_LANES = 16
_PATIENCE = 5  # A width may take this many times the processor time of the first.
_TOLERANCE = 1e-3  # The faults looked for give other numbers altogether.

# Every lane differs, and each comparison falls both ways within any two neighbours.
_X = (0.75 + np.arange(_MOST_LANES) / 4) * (-1) ** np.arange(_MOST_LANES)
_Y = 0.5 + np.arange(_MOST_LANES) / 8

_MASKED_LOADS = {
    16: ("__AVX__", "__builtin_ia32_maskloadps((const float4 *) (size_t) {at}, {mask})"),
    32: ("__AVX__", "__builtin_ia32_maskloadps256((const float8 *) (size_t) {at}, {mask})"),
    64: (
        "__AVX512DQ__",
        "__builtin_ia32_loadups512_mask((const float *) (size_t) {at}, (float16) 0, "
        "__builtin_ia32_cvtd2mask512({mask}))",
    ),
}
_MASKED_STORES = {
    16: "__builtin_ia32_maskstoreps((float4 *) (size_t) {at}, {mask}, {value})",
    32: "__builtin_ia32_maskstoreps256((float8 *) (size_t) {at}, {mask}, {value})",
    64: "__builtin_ia32_storeups512_mask((float *) (size_t) {at}, {value}, __builtin_ia32_cvtd2mask512({mask}))",
}

_TARGET = """
#if (defined(__x86_64__) || defined(__i386__)) && !defined(__AVX512F__)
  *lacks_avx512 = 1;
#endif
"""


def _samples(kind: str, n: int, nbytes: int) -> Iterator[tuple[str, str, np.ndarray]]:
    """What each is a sample of, statements that make the vector r from the vectors x and y, and the right r."""
    real, whole = f"{kind}{n}", f"{'int' if kind == 'float' else 'long'}{n}"
    x, y, ints = _X[:n], _Y[:n], f"convert_int{n}(4 * x)"
    yield "selects", "r = select(x, y, x < 0);", np.where(x < 0, y, x)
    yield "selects", f"r = convert_{whole}({ints} < 0) ? y : x;", np.where(x < 0, y, x)
    yield "selects", f"r = ({real})(any(x == x.s{n - 1:x}) + 2 * any(y < 0) + 4 * all(y > 0));", np.full(n, 5)
    yield "conversions", f"r = convert_{real}(convert_{whole}(x));", np.trunc(x)
    yield "conversions", f"r = convert_{real}(convert_float{n}(convert_short{n}(4 * x)));", 4 * x
    yield "conversions", f"r = convert_{real}(convert_float{n}(x));", x
    yield "maths", "r = exp(x);", np.exp(x)
    yield "maths", "r = copysign(y, x);", np.copysign(y, x)
    yield "maths", "r = fma(x, y, y);", x * y + y
    yield "maths", f"r = convert_{real}(clamp(convert_{whole}(4 * x), ({whole}) -5, ({whole}) 9));", (4 * x).clip(-5, 9)
    yield "loads and stores", f"vstore{n}(vload{n}(0, in_{kind}) + y, 0, AT); r = READ(AT);", x + y
    yield "half loads and stores", f"vstore_half{n}(x, 1, halves); r = convert_{real}(vload_half{n}(1, halves));", x
    if nbytes in _MASKED_LOADS:
        feature, load = _MASKED_LOADS[nbytes]
        words = nbytes // 4
        mask = f"as_int{words}(convert_{whole}({ints} < 0))"
        loaded = f"as_{real}({load.format(at=f'in_{kind}', mask=mask)})"
        store = _MASKED_STORES[nbytes].format(at="AT", mask=mask, value=f"as_float{words}(y)")
        lines = f"\n#if defined(__clang__) && defined({feature})\n{store}; r = {loaded} + READ(AT);"
        yield "masked moves", f"{lines}\n#else\nr = x < 0 ? x + y : 0;\n#endif\n", np.where(x < 0, x + y, 0)


def _faults(queue: cl.CommandQueue, kinds: dict[str, int], nbytes: int, sound_bytes: int) -> tuple[str, bool]:
    """What is wrong on vectors of `nbytes`, and whether the compiler is for an x86 with no AVX-512."""
    lanes = {kind: nbytes // size for kind, size in kinds.items() if nbytes // size <= _MOST_LANES}
    parameters, lines, arrays, rows = ["__global int *lacks_avx512", "__global half *halves"], [_TARGET], [], []
    for kind, n in lanes.items():
        samples = list(_samples(kind, n, nbytes))
        out = np.zeros((len(samples), n), f"f{kinds[kind]}")
        parameters += [f"__global const {kind} *in_{kind}", f"__global {kind} *out_{kind}"]
        arrays += [np.concatenate([_X, _Y]).astype(out.dtype), out]
        # Vectors come and go a lane at a time, so that only the sample itself calls a function.
        read = ", ".join(f"(p)[{lane}]" for lane in range(n))
        write = " ".join(f"AT[{lane}] = r.s{lane:x};" for lane in range(n))
        lines.append(f"#undef READ\n#define READ(p) ({kind}{n})({read})")
        lines.append(f"{{ {kind}{n} x = READ(in_{kind}), y = READ(in_{kind} + {_MOST_LANES}), r;")
        for row, (what, statements, expected) in enumerate(samples):
            lines.append(f"{{ __global {kind} *AT = out_{kind} + {row * n}; {statements} {write} }}")
            rows.append((what, out[row], expected))
        lines.append("}")
    pragma = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" * ("double" in lanes)
    source = f"{pragma}__kernel void probe({', '.join(parameters)})\n{{\n" + "\n".join(lines) + "\n}\n"
    arrays = [np.zeros(1, np.int32), np.zeros(2 * _MOST_LANES, np.float16), *arrays]

    kernel = cl.Kernel(build(queue.context, queue.device, prelude(source, sound_bytes) + source, OPTIONS), "probe")
    buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for array in arrays]
    for index, buffer in enumerate(buffers):
        kernel.set_arg(index, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
    for array, buffer in zip(arrays, buffers, strict=True):
        cl.enqueue_copy(queue, array, buffer)
    wrong = dict.fromkeys(what for what, got, expected in rows if not np.allclose(got, expected, rtol=_TOLERANCE))
    return f"gave wrong {', '.join(wrong)}" if wrong else "", bool(arrays[0][0])


def serve(request: str) -> None:
    """Print a line of JSON for each width, up to the first that fails. A crash leaves the lines before it."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    device_id, widths, sound_bytes = json.loads(request)
    device = {device.id: device for device in discover()}[device_id]
    queue, kinds = open_queue(device), {"float": 4} | ({"double": 8} if device.has_double else {})
    allowance = 0.0
    for nbytes in widths:
        # PoCL 3.0 on Zen 4 can loop for ever. Unlike the clock, processor time tells that from a busy machine.
        if device.kind == "cpu" and sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, allowance)
        start = time.process_time()
        try:
            fault, lacks_avx512 = _faults(queue, kinds, nbytes, sound_bytes)
        except BuildError as error:
            fault, lacks_avx512 = f"did not build ({str(error).splitlines()[0][:200]})", False
        print("\nprobed", json.dumps([fault, lacks_avx512]), flush=True)
        if fault:
            return
        allowance = allowance or _PATIENCE * max(time.process_time() - start, 1.0)
