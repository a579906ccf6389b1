"""One module from the parts of a large kernel, which are lowered one by one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import loopy as lp

from loopwright.backends.program import Array, HostLoop, Launch
from loopwright.codegen import tree as t
from loopwright.ir import interface
from loopwright.ir.parts.joining import Part
from loopwright.ir.storage import describe

Lower = Callable[[lp.TranslationUnit], tuple[lp.LoopKernel, t.Module]]
"""Gives a kernel as it is prepared, and its tree."""


def linked(
    whole: lp.LoopKernel, parts: Sequence[Part], lower: Lower, *, by_name: bool
) -> tuple[t.Module, tuple[Array, ...]]:
    """The module and its global temporaries. Parts of one shape launch the same functions, on their own arrays.

    A runtime adds offsets to arguments and not to temporaries, so those must be in the same places. With `by_name`, the
    source has macros that are named after arrays, and the arrays must be the very same.
    """
    lowered: dict[Hashable, tuple[Part, lp.LoopKernel, t.Module]] = {}
    launches: list[Launch | HostLoop] = []
    temporaries: dict[str, tuple[Array, t.Parameter]] = {}
    for part in parts:
        passed = [part.names[name] for name in part.model.default_entrypoint.arg_dict]
        key = id(part.model), *(part.names.values() if by_name else map(whole.arg_dict.__contains__, passed))
        if key not in lowered:
            lowered[key] = part, *lower(part.unit(f"{whole.name}_{len(lowered)}"))
        first, knl, module = lowered[key]
        names = {first.names[name]: own for name, own in part.names.items()}
        launches += _with_arguments(module.launches, names)
        for storage, *_ in module.arguments:
            if (name := names.get(storage.name, storage.name)) not in whole.arg_dict and name not in temporaries:
                array = replace(interface.array(knl, storage.name), name=name, is_input=False, is_output=False)
                temporaries[name] = array, t.Parameter(replace(storage, name=name), True)
    modules, written = [module for *_, module in lowered.values()], whole.get_written_variables()
    scratch = [temporaries[name] for name in sorted(temporaries)]
    arguments = [t.Parameter(describe(whole, name), name in written) for name in whole.arg_dict]
    module = t.Module(
        user_code=_together([module.user_code for module in modules]),
        arguments=[*arguments, *(parameter for _, parameter in scratch)],
        functions=[function for module in modules for function in module.functions],
        launches=tuple(launches),
        needs_wide_indices=any(module.needs_wide_indices for module in modules),
    )
    return module, tuple(array for array, _ in scratch)


def _with_arguments(body: Sequence[Launch | HostLoop], names: Mapping[str, str]) -> tuple[Launch | HostLoop, ...]:
    """Formulas name only sizes, which all parts call alike, and the counters of host loops, which stay."""
    return tuple(
        replace(node, body=_with_arguments(node.body, {**names, node.counter: node.counter}))
        if isinstance(node, HostLoop)
        else replace(node, arguments=tuple(names.get(name, name) for name in node.arguments))
        for node in body
    )


def _together(codes: Sequence[t.UserCode]) -> t.UserCode:
    preambles = dict.fromkeys(pair for code in codes for pair in code.preambles)
    return t.UserCode(
        language=next((code.language for code in codes if code.language == "cuda"), codes[0].language),
        preambles=sorted(preambles, key=lambda pair: pair[0]),
        has_statements=any(code.has_statements for code in codes),
        words=frozenset().union(*(code.words for code in codes)),
        type_names={dtype: name for code in codes for dtype, name in code.type_names.items()},
    )
