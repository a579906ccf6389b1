"""The executor of an `autotuned` kernel: loopy's call, events, allocator and outputs, on top of `Compiled`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import loopy as lp
from loopy.target.execution import ExecutorBase

from loopwright.backends.call import Compiled
from loopwright.backends.parts import taken_apart
from loopwright.common.errors import InputError, Rejected
from loopwright.ir.interface import parts_of
from loopwright.search.executor.choices import Choice, Chooser, signature_of

_REMEMBERED = 256


class Executor(ExecutorBase):
    """It takes and returns what loopy's executors do. With no queue it runs on the host, as that of the C target."""

    def __init__(
        self, t_unit: lp.TranslationUnit, entrypoint: str, plain: lp.TranslationUnit, chooser: Chooser
    ) -> None:
        super().__init__(t_unit, entrypoint)
        self._plain, self._chooser = plain, chooser
        knl = t_unit[entrypoint]
        self._wholes, self._returns_dict = chooser.wholes or parts_of(knl), knl.options.return_dict
        parts = self.separated_entry_knl.args
        self._outputs = [arg.name for arg in parts if arg.is_output and arg.name not in self._wholes]
        self._chosen: dict[tuple[Any, ...], Choice] = {}
        """By the queue's device, and the shapes and types of the arguments."""
        self._compiled: dict[tuple[Choice, Any, bool], Any] = {}

    def __call__(
        self,
        queue: Any = None,
        *,
        allocator: Any = None,
        wait_for: Sequence[Any] | None = None,
        out_host: bool | None = None,
        **args: Any,
    ) -> tuple[Any, Any]:
        args.pop("entrypoint", None)  # `TranslationUnit.__call__` leaves it there, if the caller gave it.
        if queue is not None and not isinstance(queue, getattr(sys.modules.get("pyopencl"), "CommandQueue", ())):
            raise InputError(f"the first argument must be a pyopencl queue, not a {type(queue).__name__}")
        args = taken_apart(self._wholes, args) if self._wholes else args
        args = {name: value for name, value in args.items() if value is not None}
        if queue is not None and wait_for:
            sys.modules["pyopencl"].enqueue_barrier(queue, list(wait_for))
        key = (getattr(queue, "device", None), signature_of(args))
        known = self._chosen.get(key)
        if known is None or not known.covers_numbers(args):
            if not self._wholes:
                self.check_for_required_array_arguments(args.keys())
            if known := self._chooser.recall(queue, args):
                _remember(self._chosen, key, known)
        if known is not None:
            try:
                return self._run(known, queue, allocator, out_host, args)
            except (InputError, Rejected):  # Nothing has run. Other code may take these sizes.
                if known.was_made_for(args):
                    raise
        answer = self._run(choice := self._chooser.choose(queue, args), queue, allocator, out_host, args)
        _remember(self._chosen, key, choice)
        return answer

    def _run(self, choice: Choice, queue: Any, allocator: Any, out_host: bool | None, args: Any) -> tuple[Any, Any]:
        if choice.program is None:
            return self._run_under_loopy(choice, queue, allocator, out_host, args)
        taken = {name: value for name, value in args.items() if name not in choice.fixed} if choice.fixed else args
        event, outputs = self._run_program(choice, queue, allocator, out_host, taken)
        found = {name: outputs[name] if name in outputs else args[name] for name in self._outputs}
        return event, found if self._returns_dict else tuple(found.values())

    def _run_program(
        self, choice: Choice, queue: Any, allocator: Any, out_host: bool | None, args: Mapping[str, Any]
    ) -> tuple[Any, Mapping[str, Any]]:
        assert choice.program is not None
        are_on_host = queue is None or not any(hasattr(value, "context") for value in args.values())
        if out_host is None:
            out_host = are_on_host and any(array.name in args for array in choice.program.arrays)
        is_direct = queue is None or (are_on_host and out_host)
        compiled: Any = self._compiled.get((choice, queue, is_direct))
        if compiled is None:
            if is_direct:
                is_for_queue = queue is not None and choice.program.target == "opencl"
                compiled = Compiled(choice.program, queue if is_for_queue else choice.device, choice.sizes)
            else:
                from loopwright.backends.opencl.queued import OnQueue

                compiled = OnQueue(choice.program, queue, choice.sizes)
            _remember(self._compiled, (choice, queue, is_direct), compiled)
        if not is_direct:
            return compiled.enqueue(allocator, out_host, args)
        if queue is None:
            return None, compiled(**args)
        (event := sys.modules["pyopencl"].enqueue_marker(queue)).wait()
        return event, compiled(**args)

    def _run_under_loopy(
        self, choice: Choice, queue: Any, allocator: Any, out_host: bool | None, args: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        if (executor := self._compiled.get((choice, queue, True))) is None:
            unit, place = self._plain, () if queue is None else (queue,)
            kind = lp.ExecutableCTarget if queue is None else lp.PyOpenCLTarget
            executor = (unit if isinstance(unit.target, kind) else unit.copy(target=kind())).executor(*place)
            _remember(self._compiled, (choice, queue, True), executor)
        answer = executor(**args) if queue is None else executor(queue, allocator=allocator, out_host=out_host, **args)
        choice.warn()  # Only now: of a mistake in the call, loopy's own error is all there is to say.
        return answer


def _remember(known: dict[Any, Any], key: Any, value: Any) -> None:
    if len(known) >= _REMEMBERED and key not in known:
        known.clear()
    known[key] = value
