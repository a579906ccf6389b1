"""A stand-in for libcuda.so.1 that runs kernels on the emulator, and holds its callers to the driver's rules.

It cannot run machine code, so it notes which source NVRTC made each binary from. The folder STAND_IN_FOLDER holds
the library, those notes, and a log of the contexts that were opened.

A kernel whose block has STAND_IN_ILLEGAL_BLOCK threads makes an illegal access. With STAND_IN_HUNGRY_BLOCK threads
its launch runs out of memory. Arrays belong to GPU 0, but for those in `elsewhere`.
"""

import ctypes
import hashlib
import itertools
import json
import math
import os
import threading
import time
import traceback
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE, INVALID_CONTEXT = 1, 2, 3, 101, 201
INVALID_HANDLE, NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS, UNKNOWN = 400, 500, 600, 700, 999
MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL = 2, 8, 9
FOLDER = Path(os.environ["STAND_IN_FOLDER"])
MEMORY = 64 << 20
CONTEXT = 0xC0
ATTRIBUTES = {
    1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535, 9: 65536, 10: 32, 16: 2, 38: 1 << 20,
    39: 2048, 75: 9, 76: 0, 81: 233472, 82: 65536, 97: 232448, 106: 32,
}  # fmt: skip

functions, allocations, objects, streams_used = {}, {}, {}, []
elsewhere, waits = {}, []
"""By address, the attributes of a pointer. And each wait of a stream for another, with the count of launches so far."""
handles = itertools.count(0x1000)
state = {"is_started": False, "sticky": 0}
thread = threading.local()


class Refused(Exception):
    pass


def require(condition, status):
    if not condition:
        raise Refused(status)


def contexts():
    return thread.__dict__.setdefault("contexts", [])


def exported(*types, needs_context=True):
    def register(function):
        def call(*arguments):
            try:
                require(state["is_started"] or function.__name__ == "cuInit", NOT_INITIALIZED)
                if needs_context:
                    require(contexts(), INVALID_CONTEXT)
                    require(not state["sticky"], state["sticky"])
                function(*arguments)
            except Refused as refusal:
                return refusal.args[0]
            except Exception:
                traceback.print_exc()
                return UNKNOWN
            return 0

        functions[function.__name__.encode()] = ctypes.CFUNCTYPE(c_int, *types)(call)

    return register


def new(out, **fields):
    out[0] = next(handles)
    objects[out[0]] = fields


def known(handle):
    require(handle in objects, INVALID_HANDLE)
    return objects[handle]


def on_device(address, nbytes):
    require(any(at <= address and address + nbytes <= at + n for at, (n, _) in allocations.items()), INVALID_VALUE)
    return address


@exported(c_uint, needs_context=False)
def cuInit(flags):
    state["is_started"] = True


@exported(POINTER(c_int), needs_context=False)
def cuDriverGetVersion(out):
    out[0] = int(os.environ.get("STAND_IN_VERSION", 13000))


@exported(POINTER(c_int), needs_context=False)
def cuDeviceGetCount(out):
    out[0] = 1


@exported(POINTER(c_int), c_int, needs_context=False)
def cuDeviceGet(out, ordinal):
    require(ordinal == 0, INVALID_DEVICE)
    out[0] = 0


@exported(c_void_p, c_int, c_int, needs_context=False)
def cuDeviceGetName(out, length, device):
    ctypes.memmove(out, b"Stand-in GPU\0", 13)


@exported(c_void_p, c_int, needs_context=False)
def cuDeviceGetUuid(out, device):
    ctypes.memmove(out, os.environ.get("STAND_IN_UUID", "").encode().ljust(16), 16)


@exported(POINTER(c_int), c_int, c_void_p)
def cuPointerGetAttribute(out, attribute, address):
    out[0] = {MEMORY_TYPE: 2, IS_MANAGED: 0, DEVICE_ORDINAL: 0, **elsewhere.get(address, {})}[attribute]


@exported(POINTER(c_size_t), c_int, needs_context=False)
def cuDeviceTotalMem(out, device):
    out[0] = MEMORY


@exported(POINTER(c_int), c_int, c_int, needs_context=False)
def cuDeviceGetAttribute(out, attribute, device):
    out[0] = ATTRIBUTES[attribute]


