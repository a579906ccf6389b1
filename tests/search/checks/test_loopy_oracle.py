"""The baseline against loopy's own code: bugs in our generator stop a search, and loopy's known faults do not."""

import contextlib
import dataclasses
import re

import loopy as lp
import numpy as np
import pymbolic.primitives as p
import pytest

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.codegen import generate
from loopwright.ir.linear import rewritten
from loopwright.search.checks import loopy_oracle
from loopwright.search.checks.loopy_corrections import KnownFaults
from loopwright.search.checks.loopy_oracle import Disagreement, LoopyOracle
from loopwright.search.placement import LocalPlacement
from loopwright.search.task import make_task
from loopwright.search.workers.device_service import Code
from loopwright.search.workers.pickling import ship

pytestmark = pytest.mark.usefixtures("as_default")


def kernel(code, domain="{[i]: 0<=i<n}", **dtypes):
    arguments = [lp.GlobalArg(name, dtype, shape="n") for name, dtype in dtypes.items()]
    return lp.make_kernel(domain, code, [*arguments, lp.ValueArg("n", np.int32), ...], lang_version=(2018, 2))


def untouched(knl):
    return knl


@pytest.fixture
def remainder_bug(monkeypatch):
    """Our generator takes ``a % b`` for ``a % (b + 1)``."""

    def change(expr):
        return expr.numerator % (expr.denominator + 1) if isinstance(expr, p.Remainder) else None

    def prepare(unit, right=generate.prepare):
        knl = (unit := right(unit)).default_entrypoint
        insns = [insn.with_transformed_expressions(lambda expr: rewritten(expr, change)) for insn in knl.instructions]
        return unit.with_kernel(knl.copy(instructions=insns))

    monkeypatch.setattr(generate, "prepare", prepare)


def test_a_bug_in_our_generator_stops_the_search(remainder_bug, tmp_path):
    knl, store = kernel("out[i] = a[i] % 7", a="i4", out="i4"), tmp_path / "store.sqlite"
    with pytest.raises(lw.Error, match=r"disagrees with loopy's own C code: out\[\d+\] is \d, not \d"):
        lw.tune(knl, untouched, sizes={"n": 1 << 22}, store=store, budget=1)
    with pytest.raises(lw.Error):
        lw.lookup(knl, sizes={"n": 1 << 22}, store=store)


