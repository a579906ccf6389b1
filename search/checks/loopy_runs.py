"""Run a kernel through loopy's own code generator and executor, as C or as OpenCL. Ours has no part in it."""

import ctypes
import dataclasses
import functools
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import loopy as lp
import numpy as np
from loopy.kernel.data import HardwareConcurrentTag, VectorizeTag
from loopy.schedule.tools import get_kernel_arg_info, get_subkernel_arg_info
from loopy.target.c.c_execution import CCompiler, CExecutor, CompiledCKernel
from loopy.target.opencl import opencl_symbol_mangler
from pymbolic import evaluate
from pytools import memoize_method

from loopwright.backends.device import Device
from loopwright.backends.devices import is_exclusive, resolve
from loopwright.backends.native import compiler
from loopwright.common.errors import BuildError, DeviceError
from loopwright.ir.prepare import without_cache
from loopwright.search.workers.cases import Case, poison
from loopwright.search.workers.spilling import in_memory, spilled

Values = Mapping[str, Any]
Executor = Callable[[Values], dict[str, np.ndarray]]
"""Takes NumPy's arrays and scalars, and returns the outputs. Those that were passed in are written in place."""

_C_FLAGS = (
    *("-O1", "-Werror=implicit-function-declaration", "-Wl,--no-undefined"),
    # Where C leaves the result open, no answer is wrong. The run then ends with a signal.
    *("-fsanitize=shift-exponent,float-cast-overflow,integer-divide-by-zero", "-fsanitize-undefined-trap-on-error"),
)


_HEADERS = "".join(f"#include <{name}.h>\n" for name in ("float", "limits", "math", "stdbool", "stdint"))
"""What OpenCL has built in. loopy's C does not always include it."""


@dataclasses.dataclass(frozen=True)
class Failure:
    reason: str
    is_lasting: bool = True
    is_final: bool = False
    """Whether loopy has no code for the kernel in any language."""


def outputs_of(
    start: Callable[[], Executor], cases: Sequence[Case], size_types: Mapping[str, np.dtype]
) -> Iterator[dict[str, np.ndarray] | Failure]:
    """The flat outputs of each case in turn, up to the first failure."""
    try:
        execute = start()
        for case in cases:
            flat = {
                name: in_memory(case.values[name]) if name in case.values else poison(layout.dtype, layout.count)
                for name, layout in case.layouts.items()
            }
            arrays = {name: case.layouts[name].unpack(memory) for name, memory in flat.items()}
            sizes = {name: size_types[name].type(value) for name, value in case.sizes.items()}
            execute({**case.values, **sizes, **arrays})
            yield {name: spilled(flat[name]) for name in case.outputs}
    except Exception as error:  # loopy refuses kernels with errors of every class.
        yield Failure(brief(error), is_lasting=not isinstance(error, OSError | MemoryError | DeviceError))


def brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__


def with_kernels(unit: lp.TranslationUnit, change: Callable[[lp.LoopKernel], lp.LoopKernel]) -> lp.TranslationUnit:
    """With `change` made to the entry point and to each callee."""
    table = {
        name: entry.copy(subkernel=change(entry.subkernel)) if isinstance(entry, lp.CallableKernel) else entry
        for name, entry in unit.callables_table.items()
    }
    return unit.copy(callables_table=type(unit.callables_table)(table))


def kernels_of(unit: lp.TranslationUnit) -> list[lp.LoopKernel]:
    return [entry.subkernel for entry in unit.callables_table.values() if isinstance(entry, lp.CallableKernel)]


def with_vectors_unrolled(knl: lp.LoopKernel) -> lp.LoopKernel:
    vectors = [name for name in knl.inames if knl.iname_tags_of_type(name, VectorizeTag)]
    return lp.tag_inames(_without_tags(knl, VectorizeTag), dict.fromkeys(vectors, "unr")) if vectors else knl


def _without_tags(knl: lp.LoopKernel, kind: type) -> lp.LoopKernel:
    return knl.copy(
        inames={name: iname.copy(tags=iname.tags - iname.tags_of_type(kind)) for name, iname in knl.inames.items()}
    )


