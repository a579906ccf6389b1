"""Every field of loopy's data model, and what becomes of it. A test fails when loopy has one that is not here."""

import enum
import keyword
from collections.abc import Iterator

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.array import SeparateArrayArrayDimTag
from loopy.target.c import CWithGNULibcTarget, ExecutableCWithGNULibcTarget

from loopwright.common.dtypes import number_kind
from loopwright.common.errors import BuildError
from loopwright.ir.interface import size_names
from loopwright.ir.statements import subexpressions, value_of
from loopwright.ir.variables import declared_dtype, variables_of


class Fate(enum.Enum):
    HONOURED = "It means what it means under loopy."
    REFUSED = "A kernel that sets it is refused, with its name."
    NO_EFFECT = "Under loopy, too, it changes no result."


def _placed(honoured: str, no_effect: str = "", refused: str = "") -> dict[str, Fate]:
    groups = {Fate.HONOURED: honoured, Fate.NO_EFFECT: no_effect, Fate.REFUSED: refused}
    return {name: fate for fate, names in groups.items() for name in names.split()}


_INSTRUCTION = _placed(
    """id happens_after depends_on_is_final groups conflicts_with_groups no_sync_with priority predicates within_inames
    tags""",
    no_effect="within_inames_is_final",
)
_ARRAY = _placed("name dtype shape dim_tags order offset for_atomic alignment tags", no_effect="dim_names")

FIELDS: dict[type, dict[str, Fate]] = {
    lp.TranslationUnit: _placed("callables_table target entrypoints"),
    lp.LoopKernel: _placed(
        """name domains instructions args assumptions temporary_variables inames substitutions options target tags state
        preambles preamble_generators symbol_manglers linearization iname_slab_increments loop_priority index_dtype""",
        no_effect="applied_iname_rewrites silenced_warnings",
        refused="overridden_get_grid_sizes_for_insn_ids",
    ),
    lp.Assignment: _INSTRUCTION | _placed("assignee expression atomicity", no_effect="temp_var_type"),
    lp.CallInstruction: _INSTRUCTION | _placed("assignees expression", no_effect="temp_var_types"),
    lp.CInstruction: _INSTRUCTION | _placed("iname_exprs code read_variables assignees"),
    lp.BarrierInstruction: _INSTRUCTION | _placed("synchronization_kind mem_kind"),
    lp.NoOpInstruction: _INSTRUCTION,
    lp.ArrayArg: _ARRAY | _placed("is_input is_output address_space _separation_info"),
    lp.ConstantArg: _ARRAY,
    lp.ImageArg: _ARRAY,
    lp.ValueArg: _placed("name dtype is_input is_output tags", no_effect="approximately"),
    lp.TemporaryVariable: _ARRAY
    | _placed(
        """address_space storage_shape base_storage _base_storage_access_may_be_aliasing initializer read_only""",
        no_effect="base_indices",
    ),
    lp.Options: _placed(
        """build_options disable_global_barriers insert_gbarriers enforce_variable_access_ordered
        enforce_array_accesses_within_bounds write_code allow_fp_reordering trace_assignments
        trace_assignment_values""",
        no_effect="""allow_terminal_colors annotate_inames check_dep_resolution
        cl_exec_manage_array_events no_numpy return_dict skip_arg_checks write_wrapper""",
        refused="edit_code",
    ),
}


def check_fields(unit: lp.TranslationUnit, target: str) -> None:
    for function in unit.callables_table.values():
        if isinstance(function, lp.CallableKernel):
            for reason in _refusals(function.subkernel, target, function.name in unit.entrypoints):
                raise BuildError(reason)


def _refusals(knl: lp.LoopKernel, target: str, is_entry: bool) -> Iterator[str]:
    for owner, kind, what in ((knl, lp.LoopKernel, "field"), (knl.options, lp.Options, "option")):
        for name, fate in FIELDS[kind].items():
            if fate is Fate.REFUSED and getattr(owner, name):
                yield f"{knl.name} sets the {what} {name}, which only loopy's own generator can follow. Leave it out."
    for insn in knl.instructions:
        if any(order.instances_rel is not None for order in insn.happens_after.values()):
            yield f"statement {insn.id} has an instances_rel in its happens_after, which loopy does not follow either"
    if target == "opencl" and isinstance(knl.target, CWithGNULibcTarget | ExecutableCWithGNULibcTarget):
        calls = (
            part for insn in knl.instructions for part in subexpressions(value_of(insn)) if isinstance(part, p.Call)
        )
        for call in (call for call in calls if getattr(call.function, "name", "").startswith("bessel_")):
            yield f"{call} is a function of glibc, which OpenCL lacks. Use the native device or CUDA."
    for name in filter(keyword.iskeyword, sorted(size_names(knl)) if is_entry else ()):
        yield f"the size {name} has the name of one of Python's keywords. Rename it."
    for arg in knl.args if is_entry else ():
        if isinstance(arg, lp.ImageArg) and target != "opencl":
            yield f"argument {arg.name} is an image, which {target} code does not take. Declare it as a GlobalArg."
        if isinstance(arg, lp.ImageArg) and arg.name in knl.get_written_variables():
            yield f"argument {arg.name} is an image, and images can only be read"
        if getattr(arg, "is_input", None) is False and arg.is_output is False:
            yield f"argument {arg.name} is neither an input nor an output: set its is_input or its is_output"
        if getattr(arg, "address_space", lp.AddressSpace.GLOBAL) != lp.AddressSpace.GLOBAL:
            yield f"argument {arg.name} has an address_space other than global, in which no caller has memory"
    for variable in variables_of(knl):
        if (dtype := declared_dtype(variable)) is not None and number_kind(dtype) not in "biufc" and not dtype.names:
            yield f"{variable.name} has the dtype {dtype}, which is neither a number nor a struct"
    for name, temporary in knl.temporary_variables.items():
        if any(isinstance(tag, SeparateArrayArrayDimTag) for tag in temporary.dim_tags or ()):
            yield f"the temporary {name} has `sep` among its dim_tags, which only an argument can have"
