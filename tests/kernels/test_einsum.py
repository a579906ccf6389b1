import numpy as np
import pytest
from stepping import numbers, quickest

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.kernels.planning.derived import derive


@pytest.mark.parametrize(
    ("subscripts", "operands"),
    [
        ("ij,jk->ik", [np.asfortranarray(numbers(3, 67)), numbers(67, 5)]),
        ("Ba, aA", [numbers(2, 3), numbers(3, 4)]),
        ("ii", [numbers(5, 5)]),
        ("...ij,...j->...i", [numbers(2, 1, 3, 4), numbers(5, 4)]),
        ("i,->i", [numbers(4, dtype=np.complex64), np.float32(2)]),
        ("i,i", [np.full(3, 100, np.int8), np.full(3, 100, np.int16)]),
        ("ij,jk,k->i", [numbers(9, 8), numbers(8, 70), numbers(70)]),
        ("xre,rij,je->xie", [numbers(3, 3, 65), numbers(3, 6, 6), numbers(6, 65)]),
    ],
)
@pytest.mark.devices("native", "opencl")
def test_it_computes_what_numpy_does(subscripts, operands, device):
    problem, expected = lw.einsum(subscripts, *operands), np.einsum(subscripts, *operands)
    inputs = dict(zip("abc", operands, strict=False))
    np.testing.assert_array_equal(problem.reference(**inputs)["out"], expected)
    drawn = problem.inputs()
    assert all((drawn[key].shape, drawn[key].dtype) == (x.shape, x.dtype) for key, x in inputs.items())
    plain = problem.schedule(Device(compute_units=2))
    recipe = derive(plain)[0]
    found = recipe.schedule(plain, **recipe.starts(plain)[0]).compile(quickest(device))(**inputs)["out"]
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found, expected)


def test_products_are_factored_only_where_that_saves_work():
    chain = lw.einsum("ij,jk,k->i", (1000, 1000), (1000, 1000), (1000,))
    assert (chain.flops, len(chain.kernel.default_entrypoint.instructions)) == (4_000_000, 2)
    pointwise = lw.einsum("i,i,i->i", (1000,), (1000,), (1000,))
    assert (pointwise.flops, len(pointwise.kernel.default_entrypoint.instructions)) == (2000, 1)
    gradient = lw.einsum("xre,rij,je->xie", (3, 3, 1000), (3, 35, 35), (35, 1000))
    assert gradient.flops == lw.kernels.get("dg-grad", elements=1000).flops
    assert not gradient.kernel.default_entrypoint.temporary_variables


def test_a_problem_is_tuned_with_derived_recipes(device):
    result = lw.tune(lw.einsum("ij->j", (70, 90)), budget=1, device=device, store=False)
    assert [(trial.status, trial.recipe) for trial in result.trials] == [("ok", "lanes_j_out")]
    np.testing.assert_array_equal(result.trials[0](a=numbers(3, 101))["out"], numbers(3, 101).sum(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, (2,)), "a string such as"),
        (("i",), "1 to 16 operands, not 0"),
        (("i,j", (2,)), "name 2 operands, and 1 were given"),
        (("i;j", (2, 2)), "not ';'"),
        (("ij", (2,)), r"shape \(2,\), which does not fit"),
        (("i,i", (2,), (3,)), "'i' has length 3 in operand b, and 2"),
        (("ii", (2, 1)), "'i' has length 1 in operand a, and 2"),
        (("i->k", (2,)), "'k' must appear once"),
        (("...i->i", (2, 2)), "needs '...' too"),
        (("i", (0,)), "whole numbers from 1"),
        (("i", np.array(["x"])), "of type <U1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(lw.Error, match=message):
        lw.einsum(*arguments)
