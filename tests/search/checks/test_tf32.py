"""TF32 is tried only where the user allows it, and the winner then says so."""

import dataclasses

import numpy as np
import pytest
from checking import kernel

from loopwright.backends.device import Device
from loopwright.backends.portfolio import Variant
from loopwright.common.conditions import Conditions
from loopwright.common.errors import Rejected
from loopwright.ir.tags import allows_tf32
from loopwright.search.checks.oracle import Oracle
from loopwright.search.checks.own_tolerance import as_tolerance
from loopwright.search.conditions import Terms, conditions_of
from loopwright.search.task import make_task


def product(term="a[i, k]*x[k]", dtype=np.float32, first=0, bits=10):
    """Here `erf` rounds to `bits` of fraction."""
    domains = ["{[i]: 0<=i<n}", f"{{[k]: {first}<=k<n}}"]
    knl = kernel(domains, f"out[i] = sum(k, {term})", dtype, a=("n", "n"), x=("n",), out=("n",))
    rounded = f"__uint_as_float(__float_as_uint(x) + (1 << {22 - bits}) & ~0u << {23 - bits})"
    preambles = [(name, f"#define {name}(x) {rounded}") for name in ("erf", "erff") if "erf" in term]
    return knl.with_kernel(knl.default_entrypoint.copy(preambles=preambles))


def task_with(tolerance):
    return dataclasses.replace(make_task(product(), {"n": 8}, None, None, Device()), tolerance=as_tolerance(tolerance))


@pytest.mark.devices("emulator")
@pytest.mark.parametrize("factor", ["{}", "tanh({})"])
def test_it_admits_rounded_factors_but_no_lost_term_and_no_coarser_type(checker, factor):
    a = factor.format("a[i, k]")
    verdict = checker(product(f"{a}*x[k]"), {"n": 35}, tolerance="tf32")
    assert verdict(product(f"erf({a})*erf(x[k])")) == "ok"
    assert verdict(product(f"erf({a})*erf(x[k])", first=1)) != "ok"
    assert "within" in verdict(product(f"erf({a})*erf(x[k])", bits=4))


@pytest.mark.devices("emulator")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, None), (np.float64, "tf32")])
def test_rounded_factors_are_wrong_without_it_and_in_double(checker, dtype, tolerance):
    assert "within" in checker(product(dtype=dtype), {"n": 35}, tolerance=tolerance)(
        product("erf(a[i, k])*x[k]", dtype)
    )


def test_recipes_the_key_and_the_winner_know_of_it():
    plain, allowed = task_with(None), task_with("tf32")
    assert [allows_tf32(task.schedule.kernel.default_entrypoint) for task in (plain, allowed)] == [False, True]
    assert Oracle(plain, None).identity() != Oracle(allowed, None).identity()
    program = dataclasses.replace(plain.program, source="mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")
    allowed.admit(program)
    with pytest.raises(Rejected, match='To allow that, pass tolerance="tf32"'):
        plain.admit(program)

    conditions = Conditions.from_dict(conditions_of(allowed, program).to_dict())
    assert str(conditions) == 'tolerance="tf32"'
    winner, exact = (
        Variant(program=program, recipe="", params={}, sizes={}, conditions=each) for each in (conditions, Conditions())
    )
    for tolerance in (None, (0.1, 0.1)):
        assert 'checked only to tolerance="tf32"' in Terms(plain.schedule, {}, as_tolerance(tolerance)).objection(
            winner
        )
    assert not any(map(Terms(plain.schedule, {}, allowed.tolerance).objection, (winner, exact)))
