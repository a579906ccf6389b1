"""Every field of loopy's data model has its place."""

import ctypes
import dataclasses
import re
from pathlib import Path

import loopy as lp
import numpy as np
import pytest
from loopy.symbolic import parse
from loopy.target.c import CWithGNULibcTarget, ExecutableCWithGNULibcTarget

import loopwright as lw
from loopwright.ir.intake.fields import FIELDS, Fate

UNIT = lp.make_kernel("{[i]: 0<=i<3}", "y[i] = x[i]", [lp.GlobalArg("x,y", "f4", shape=3)], lang_version=(2018, 2))
SAMPLES = [
    *(UNIT, UNIT.default_entrypoint, UNIT.default_entrypoint.options),
    *(lp.Assignment("a", "b"), lp.CallInstruction((parse("a"), parse("b")), parse("f(c)")), lp.CInstruction("", "")),
    *(lp.BarrierInstruction("b"), lp.NoOpInstruction("n")),
    *(lp.GlobalArg("a"), lp.ConstantArg("a"), lp.ImageArg("a"), lp.ValueArg("a"), lp.TemporaryVariable("t")),
]


def fields_of(value):
    if dataclasses.is_dataclass(value) and not hasattr(value, "fields"):
        return {field.name for field in dataclasses.fields(value)}
    return {name for name in vars(value) if not name.startswith(("_memoize", "_cached"))}


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
def test_loopy_has_no_field_that_is_not_placed(sample):
    assert fields_of(sample) == FIELDS[type(sample)].keys()


@pytest.mark.parametrize("base", [lp.InstructionBase, lp.KernelArgument])
def test_loopy_has_no_kind_of_statement_or_argument_that_is_not_placed(base):
    def leaves(kind):
        return [leaf for child in kind.__subclasses__() for leaf in leaves(child)] or [kind]

    assert {kind for kind in leaves(base) if kind.__module__.startswith("loopy.")} <= FIELDS.keys()


def test_the_manual_names_each_field_that_is_not_honoured():
    page = (Path(__file__).parents[3] / "docs" / "loopy.md").read_text(encoding="utf-8")
    others = {name for fields in FIELDS.values() for name, fate in fields.items() if fate is not Fate.HONOURED}
    assert others <= set(re.findall(r"`(\w+)`", page))


@pytest.mark.parametrize("name", [name for name, fate in FIELDS[lp.Options].items() if fate is Fate.REFUSED])
def test_an_option_is_refused_by_name(name):
    with pytest.raises(lw.Error, match=f"sets the option {name},"):
        lw.Schedule(lp.set_options(UNIT, **{name: True})).code()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"overridden_get_grid_sizes_for_insn_ids": lambda *_: ((), ())}, "overridden_get_grid_sizes_for_insn_ids"),
        ({"args": [lp.ImageArg("x", "f4", shape=3), lp.GlobalArg("y", "f4", shape=3)]}, "argument x is an image"),
        ({"args": [lp.ArrayArg(n, "f4", shape=3, address_space=lp.AddressSpace.LOCAL) for n in "xy"]}, "address_space"),
        ({"args": [lp.GlobalArg(n, np.dtype("U1"), shape=3) for n in "xy"]}, "neither a number nor a struct"),
    ],
)
def test_what_c_cannot_express_is_refused_with_the_cause(change, message):
    with pytest.raises(lw.Error, match=message):
        lw.Schedule(UNIT.default_entrypoint.copy(**change)).code("c")


def test_a_size_with_the_name_of_a_keyword_is_refused():
    with pytest.raises(lw.Error, match="the size lambda has the name of one of Python's keywords"):
        lw.Schedule(lp.make_kernel("{[i]: 0<=i<lambda}", "y[i] = 1", lang_version=(2018, 2))).code()


@pytest.mark.parametrize("target", ["opencl", "cuda", "c"])
def test_a_temporary_has_its_alignment(target):
    args = [lp.TemporaryVariable("t", "f4", shape=3, alignment=32), ...]
    knl = lp.make_kernel("{[i,j]: 0<=i,j<3}", ["t[i] = i", "y[j] = t[j]"], args, lang_version=(2018, 2))
    assert "t[3] __attribute__((aligned(32)));" in lw.Schedule(knl).code(target)


def test_an_image_is_read_on_opencl(queue):
    cl = pytest.importorskip("pyopencl")
    args = [lp.ImageArg("x", "f4", shape=(2, 3)), ...]
    knl = lp.make_kernel("{[i,j]: 0<=i<2 and 0<=j<3}", "y[j,i] = 2*x[i,j]", args, lang_version=(2018, 2))
    x = np.arange(6, dtype="f4").reshape(2, 3)
    found = lw.Schedule(knl).compile(queue)(x=cl.image_from_array(queue.context, x))["y"]
    np.testing.assert_array_equal(found.get(), 2 * x.T)


def test_assignments_are_traced(device, capfd):
    run = lw.Schedule(lp.set_options(UNIT, trace_assignment_values=True)).vectorize("i", width=2).compile(device)
    run(x=np.array([0.5, 2, -3], "f4"))
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.splitlines() == [
        f"loopy_kernel.insn: y[{i}] = {x}" for i, x in enumerate([0.5, 2, -3])
    ]


@pytest.mark.parametrize("target", [CWithGNULibcTarget, ExecutableCWithGNULibcTarget])
def test_a_function_of_glibc_is_refused_on_opencl(target):
    knl = lp.make_kernel("{:}", "y = bessel_jn(2, 1.5)", target=target(), lang_version=(2018, 2))
    with pytest.raises(lw.Error, match="a function of glibc, which OpenCL lacks"):
        lw.Schedule(knl).code("opencl")