def test_loopy_is_asked_once_for_all_sizes_and_not_again_on_resuming(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(loopy_oracle, "_cases", lambda task, cases=loopy_oracle._cases: asked.append(1) or cases(task))
    knl, store = kernel("out[i] = 2*a[i]", a="f4", out="f4"), tmp_path / "store.sqlite"
    lw.tune_sizes(knl, untouched, sizes=[{"n": 50}, {"n": 60}], store=store, budget=1)
    result = lw.tune(knl, untouched, sizes={"n": 60}, store=store, budget=1)
    assert len(asked) == 1
    assert "agrees with loopy's own C code at n=50 and at n=37 and at n=3" in result.checked_against


@pytest.fixture(scope="module")
def placement(native):
    with contextlib.closing(LocalPlacement(native, 60, 1)) as opened:
        opened.pool.load(ship((lw.Schedule(kernel("out[i] = 1", out="f4"), device=native), []), ()), 1)
        yield opened


@pytest.fixture
def verdict(placement, monkeypatch):
    """What is said of a kernel, whose baseline may be that of `mistaken`. Only C is tried, unless OpenCL is wanted."""

    def ask(knl, mistaken=None, language="C", n=200):
        attempts = [loopy_oracle._Attempt(language, is_corrected) for is_corrected in (False, True)]
        monkeypatch.setattr(loopy_oracle, "_ATTEMPTS", attempts)
        task = make_task(knl, {"n": n}, None, None, placement.device)
        if mistaken:
            task = dataclasses.replace(task, program=generate.generate(mistaken, "c"))
        return LoopyOracle(placement.pool, placement.client).verdict(task, Code(task.program)).reason

    return ask


TRIANGLE = "{[i,k]: 0<=i<n and 0<=k<i}"


@pytest.mark.parametrize(
    ("knl", "words"),
    [
        (kernel("out[i] = sum(k, a[k])", TRIANGLE, a="f4", out="f4"), "once loopy's empty sums are put right"),
        (kernel("out[i] = i*i*i*i*i", out="i8"), "once loopy's 32-bit counters are put right"),
        (kernel("out[i] = sum(k, a[k])", "{[i,k]: 0<=i,k<n}", a="u1", out="i4"), "narrow sums are put right"),
        (kernel("out[i] = 1 if (a[i] & 4) != 0 else 7", a="u4", out="u4"), "missing brackets are put right"),
        (kernel("out[i] = max(k, a[k])", "{[i,k]: 0<=i,k<n}", a="f4", out="f4"), "agrees with loopy's own C code"),
        (kernel("half[i] = 0.5*a[i]\nout[i] = a[i]", a="i4", half="i4", out="i4"), "except in half, since it drops"),
        (kernel("out[i] = sqrt(2.0)*a[i] - a[i]*1.414", a="f8", out="f8"), "agrees with loopy's own C code"),
        (kernel("out[i] = a[i] << b[i]", a="i4", b="i4", out="i4"), "in a way that C leaves open"),
        (kernel("out[i] = hypot(a[i], 1)", a="f4", out="f4"), "could not be compared .* Unknown function 'hypot'"),
    ],
)
def test_where_loopy_is_wrong_or_cannot_run_we_go_on_and_say_so(verdict, knl, words):
    assert re.search(words, verdict(knl))


@pytest.mark.parametrize(
    ("code", "mistaken", "dtype"),
    [
        ("out[i] = sum(k, a[k])", "out[i] = 1 + sum(k, a[k])", "f4"),
        ("out[i] = sum(k, a[k]/3)", "out[i] = sum(k, a[k]*0.33333)", "f8"),
    ],
)
def test_a_known_fault_of_loopys_excuses_no_other(verdict, code, mistaken, dtype):
    with pytest.raises(Disagreement):
        verdict(*(kernel(text, TRIANGLE, a=dtype, out=dtype) for text in (code, mistaken)))


def test_two_searches_for_a_largest_element_keep_their_own_types(verdict):
    code = "top[i], at[i] = argmax(k, a[k] + 5000000000, k)\nbest[i], where[i] = argmax(j, b[j], j)"
    knl = kernel(code, "{[i,j,k]: 0<=i,j,k<n}", a="i8", b="i4", top="i8", best="i4", at="i4", where="i4")
    assert re.search("except in .*top.* the types of the last one", verdict(knl))
    a, b = np.array([2**32, 1]), np.ones(2, "i4")
    assert lw.Schedule(knl).compile("native")(a=a, b=b)["at"].tolist() == [0, 0]


def test_a_function_in_a_condition_keeps_its_own_types():
    code = "out[i] = 0 {id=z}\nif fmin(a[i], a[0]) < 0.1\nout[i] = fmin(q[i], q[0]) + 7 {dep=z}\nend"
    knl = kernel(code, a="f8", q="f4", out="f4")
    assert "the types of another call" in KnownFaults(knl).excuse("out")
    assert not KnownFaults(kernel(code, a="f4", q="f4", out="f4")).excuse("out")
    a, q = np.array([0.1, 0.1 - 1e-12]), np.zeros(2, "f4")
    assert lw.Schedule(knl).compile("native")(a=a, q=q)["out"].tolist() == [0, 7]


def test_loopys_c_takes_idle_arguments_and_global_temporaries(verdict):
    code, domains = "<> t[i] = 2*a[i]\nout[j] = t[n - 1 - j]", ["{[i]: 0<=i<n}", "{[j]: 0<=j<n}"]
    knl = lp.set_temporary_address_space(kernel(code, domains, idle="f8", a="f4", out="f4"), "t", "global")
    assert "agrees with loopy's own C code" in verdict(knl)


def test_an_element_that_we_leave_unwritten_is_a_disagreement(verdict):
    with pytest.raises(Disagreement, match=r"out\[199\] was never written"):
        verdict(*(kernel("out[i] = a[i] > 0", f"{{[i]: 0<=i<{n}}}", a="f4", out="i4") for n in ("n", "n-1")))


@pytest.mark.parametrize(("text", "words"), [("*(volatile int *) 8 = 1;", "SIGSEGV"), ("for (;;) {}", "over 1 s")])
def test_loopys_code_may_crash_or_hang(verdict, monkeypatch, text, words):
    monkeypatch.setitem(loopy_oracle._CPU_SECONDS, "C", 1)
    harm = lp.CInstruction([], text, assignees="out[0]", depends_on=frozenset(["a"]))
    harmless = kernel("out[i] = a[i]", a="f4", out="f4")
    assert words in verdict(kernel(["out[i] = a[i] {id=a}", harm], a="f4", out="f4"), harmless)


def test_loopy_gets_the_callee_and_not_what_we_make_of_it(verdict):
    def calling(code):
        callee = lp.make_function(
            "{:}", code, [lp.ValueArg("x", "f4"), lp.GlobalArg("y", "f4", shape=())], name="f", lang_version=(2018, 2)
        )
        return lp.merge([kernel("[]: out[i] = f(a[i])", a="f4", out="f4"), callee])

    task = make_task(calling("y = 2*x"), {"n": 5}, None, None, Device())
    assert "f" in task.schedule.kernel.callables_table
    with pytest.raises(Disagreement):
        verdict(calling("y = 2*x"), calling("y = 3*x"))


def test_work_items_that_share_memory_need_opencl(opencl, verdict):
    knl = lp.split_iname(kernel("out[i] = a[i]", a="f4", out="f4"), "i", 4, outer_tag="g.0", inner_tag="l.0")
    knl = lp.add_prefetch(knl, "a", "i_inner", default_tag="l.auto", temporary_address_space=lp.AddressSpace.LOCAL)
    assert "as C, its work-items share memory" in verdict(knl)
    assert "agrees with loopy's own OpenCL code" in verdict(knl, language="OpenCL")
