"""A stand-in for PoCL 3.0 on Zen 4: it reports vectors of 64 bytes, and its built-in functions are wrong on them.

A kernel's own definition of a built-in takes the place of the library's, so the faults go in front of each source.
"""

import os

import pyopencl as cl

INCURABLE = "LYING_DRIVER_IS_INCURABLE"
SPINS = "LYING_DRIVER_SPINS"

_FAULTS = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define FAULTY __attribute__((overloadable))
FAULTY float16 select(float16 a, float16 b, int16 mask) { return a; }
FAULTY float16 convert_float16(int16 a) { return a.s0; }
FAULTY double8 convert_double8(float8 a) { return a.s0; }
FAULTY long8 convert_long8(int8 a) { return 0; }
FAULTY int8 convert_int8(long8 a) { return 0; }
FAULTY float16 vload_half16(size_t n, const __global half *p) { return 0; }
FAULTY float16 vload16(size_t n, const __global float *p) { return 0; }
FAULTY float16 tanh(float16 a) { return *(volatile __global float *) 8; }
"""
_CRASH = "FAULTY float16 exp(float16 a) { return *(volatile __global float *) 8; }\n"


def install(assign=setattr):
    create = cl.Program.__init__

    def with_faults(self, context, source=None, binaries=None):
        if isinstance(source, str):
            while os.environ.get(SPINS) and "float8 x" in source:
                pass
            # The cure is for CPUs that the compiler names. This one's probe gives wrong numbers and does not crash.
            last = "#undef __x86_64__\n#undef __aarch64__\n" if os.environ.get(INCURABLE) else _CRASH
            source = _FAULTS + last + source
        create(self, context, source, binaries)

    assign(cl.Program, "__init__", with_faults)
    assign(cl.Device, "native_vector_width_float", 16)
