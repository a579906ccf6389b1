"""Compiling CUDA source with NVRTC, which needs no driver and no GPU."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from loopwright.backends.cuda.launches import build_options
from loopwright.backends.device import Device
from loopwright.backends.program import Program
from loopwright.backends.resources import Resources, occupancy
from loopwright.backends.sizes import Sizes
from loopwright.common.errors import BuildError, DeviceError

INSTALL_BINDINGS = "Install it with: pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'"
# Where both are installed, the bindings load NVRTC 13.
INSTALL_CUDA_12 = "pip uninstall nvidia-cuda-nvrtc && pip install 'cuda-bindings==12.*' nvidia-cuda-nvrtc-cu12"


class Built(NamedTuple):
    cubin: bytes
    ptx: str
    options: tuple[str, ...]
    resources: tuple[Resources, ...]


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError:
        raise DeviceError(f"CUDA needs the package cuda-bindings. {INSTALL_BINDINGS}") from None
    try:
        nvrtc.nvrtcVersion()
    except (OSError, RuntimeError):
        raise DeviceError(f"CUDA needs its compiler, NVRTC. {INSTALL_BINDINGS}") from None
    return nvrtc


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_library(), function)(*arguments)
    if status:
        raise BuildError(f"{function} failed with {status.name}.")
    return results[0] if len(results) == 1 else results


def version() -> str:
    return ".".join(map(str, _call("nvrtcVersion")))


def _check_arch(arch: str) -> None:
    known = sorted(_call("nvrtcGetSupportedArchs"))
    if (number := int(arch.removeprefix("sm_").rstrip("af"))) not in known:
        cure = INSTALL_CUDA_12 if number < known[0] else "pip install --upgrade cuda-bindings nvidia-cuda-nvrtc"
        raise DeviceError(f"NVRTC {version()} cannot compile for {arch}. Install one that can with: {cure}")


def _output(program: Any, kind: str) -> bytes:
    data = bytearray(_call(f"nvrtcGet{kind}Size", program))
    _call(f"nvrtcGet{kind}", program, data)
    return bytes(data)


@functools.lru_cache(maxsize=64)
def compile_source(source: str, arch: str, options: tuple[str, ...]) -> tuple[bytes, str, str]:
    """The machine code, the PTX and the compiler's report."""
    _check_arch(arch)
    flags = [f"--gpu-architecture={arch}", "--std=c++17", "--ptxas-options=-v", *options]
    if tuple(_call("nvrtcVersion")) >= (12, 9):  # An answer from its cache would come without the report.
        flags.append("--no-cache")
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            faults = [line for line in log.splitlines() if re.search("error|fatal", line)]
            raise BuildError("NVRTC refused the code: " + ("\n".join(faults[:5]) or status.name))
        return _output(program, "CUBIN"), _output(program, "PTX").rstrip(b"\0").decode(), log
    finally:
        _call("nvrtcDestroyProgram", program)


def build(
    program: Program,
    device: Device,
    sizes: Sizes | None,
    addresses: Mapping[str, int] | None = None,
    *,
    is_fixed: bool = True,
) -> Built:
    """Compile the variant of `program` for these sizes and addresses, or for any. `device` may be a profile."""
    options = program.build_options
    if sizes is not None:
        options = build_options(program, device, sizes, addresses or {}, is_fixed=is_fixed)
    cubin, ptx, log = compile_source(program.source, device.arch, options)
    reports = dict(re.findall(r"entry function '(\w+)'(.*?)(?=Compiling entry|\Z)", log, re.DOTALL))
    found = []
    for name, launch in {launch.name: launch for launch in program.functions}.items():
        if name not in reports:
            raise BuildError(f"the source of {program.name} has no function {name!r}.")
        registers, threads = _figure(reports[name], "registers"), math.prod(launch.items)
        shared = max(_figure(reports[name], "bytes smem"), launch.local_bytes)
        groups, fraction = occupancy(device, threads, registers, shared)
        found.append(
            Resources(
                function=name,
                threads=threads,
                registers=registers,
                spill_bytes=_figure(reports[name], "bytes spill stores"),
                stack_bytes=_figure(reports[name], "bytes stack frame"),
                shared_bytes=shared,
                resident_groups=groups,
                occupancy=fraction,
            )
        )
    return Built(cubin, ptx, options, tuple(found))


def _figure(report: str, unit: str) -> int:
    found = re.search(rf"(\d+) {unit}", report)
    return int(found[1]) if found else 0
