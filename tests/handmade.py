"""Small Programs written by hand, so that the runtime is tested apart from the code generator."""

import dataclasses

from loopwright.backends.c_formulas import in_c
from loopwright.backends.program import C_TYPES, Array, HostLoop, Launch, Program, Scalar
from loopwright.codegen.printers.c_prelude import BASICS, HALF


def vector(name, dtype="float32", length="n", **roles):
    return Array(name=name, dtype=dtype, shape=(length,), strides=("1",), **roles)


def size(name):
    return Scalar(name=name, dtype="int32", is_size=True)


AXPY = Program(
    name="axpy",
    target="opencl",
    source="""
__kernel void __attribute__((reqd_work_group_size(4, 1, 1))) axpy(float const alpha, __global float const *restrict x,
    __global float const *restrict y, __global float *restrict out, int const n)
{
  long i = get_global_id(0);
  if (i < n) out[i] = alpha * x[i] + y[i];
}
""",
    arguments=(
        Scalar(name="alpha", dtype="float32"),
        vector("x", is_input=True),
        vector("y", is_input=True),
        vector("out", is_output=True),
        size("n"),
    ),
    launches=(Launch(name="axpy", arguments=("alpha", "x", "y", "out", "n"), groups=("(n + 3) // 4",), items=(4,)),),
)

# Adds each row of `a`, whose rows are `lda` apart, to `sums`, and copies its upper triangle to column-major `upper`.
ROWS = Program(
    name="rows",
    target="opencl",
    source="""
__kernel void rows(__global float const *restrict a, __global float *restrict sums, __global float *restrict upper,
    int const m, int const n, int const lda)
{
  int i = get_group_id(0);
  for (int j = 0; j < n; ++j) {
    sums[i] += a[i * lda + j];
    if (j >= i) upper[i + j * m] = a[i * lda + j];
  }
}
""",
    arguments=(
        Array(name="a", dtype="float32", shape=("m", "n"), strides=("lda", "1"), is_input=True),
        vector("sums", length="m", is_input=True, is_output=True),
        Array(name="upper", dtype="float32", shape=("m", "n"), strides=("1", "m"), is_output=True),
        *map(size, ("m", "n", "lda")),
    ),
    launches=(Launch(name="rows", arguments=("a", "sums", "upper", "m", "n", "lda"), groups=("m",), items=(1,)),),
)

# For t in range(steps): u = reversed(u) + t, through a temporary.
FLIPS = Program(
    name="flips",
    target="opencl",
    source="""
__kernel void __attribute__((reqd_work_group_size(1, 1, 1))) flip(__global int const *restrict u,
    __global int *restrict scratch, int const n)
{
  scratch[get_group_id(0)] = u[n - 1 - get_group_id(0)];
}
__kernel void __attribute__((reqd_work_group_size(8, 1, 1))) flip_back(__global int const *restrict scratch,
    int const t, __global int *restrict u, int const n)
{
  if (get_global_id(0) < n) u[get_global_id(0)] = scratch[get_global_id(0)] + t;
}
""",
    arguments=(vector("u", "int32", is_input=True, is_output=True), size("n"), size("steps")),
    temporaries=(vector("scratch", "int32"),),
    launches=(
        HostLoop(
            counter="t",
            start="0",
            stop="steps",
            body=(
                Launch(name="flip", arguments=("u", "scratch", "n"), groups=("n",), items=(1,)),
                Launch(name="flip_back", arguments=("scratch", "t", "u", "n"), groups=("(n + 7) // 8",), items=(8,)),
            ),
        ),
    ),
    assumptions=("steps <= 100",),
)

# out = w * z * h where `keep` (or `keep_all`), and 0 elsewhere.
TYPES = Program(
    name="types",
    target="opencl",
    source="""
__kernel void types(float2 const w, char const keep_all, __global float const *restrict z,
    __global half const *restrict h, __constant char *restrict keep, __global float *restrict out)
{
  int i = get_group_id(0);
  float scale = keep_all || keep[i] ? vload_half(i, h) : 0;
  out[2 * i] = scale * (w.x * z[2 * i] - w.y * z[2 * i + 1]);
  out[2 * i + 1] = scale * (w.x * z[2 * i + 1] + w.y * z[2 * i]);
}
""",
    arguments=(
        Scalar(name="w", dtype="complex64"),
        Scalar(name="keep_all", dtype="bool"),
        vector("z", "complex64", is_input=True),
        vector("h", "float16", is_input=True),
        vector("keep", "bool", is_input=True, is_constant=True),
        vector("out", "complex64", is_output=True),
        size("n"),
    ),
    launches=(Launch(name="types", arguments=("w", "keep_all", "z", "h", "keep", "out"), groups=("n",), items=(1,)),),
)

_OPENCL_IN_C = """
#define __kernel static
#define __global
#define __constant const
#define reqd_work_group_size(x, y, z)
#define get_group_id(axis) group
#define get_local_id(axis) item
#define get_global_id(axis) (group * items + item)
#define half lw_half
#define vload_half(at, halves) lw_from_half((halves)[at])
typedef struct { float x, y; } float2;
static _Thread_local long group, item, items;
static long formula_div(long a, long b) { return a / b; }
"""


def on(device, program):
    """One of these Programs for the device's target. In C, a plain loop runs its work-items in turn."""
    if device.target == "opencl":
        return program
    fields = "".join(f"  {_c_type(each)} {each.name};\n" for each in (*program.arguments, *program.temporaries))
    entry = f"""
typedef struct {{\n{fields}}} lw_arguments;
const long lw_scratch_bytes = 128;
void lw_run(const lw_arguments *given)\n{{\n{_launches(program.launches)}}}
"""
    return dataclasses.replace(program, target="c", source=f"{BASICS}{HALF}{_OPENCL_IN_C}{program.source}{entry}")


def _c_type(argument):
    return (
        "void *" if isinstance(argument, Array) else {**C_TYPES, "complex64": "float2", "bool": "char"}[argument.dtype]
    )


def _launches(body, counters=()):
    def number(formula):
        return in_c(formula, "formula", lambda name: name if name in counters else f"given->{name}")

    text = ""
    for node in body:
        if isinstance(node, HostLoop):
            text += f"for (int {node.counter} = {number(node.start)}; {node.counter} < {number(node.stop)}; "
            text += f"++{node.counter}) {{\n{_launches(node.body, (*counters, node.counter))}}}\n"
        else:
            text += f"for (group = 0, items = {node.items[0]}; group < {number(node.groups[0])}; ++group)\n"
            text += f"  for (item = 0; item < items; ++item) {node.name}({', '.join(map(number, node.arguments))});\n"
    return text