def _for_target(unit: lp.TranslationUnit, target: Any, options: Callable[[list[str]], list[str]]) -> lp.TranslationUnit:
    """With the maths functions of `target`, and without the options that only concern the way it is called."""

    def change(knl: lp.LoopKernel) -> lp.LoopKernel:
        given = knl.options.build_options or ()
        own = {
            "return_dict": True,
            "build_options": options(shlex.split(given if isinstance(given, str) else " ".join(given))),
        }
        quiet = dict.fromkeys(("write_code", "write_wrapper", "edit_code", "no_numpy", "skip_arg_checks"), False)
        return knl.copy(target=target, options=knl.options.copy(**own, **quiet))

    table = dict(unit.callables_table)
    if type(unit.target.get_device_ast_builder()) is not type(builder := target.get_device_ast_builder()):
        if any(knl.state == lp.KernelState.LINEARIZED for knl in kernels_of(unit)):
            raise BuildError(f"it has been linearised for {type(unit.target).__name__}")
        for name, entry in table.items():
            if type(entry).__module__.startswith("loopy.target.") and entry.name in builder.known_callables:
                table[name] = builder.known_callables[entry.name]
            elif isinstance(entry, lp.CallableKernel):  # So that the new functions get their types.
                state = min(entry.subkernel.state, lp.KernelState.CALLS_RESOLVED)
                table[name] = entry.copy(subkernel=entry.subkernel.copy(state=state))
    unit = dataclasses.replace(unit, target=target, callables_table=type(unit.callables_table)(table))
    return with_kernels(unit, change)


def _taken(executor: Any, values: Values) -> dict[str, Any]:
    """loopy finds automatic strides for itself, and wants the parts of a `sep` axis under one name."""
    taken = {name: value for name, value in values.items() if name in executor.separated_entry_knl.arg_dict}
    for whole, parts in (executor.packing_controller.packing_info if executor.sep_info else {}).items():
        if taken.keys() >= {*parts.values()}:
            taken[whole] = {index: taken.pop(part) for index, part in parts.items()}
    return taken


class _CExecutor(CExecutor):
    """loopy's own calls every function, callees too, with all the kernel's arguments. But the one to call takes only
    those that it uses, and then the global temporaries."""

    @memoize_method
    def translation_unit_info(self, arg_to_dtype: Any = None) -> Any:
        unit = self.get_typed_and_scheduled_translation_unit(arg_to_dtype)
        code, knl = lp.generate_code_v2(unit), unit[self.entrypoint]
        (entry,) = (program for program in code.device_programs if program.name in lp.get_subkernels(knl))
        given, taken = get_kernel_arg_info(knl), get_subkernel_arg_info(knl, entry.name)
        scratch = [knl.temporary_variables[name] for name in taken.passed_temporaries]
        declared = knl.copy(args=[*knl.args, *(lp.GlobalArg(t.name, np.uint8, shape=None) for t in scratch)])
        function = CompiledCKernel(declared, entry, taken.passed_names, code.device_code(), self.compiler)

        def launch(*arguments: Any) -> None:
            values = dict(zip(given.passed_arg_names, arguments, strict=True))
            values |= {t.name: np.zeros(1 + int(evaluate(t.nbytes, values)), np.uint8) for t in scratch}
            function(*(np.zeros(1) if np.size(values[name]) == 0 else values[name] for name in taken.passed_names))

        return SimpleNamespace(c_kernels=[launch], invoker=self.get_invoker(unit, self.entrypoint, code))


class _Compiler(CCompiler):
    """The native device's compiler, since loopy's default is a `gcc` that the machine need not have."""

    def __init__(self) -> None:
        self._compiler = compiler.find()

    def build(self, name: str, code: str, *_: Any, extra_build_options: Sequence[str] = (), **__: Any) -> ctypes.CDLL:
        flags = (*(flag for flag in self._compiler.flags if flag != "-w"), *_C_FLAGS, *extra_build_options)
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(dataclasses.replace(self._compiler, flags=flags).build_once(_HEADERS + code))
            file.flush()
            return ctypes.CDLL(file.name)


