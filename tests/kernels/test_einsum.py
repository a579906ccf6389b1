import os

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


DTYPES = ["?", "?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]


def random_call(rng):
    """Arguments and keywords that `np.einsum` takes. The values are whole, so that no order of a sum rounds."""
    lengths = dict(zip("ijKL", rng.choice([0, 1, 2, 3, 4], 4, p=[0.06, 0.14, 0.3, 0.3, 0.2]), strict=True))
    batch, terms, operands = rng.integers(1, 4, rng.integers(3)), [], []
    for _ in range(rng.integers(1, 5)):
        term = list(rng.choice(list(lengths), rng.integers(4)))
        own = {label: 1 if rng.random() < 0.15 else length for label, length in lengths.items()}
        shape = [own[label] for label in term]
        if rng.random() < 0.3:
            at = rng.integers(len(term) + 1)
            term[at:at], shape[at:at] = ["..."], batch[rng.integers(len(batch) + 1) :]
        dtype = np.dtype(rng.choice(DTYPES))
        values = rng.integers(0 if dtype.kind in "bu" else -1, 2, (2, *shape))
        array = np.asarray(values[0] + 1j * values[1] if dtype.kind == "c" else values[0], dtype, rng.choice([*"CF"]))
        terms.append(term)
        operands.append(array if shape or rng.random() < 0.5 else array.item())
    used = sorted({label for term in terms for label in term})
    result = list(rng.permutation([each for each in used if each == "..." or rng.random() < 0.5]))
    results = [result] * (rng.random() < 0.7)
    arguments = [",".join(map("".join, terms)) + "".join("->" + "".join(each) for each in results), *operands]
    if rng.random() < 0.3:
        axes = [[... if label == "..." else 17 * "KLij".index(label) for label in each] for each in terms + results]
        arguments = [each for pair in zip(operands, axes, strict=False) for each in pair] + axes[len(terms) :]
    keywords = {"order": rng.choice([*"CFAK"]), "optimize": [None, None, False, True, "optimal"][rng.integers(5)]}
    if rng.random() < 0.3:  # A negative float has no one value as an unsigned integer.
        keywords |= {"dtype": rng.choice([each for each in DTYPES if each[0] != "u"]), "casting": "unsafe"}
    if rng.random() < 0.2:
        shape = np.shape(np.einsum(*arguments))
        keywords |= {"out": np.zeros(shape, rng.choice(["?", "i4", "f8", "c8"])), "casting": "unsafe"}
    return arguments, keywords, dict(zip("abcd", operands, strict=False))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("EINSUM_CASES", 12))))
def test_random_calls_agree_with_numpy(seed, native):
    arguments, keywords, inputs = random_call(np.random.default_rng(seed))
    problem = lw.einsum(*arguments, **keywords)
    expected = np.asarray(np.einsum(*arguments, **keywords | {"optimize": False}))
    if "out" not in keywords:  # Where NumPy can return a view, it passes over the dtype.
        expected = expected.astype(keywords.get("dtype", expected.dtype))
    np.testing.assert_array_equal(problem.reference(**inputs)["out"], expected)
    found = problem.schedule().compile(native)(**inputs)["out"]
    np.testing.assert_array_equal(found, expected, strict=True)
    if keywords["order"] in "CF" and "out" not in keywords:
        assert found.flags[keywords["order"]]


@pytest.mark.parametrize(
    ("subscripts", "a", "b"),
    [
        ("ij,j->i", np.eye(3, 70, 68, dtype=bool), np.ones(70, bool)),
        ("ij,j->i", np.ones((3, 0), np.float32), np.ones(0, bool)),
        ("ij,j->i", np.ones((0, 3)), np.ones(3)),
    ],
)
def test_booleans_and_empty_operands_are_tuned(subscripts, a, b, native):
    result = lw.tune(lw.einsum(subscripts, a, b), budget=1, device=native, store=False)
    np.testing.assert_array_equal(result.best(a=a, b=b)["out"], np.einsum(subscripts, a, b), strict=True)


def test_keywords_that_cannot_be_met_are_named():
    x = np.ones((2, 2))
    for keywords, message in [
        ({"dtype": "f4", "casting": "safe"}, "float64, which a result of float32 cannot hold"),
        ({"out": np.ones(2, int)}, "out is int64, which cannot hold a result of float64"),
        ({"out": np.ones(3)}, r"out has the shape \(3,\), and the result \(2,\)"),
        ({"order": "Z"}, "order must be"),
        ({"casting": "any"}, "casting must be"),
        ({"optimize": "best"}, "optimize='best' gives no order"),
    ]:
        with pytest.raises(lw.Error, match=message):
            lw.einsum("ij,jk,kl->i", x, x, x, **keywords)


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
        ((3,), "a string such as"),
        (((2,), [52]), "numbers from 0 to 51"),
        (("i",), "1 to 63 operands, not 0"),
        (("i,j", (2,)), "name 2 operands, and 1 were given"),
        (("i;j", (2, 2)), "not ';'"),
        (("ij", (2,)), r"shape \(2,\), which does not fit"),
        (("i,i", (2,), (3,)), "'i' has length 3 in operand b, and 2"),
        (("ii", (2, 1)), "'i' has length 1 in operand a, and 2"),
        (("i->k", (2,)), "'k' must appear once"),
        (("...i->i", (2, 2)), "needs '...' too"),
        (("i", (-1,)), "whole numbers from 0"),
        (("i", np.array(["x"])), "of type <U1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(lw.Error, match=message):
        lw.einsum(*arguments)
