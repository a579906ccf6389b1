"""The transformations of loopy that a saved recipe may call, and the text that it may hand them.

loopy copies names into the device code and into the Python that its executor runs. So a string has to have the form
that its parameter calls for, and functions that take code, callables, files or compiler options are left out.
"""

import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import loopy as lp

from loopwright.common.errors import InputError

_NAMES = """
    add_and_infer_dtypes add_barrier add_dependency add_dtypes add_inames_for_unused_hw_axes add_inames_to_insn
    add_nosync add_padding add_prefetch affine_map_inames alias_temporaries allocate_temporaries_for_base_storage
    assignment_to_subst assume buffer_array chunk_iname collect_common_factors_on_increment concatenate_arrays
    duplicate_inames expand_subst extract_subst fix_parameters fold_constants infer_unknown_types
    inline_callable_kernel join_inames make_reduction_inames_unique precompute prioritize_loops
    privatize_temporaries_with_inames realize_reduction remove_inames_from_insn remove_instructions
    remove_unused_arguments remove_unused_inames rename_argument rename_iname rename_inames save_and_reload_temporaries
    set_argument_order set_array_axis_names set_instruction_priority set_temporary_address_space simplify_indices
    split_array_axis split_array_dim split_iname split_reduction_inward split_reduction_outward tag_array_axes
    tag_inames tag_instructions to_batched unprivatize_temporaries_with_inames
"""
TRANSFORMATIONS: dict[str, Callable[..., Any]] = {
    name: getattr(lp, name) for name in _NAMES.split() if hasattr(lp, name)
}

_FORWARDS = {
    "precompute": ("loopy.transform.precompute", "precompute_for_single_kernel"),
    "buffer_array": ("loopy.transform.buffer", "buffer_array_for_single_kernel"),
}
"""Where the parameters are declared, for the functions that only pass them on."""

_LIST = r"\s*(\w+\s*(,\s*|$))*"
_FORMS = [
    (r"within|insn_match|insn_before|insn_after|source|sink|depends_on|insn_ids", "a match", r"[\w\s:*?.,()<-]*"),
    (r".*tags?|iname_to_tag", "a tag", r"[\w\s:*.,]*"),
    (
        r"assumptions|equations|template|subst_use|var_name|footprint_subscripts|(init|store)_expression",
        "an expression",
        r"(?!(.*\*\*){3})[\w .,:$+*/%()\[\]<>=-]*",
    ),
    (r".*", "a name or a list of names", _LIST),
]


def name_of(function: object) -> str | None:
    return next((name for name, known in TRANSFORMATIONS.items() if known is function), None)


def check_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise unless loopy's function `name` takes these arguments, and each string suits its parameter."""
    function, leading = TRANSFORMATIONS[name], [None]
    if name in _FORWARDS:
        module, inner = _FORWARDS[name]
        function, leading = getattr(importlib.import_module(module), inner), [None, None]
    try:
        arguments = inspect.signature(function).bind(*leading, *args, **kwargs).arguments
    except TypeError as error:
        raise InputError(f"loopy.{name}: {error}") from None
    for parameter, value in arguments.items():
        what, form = next((what, form) for names, what, form in _FORMS if re.fullmatch(names, parameter))
        for text in _strings(value):
            if not re.fullmatch(form, text, re.ASCII) or "\n" in text or "\r" in text:
                raise InputError(f"loopy.{name} takes {what} for {parameter}, not {text[:80]!r}")


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | tuple | list | set | frozenset):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)