def _in_sequence(knl: lp.LoopKernel) -> lp.LoopKernel:
    """C has no grid. Plain loops mean the same, as long as work-items do not wait for each other."""
    barriers = [insn for insn in knl.instructions if isinstance(insn, lp.BarrierInstruction)]
    if any(knl.iname_tags_of_type(name, HardwareConcurrentTag) for name in knl.inames):
        shared = (
            temporary.address_space != lp.AddressSpace.PRIVATE
            and (temporary.shape or temporary.address_space is not lp.auto)
            and temporary.initializer is None
            for temporary in knl.temporary_variables.values()
        )
        if barriers or knl.options.insert_gbarriers or any(shared):
            raise BuildError("its work-items share memory or wait for each other")

    def plain(insn: lp.InstructionBase) -> lp.InstructionBase:
        if isinstance(insn, lp.BarrierInstruction) and knl.linearization is None:
            return lp.NoOpInstruction(insn.id, insn.happens_after, within_inames=insn.within_inames)
        return insn.copy(atomicity=()) if getattr(insn, "atomicity", ()) else insn

    def private(temporary: lp.TemporaryVariable) -> lp.TemporaryVariable:
        is_local = temporary.address_space == lp.AddressSpace.LOCAL
        return temporary.copy(address_space=lp.AddressSpace.PRIVATE) if is_local else temporary

    def ordinary(arg: Any) -> Any:
        return arg.copy(dtype=arg.dtype.numpy_dtype) if isinstance(arg.dtype, lp.types.AtomicNumpyType) else arg

    knl = knl.copy(
        args=list(map(ordinary, knl.args)),
        symbol_manglers=[*knl.symbol_manglers, opencl_symbol_mangler],
        instructions=list(map(plain, knl.instructions)),
        temporary_variables={name: private(temporary) for name, temporary in knl.temporary_variables.items()},
    )
    return with_vectors_unrolled(_without_tags(knl, HardwareConcurrentTag))


def c_executor(unit: lp.TranslationUnit) -> Executor:
    def options(words: list[str]) -> list[str]:
        return [word for word in words if not word.startswith("-cl-")]

    with without_cache():
        kind = type(unit.target) if isinstance(unit.target, lp.ExecutableCTarget) else lp.ExecutableCTarget
        target = kind(compiler=_Compiler())
        unit = _for_target(with_kernels(unit, _in_sequence), target, options)

    @functools.cache
    def executor_for(pairs: frozenset[str]) -> Any:
        """loopy's executor drops the imaginary part of a scalar, so complex ones become arrays with no axis."""
        knl = unit.default_entrypoint
        args = [lp.GlobalArg(a.name, a.dtype, shape=(), is_input=True) if a.name in pairs else a for a in knl.args]
        return _CExecutor(unit.with_kernel(knl.copy(args=args)), knl.name, target.compiler)

    def execute(values: Values) -> dict[str, np.ndarray]:
        pairs = {name: np.asarray(value) for name, value in values.items() if isinstance(value, np.complexfloating)}
        with without_cache():
            executor = executor_for(frozenset(pairs))
            return executor(**_taken(executor, {**values, **pairs}))[1]

    return execute


def struct_names(unit: lp.TranslationUnit) -> dict[str, np.dtype]:
    """The structs that this process has named to pyopencl, which another must be told of."""
    registry = unit.target.get_dtype_registry()
    while hasattr(registry, "wrapped_registry"):
        registry = registry.wrapped_registry
    return {name: dtype for name, dtype in getattr(registry, "name_to_dtype", {}).items() if dtype.names}


def opencl_executor(unit: lp.TranslationUnit, device: Device, structs: Mapping[str, np.dtype]) -> Executor:
    """On `device` if that is OpenCL's, and else on the best that is."""
    device = device if device.target == "opencl" else resolve("opencl")
    if is_exclusive(device):
        raise DeviceError(f"{device.name} admits one process, which must be the one that times")
    import pyopencl.array
    import pyopencl.tools

    from loopwright.backends.numpy_arrays import memory_of
    from loopwright.backends.opencl.devices import open_queue

    queue = open_queue(device)
    known = struct_names(unit.copy(target=lp.PyOpenCLTarget()))
    for name in structs.keys() - known.keys():
        pyopencl.tools.get_or_register_dtype(name, structs[name])
    with without_cache():
        target = unit.target if isinstance(unit.target, lp.PyOpenCLTarget) else lp.PyOpenCLTarget()
        executor = _for_target(unit, target, list).executor(queue.context)

    def execute(values: Values) -> dict[str, np.ndarray]:
        hosted = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        memories = {name: pyopencl.array.to_device(queue, memory_of(value)) for name, value in hosted.items()}
        arrays = {
            name: pyopencl.array.Array(queue, value.shape, value.dtype, strides=value.strides, data=memories[name].data)
            for name, value in hosted.items()
        }
        with without_cache():
            _, outputs = executor(queue, **_taken(executor, {**values, **arrays}))
        for name in outputs.keys() & hosted.keys():
            memories[name].get(ary=memory_of(hosted[name]))
        return {name: hosted[name] if name in hosted else array.get() for name, array in outputs.items()}

    return execute
