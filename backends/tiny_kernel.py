"""Build and run one tiny kernel on a device. `probe` does this in a process of its own."""

import secrets
import sys

import numpy as np

from loopwright.backends.devices import list_devices, open_runtime
from loopwright.backends.program import Array, Launch, Program

_PROBE_HEADS = {
    "opencl": "__kernel void probe(__global int *out)",
    "cuda": 'extern "C" __global__ void probe(int *out)',
}


def run(device_id: str) -> None:
    runtime = open_runtime({device.id: device for device in list_devices()}[device_id])
    token = 1 + secrets.randbelow(1 << 30)  # New source each time, so that no compiler cache can answer.
    program = Program(
        name="probe",
        target=runtime.device.target,
        source=f"{_PROBE_HEADS[runtime.device.target]}\n{{\n  *out = {token};\n}}\n",
        arguments=(Array(name="out", dtype="int32", shape=("1",), strides=("1",), is_output=True),),
        launches=(Launch(name="probe", arguments=("out",), groups=("1",), items=(1,)),),
    )
    out = np.zeros(1, np.int32)
    buffer = runtime.allocate(out.nbytes)
    runtime.bind(program, {"out": buffer})()
    runtime.read(buffer, out)
    if out[0] != token:
        sys.exit("it gave a wrong value")
