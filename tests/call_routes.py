"""Every way to call a kernel: `Compiled`, exported modules and exported C, on each runtime."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import islpy
import loopy as lp
import numpy as np
import portfolios
import pytest

import loopwright as lw
from loopwright.backends.call import Compiled
from loopwright.backends.export.formats import write
from loopwright.backends.program import Array
from loopwright.common.errors import InputError


def arrays(names, dtype="float32", shape="n", **options):
    return lp.GlobalArg(names, dtype, shape, **options)


BODY = np.dtype([("kind", "int16"), ("spare", "uint8", 9), ("mass", "float64")], align=True)
DOUBLE4 = np.dtype({"names": ["s0", "s1", "s2", "s3"], "formats": ["float64"] * 4, "titles": [*"xyzw"]})
"""As pyopencl has it."""

KERNELS = {
    "axpy": (
        "{[i]: 0<=i<n}",
        "out[i] = alpha*x[i] + y[i]",
        [lp.ValueArg("alpha", "float32"), arrays("x,y,out"), lp.ValueArg("n", "int32")],
    ),
    # Adds the rows of `a`, which are `lda` apart, to `sums`, and copies its upper triangle to column-major `upper`.
    "rows": (
        "{[i,j]: 0<=i<m and 0<=j<n}",
        "sums[i] = sums[i] + a[i,j]\nif j >= i\nupper[i,j] = a[i,j]\nend",
        [
            arrays("a", shape="m,n", strides="lda,1"),
            arrays("sums", shape="m"),
            arrays("upper", shape="m,n", order="F"),
            lp.ValueArg("m,n,lda", "int32"),
        ],
    ),
    "flips": (
        "{[t,i,j]: 0<=t<steps and 0<=i,j<n}",
        "for t\nv[i] = u[n-1-i] + t\n... gbarrier\nu[j] = v[j]\n... gbarrier\nend",
        [
            arrays("u", "int32"),
            lp.ValueArg("n,steps", "int32"),
            lp.TemporaryVariable("v", "int32", ("n",), address_space=lp.AddressSpace.GLOBAL),
        ],
    ),
    "types": (
        "{[i]: 0<=i<n}",
        "out[i] = w * z[i] * h[i] if keep_all or keep[i] else 0",
        [
            *(lp.ValueArg("w", "complex64"), lp.ValueArg("keep_all", "bool")),
            *(arrays("z,out", "complex64"), arrays("h", "float16"), arrays("keep", "bool"), lp.ValueArg("n", "int32")),
        ],
    ),
    "total": ("{[i]: 0<=i<n}", "out = sum(i, x[i])", [arrays("x"), arrays("out", shape=()), lp.ValueArg("n", "int32")]),
    "spaced": (
        "{[i]: 0<=i<n}",
        "out[i] = 2*x[i]",
        [arrays("x", strides="(incx,)"), arrays("out", strides="(inc,)"), lp.ValueArg("n,incx,inc", "int32")],
    ),
    "lag": (
        "{[i]: 0<=i<n and h>=0}",
        "out[i] = x[i+h] - x[i]",
        [arrays("x", shape="n+h"), arrays("out"), lp.ValueArg("n,h", "int32")],
    ),
    "automatic": (
        "{[i,j,c]: 0<=i<m and 0<=j<n and 0<=c<3}",
        "out[i,j] = 2*a[i,j]\nturned[i,c] = points[i,2-c] * weights[c]",
        [
            arrays("a,out", shape="m,n", dim_tags="stride:auto,stride:auto", offset=lp.auto),
            arrays("points,turned", shape="m,3", dim_tags="c,vec", alignment=16),
            lp.ConstantArg("weights", "float32", shape=(3,)),
            lp.ValueArg("m,n", "int32"),
        ],
    ),
    "open": (
        "{[i,j]: 0<=i<m and 0<=j<3}",
        "out[inc*(3*i + j)] = a[i,j] + b[i,j]",
        [
            arrays("a", shape=None, strides="1,m"),
            arrays("b", shape=(None, 3), strides="3,1"),
            arrays("out", shape=None),
            lp.ValueArg("m,inc", "int32"),
        ],
    ),
    # `BIAS` is a macro, which its build options define.
    "shifted": (
        "{[i]: 0<=i<n}",
        [
            lp.CInstruction("", "bias = BIAS;", assignees="bias"),
            "out[i] = gain*x[i] + bias",
        ],
        [
            arrays("x", offset="start"),
            arrays("out"),
            *(lp.ValueArg("gain", "float32"), lp.ValueArg("n,start", "int32"), lp.TemporaryVariable("bias", "int32")),
        ],
    ),
    "parts": (
        "{[d,i]: 0<=d<2 and 0<=i<n}",
        "out[d,i] = x[1-d,i] + d",
        [arrays("x,out", shape="2,n", dim_tags="sep,c"), lp.ValueArg("n", "int32")],
    ),
    "structs": (
        "{[i]: 0<=i<n}",
        "out[i].mass = bodies[i].mass * unit.mass\nout[i].kind = bodies[i].kind + unit.kind + more",
        [arrays("bodies,out", BODY), lp.ValueArg("more", "int8"), lp.ValueArg("unit", BODY), lp.ValueArg("n", "int32")],
    ),
    "vectors": (
        "{[i]: 0<=i<n}",
        "out[i] = x[i]\nlast[i] = shift.s3 + x[i].s0",
        [
            *(arrays("x", DOUBLE4), lp.ValueArg("n", "int32"), lp.ValueArg("shift", DOUBLE4)),
            *(arrays("out", DOUBLE4), arrays("last", "float64")),
        ],
    ),
}
OPTIONS = {
    "flips": {"assumptions": "steps <= 100"},
    "shifted": {
        "assumptions": islpy.BasicSet("[gain, n] -> {: 0 < gain <= 9}"),
        "options": lp.Options(build_options=["-D BIAS=(2+3)", "-cl-mad-enable"]),
    },
}
DEFAULTS = {"flips": {"n": 999, "steps": 3}, "lag": {"n": 5, "h": 2}}


@functools.cache
def program_of(name, target):
    options = {"name": name, "lang_version": (2018, 2), "seq_dependencies": True, **OPTIONS.get(name, {})}
    kernel = lp.make_kernel(*KERNELS[name], **options)
    s = lw.Schedule(kernel)
    return (s.split("i", 8, outer="g.0", inner="l.0") if name == "axpy" else s).program(target)


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="loopwright-contract-")


def exported(name, device, suffix):
    path = Path(scratch().name, f"{name}_{device.target}{suffix}")
    portfolio = portfolios.in_order(device, program_of(name, device.target), defaults=DEFAULTS.get(name, {}))
    write(portfolio, path, "tuned")
    return path


@functools.cache
def module_of(name, device):
    spec = importlib.util.spec_from_file_location(name, exported(name, device, ".py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    if device.target == "cuda":
        portfolios.show_to_stand_in(module)
    return module


class RefusedInC(Exception):
    pass


_FROM_PYTHON = """
#include "{header}"
static tuned_plan plan;
int start(cl_command_queue queue) {{ return tuned_create(&plan, queue); }}
int launch({parameters}) {{ return tuned_launch(&plan, {names}); }}
"""


@functools.cache
def c_function(name, device, queue):
    """Exported C, called by name. It must be given every argument, and its arrays are taken on trust."""
    program, header = program_of(name, device.target), exported(name, device, ".h")
    source, built, libraries = header.with_suffix(".c"), header.with_suffix(".so"), ["-lm"]
    if queue:
        libraries = portfolios.opencl_loader()
        types = {
            each.name: {"float32": "float", "int32": "int", "int8": "char"}.get(each.dtype, "void *")
            for each in program.arguments
        }
        types |= dict.fromkeys([array.name for array in program.arrays], "cl_mem")
        parameters = ", ".join(f"{kind} {each}" for each, kind in types.items())
        source.write_text(_FROM_PYTHON.format(header=header, parameters=parameters, names=", ".join(types)))
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", source, "-o", built, *libraries], check=True)
    library, plan = ctypes.CDLL(str(built)), ctypes.pointer(ctypes.c_void_p())
    assert not (library.start(ctypes.c_void_p(queue.int_ptr)) if queue else library.tuned_create(plan, 1))

    def call(**args):
        passed, held = [], []
        for each in program.arguments:
            value = args[each.name]
            if not isinstance(each, Array) and each.members:
                held.append(np.array([value], each.numpy_dtype))
                passed.append(ctypes.c_void_p(held[-1].ctypes.data))
            elif not isinstance(each, Array):
                passed.append(np.ctypeslib.as_ctypes_type(each.dtype)(value))
            elif queue:
                whole = value.base_data
                held.append(whole.get_sub_region(value.offset, whole.size - value.offset) if value.offset else whole)
                passed.append(ctypes.c_void_p(held[-1].int_ptr))
            else:
                passed.append(ctypes.c_void_p(value.ctypes.data))
        if status := library.launch(*passed) if queue else library.tuned_launch(plan, *passed):
            raise RefusedInC(f"the launch gave {status}")
        return {array.name: args[array.name] for array in program.arrays if array.is_output}

    return call


class Route(NamedTuple):
    kernel: Callable
    """Gives the function for one of `KERNELS`."""
    put: Callable
    """Makes the route's kind of array from one of NumPy's."""
    form: str

    def refuses(self, message):
        """A module's callers may catch either of two types, and C gives only a code."""
        if self.form == "c":
            return pytest.raises(RefusedInC)
        if self.form == "compiled":
            return pytest.raises(InputError, match=message)
        return pytest.raises(TypeError, match=message, check=lambda error: isinstance(error, ValueError))