@exported(POINTER(c_void_p), c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(out, device):
    with open(FOLDER / "contexts", "a") as log:
        print(os.getpid(), file=log)
    out[0] = CONTEXT


@exported(c_void_p, needs_context=False)
def cuCtxPushCurrent(context):
    require(context == CONTEXT, INVALID_CONTEXT)
    contexts().append(context)


@exported(POINTER(c_void_p), needs_context=False)
def cuCtxPopCurrent(out):
    require(contexts(), INVALID_CONTEXT)
    out[0] = contexts().pop()


@exported(POINTER(c_void_p), needs_context=False)
def cuCtxGetCurrent(out):
    out[0] = contexts()[-1] if contexts() else None


@exported(POINTER(c_void_p), c_size_t)
def cuMemAlloc(out, nbytes):
    require(nbytes > 0, INVALID_VALUE)
    require(nbytes + sum(n for n, _ in list(allocations.values())) <= MEMORY, OUT_OF_MEMORY)
    memory = ctypes.create_string_buffer(b"\xff" * (nbytes + 512))
    out[0] = ctypes.addressof(memory) // 256 * 256 + 256
    allocations[out[0]] = nbytes, memory


@exported(c_void_p)
def cuMemFree(address):
    require(allocations.pop(address, None), INVALID_VALUE)


@exported(c_void_p, c_void_p, c_size_t, c_void_p)
def cuMemcpyHtoDAsync(destination, source, nbytes, stream):
    ctypes.memmove(on_device(destination, nbytes), source, nbytes)


@exported(c_void_p, c_void_p, c_size_t, c_void_p)
def cuMemcpyDtoHAsync(destination, source, nbytes, stream):
    ctypes.memmove(destination, on_device(source, nbytes), nbytes)


@exported(c_void_p, c_void_p, c_size_t, c_void_p)
def cuMemcpyDtoDAsync(destination, source, nbytes, stream):
    ctypes.memmove(on_device(destination, nbytes), on_device(source, nbytes), nbytes)


@exported(c_void_p)
def cuStreamSynchronize(stream):
    pass


@exported(POINTER(c_void_p), c_void_p)
def cuModuleLoadData(out, image):
    # An ELF file ends with its two tables of headers.
    programs, sections = (c_size_t * 2).from_address(image + 32)
    program_size, program_count, section_size, section_count = (ctypes.c_uint16 * 4).from_address(image + 54)
    length = max(programs + program_size * program_count, sections + section_size * section_count)
    new(out, **json.loads(note_of(ctypes.string_at(image, length)).read_text()))


@exported(c_void_p)
def cuModuleUnload(module):
    known(module)
    del objects[module]


@exported(POINTER(c_void_p), c_void_p, c_char_p)
def cuModuleGetFunction(out, module, name):
    require(f"void {name.decode()}(" in known(module)["source"], NOT_FOUND)
    new(out, module=module, name=name.decode(), most_dynamic=48 << 10)


@exported(c_void_p, c_int, c_int)
def cuFuncSetAttribute(function, attribute, value):
    require(attribute == 8 and value <= ATTRIBUTES[97], INVALID_VALUE)
    known(function)["most_dynamic"] = value


@exported(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
def cuLaunchKernel(handle, *rest):
    from loopwright.backends.cuda.emulator import load

    grid, block, (dynamic_bytes, stream, arguments, extra) = rest[:3], rest[3:6], rest[6:]
    function, threads = known(handle), math.prod(block)
    module = known(function["module"])
    require(all(1 <= n <= ATTRIBUTES[2 + axis] for axis, n in enumerate((*block, *grid))), INVALID_VALUE)
    require(threads <= 1024 and dynamic_bytes <= function["most_dynamic"] and not extra, INVALID_VALUE)
    require(str(threads) != os.environ.get("STAND_IN_HUNGRY_BLOCK"), OUT_OF_MEMORY)
    streams_used.append(stream)
    regions = {hex(at): (at, n) for at, (n, _) in list(allocations.items())}
    code = load(module["source"], tuple(module["options"]), dynamic_bytes)
    fault = code.launch(function["name"], grid, block, arguments, regions)
    if fault or str(threads) == os.environ.get("STAND_IN_ILLEGAL_BLOCK"):
        state["sticky"] = ILLEGAL_ADDRESS  # The launch itself succeeds, as on a GPU.


@exported(POINTER(c_void_p), c_uint)
def cuEventCreate(out, flags):
    new(out, time=None, is_waited_for=False)


@exported(c_void_p)
def cuEventDestroy(event):
    known(event)
    del objects[event]


@exported(c_void_p, c_void_p)
def cuEventRecord(event, stream):
    known(event).update(time=time.perf_counter(), is_waited_for=False, stream=stream)


@exported(c_void_p, c_void_p, c_uint)
def cuStreamWaitEvent(stream, event, flags):
    waits.append((stream, known(event)["stream"], len(streams_used)))


@exported(c_void_p)
def cuEventSynchronize(event):
    known(event)["is_waited_for"] = True


@exported(POINTER(c_float), c_void_p, c_void_p)
def cuEventElapsedTime(out, start, end):
    require(known(start)["time"] and known(end)["time"], INVALID_HANDLE)
    require(known(end)["is_waited_for"], NOT_READY)
    out[0] = 1e3 * (known(end)["time"] - known(start)["time"])


def note_of(cubin):
    return FOLDER / f"{hashlib.sha256(cubin).hexdigest()}.json"


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def resolve(name):
    return ctypes.cast(functions.get(name), c_void_p).value


def install():
    library = ctypes.CDLL(str(FOLDER / "libcuda.so.1"))
    c_void_p.in_dll(library, "resolve").value = ctypes.cast(resolve, c_void_p).value

    from loopwright.backends.cuda import nvrtc

    def noting(source, arch, options, compile_source=nvrtc.compile_source):
        compiled = compile_source(source, arch, options)
        draft = FOLDER / f"draft-{os.getpid()}-{threading.get_ident()}"
        draft.write_text(json.dumps({"source": source, "options": options}))
        draft.replace(note_of(compiled[0]))
        return compiled

    nvrtc.compile_source = noting