ON_NUMPY = [
    *("compiled-native", "compiled-opencl", "compiled-emulator", "compiled-gpu"),
    *("module-native", "module-opencl", "module-gpu"),
]
ON_DEVICE = ["compiled-opencl-arrays", "compiled-gpu-cupy", "compiled-gpu-torch", "module-opencl-arrays"]
ON_INTERFACE = ["module-gpu-cupy"]
"""It can neither allocate a device array nor copy one."""
IN_C = ["c-native", "c-opencl-arrays"]


def on(*groups):
    names = [name for group in groups for name in group]
    routes = [pytest.param(name, marks=[pytest.mark.gpu] * ("gpu" in name)) for name in names]
    return pytest.mark.parametrize("route", routes, indirect=True)


everywhere = on(ON_NUMPY, ON_DEVICE, ON_INTERFACE, IN_C)
in_python = on(ON_NUMPY, ON_DEVICE, ON_INTERFACE)
with_copies = on(ON_NUMPY, ON_DEVICE)


def open_route(request):
    form, place, *kind = request.param.split("-")
    queue, put = request.getfixturevalue("queue") if place == "opencl" else None, np.copy
    device = portfolios.gpu() if place == "gpu" else request.getfixturevalue(place)
    if kind == ["arrays"]:
        put = functools.partial(pytest.importorskip("pyopencl.array").to_device, queue)
    elif kind == ["cupy"]:
        put = pytest.importorskip("cupy").asarray
    elif kind == ["torch"]:
        if "STAND_IN_FOLDER" in os.environ or not (torch := pytest.importorskip("torch")).cuda.is_available():
            pytest.skip("needs PyTorch on a GPU")
        put = lambda array: torch.tensor(array).cuda()  # noqa: E731
    kernel = {
        "compiled": lambda name: Compiled(program_of(name, device.target), queue or device, DEFAULTS.get(name)),
        "module": lambda name: module_of(name, device).Kernel(*[queue] * bool(queue)),
        "c": lambda name: c_function(name, device, queue),
    }
    return Route(kernel[form], put, form)
