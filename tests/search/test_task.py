"""What `tune` makes of its arguments, before anything runs."""

import loopy as lp
import numpy as np
import pyopencl.array
import pytest

import loopwright as lw
from loopwright.search.checks.kernel_facts import Analysis
from loopwright.search.task import make_task


def kernel(domain, code, arguments=(...,), **dtypes):
    return lp.add_dtypes(lp.make_kernel(domain, code, list(arguments), lang_version=(2018, 2)), dtypes)


UNTYPED = kernel("{[i]: 0<=i<n}", "out[i] = alpha*x[i]")
SCALE = kernel("{[i]: 0<=i<n}", "out[i] = 2*x[i]", x=np.float32)
GATHER = kernel(
    "{[i]: 0<=i<n}", "<> k = where[i]\nout[i] = x[k]", [lp.GlobalArg("x", np.float32, shape="n"), ...], where=np.int32
)


def split(knl, size):
    return lp.split_iname(knl, "i", size)


def test_dtypes_and_sizes_come_from_the_inputs(device, queue):
    x = np.arange(7, dtype=np.float32)
    task = make_task(UNTYPED, None, {"x": pyopencl.array.to_device(queue, x), "alpha": 0.5}, None, device)
    assert task.sizes == {"n": 7}
    assert {a.dtype for a in task.program.arguments if a.name != "n"} == {"float32"}
    assert task.given["x"].tolist() == x.tolist()


@pytest.mark.parametrize(
    ("knl", "options", "message"),
    [
        (SCALE, {"sizes": None}, r"Pass sizes=\{'n': \.\.\.\}"),
        (SCALE, {"sizes": {"m": 4}}, "no size 'm'. The sizes are n"),
        (SCALE, {"sizes": {"n": 2.5}}, "size 'n' must be a whole number"),
        (SCALE, {"sizes": {"n": 0}}, "every output is empty at n=0"),
        (SCALE, {"sizes": {"n": 2**40}}, "needs 4398046511104 bytes|must be a whole number from"),
        (SCALE, {"inputs": {"y": np.ones(4)}}, "no argument 'y'. The arguments are n, out, x"),
        (SCALE, {"inputs": {"x": np.ones(4)}}, "'x' is float64, and the kernel takes float32"),
        (SCALE, {"inputs": {"x": np.ones(5, np.float32)}}, r"'x' has shape \(5,\)"),
        (SCALE, {"inputs": {"x": "text"}}, "must be an array or a number"),
        (UNTYPED, {}, "dtype"),
        (GATHER, {}, r"'where' decides addresses.*inputs=\{'where': \.\.\.\}"),
        (SCALE, {"reference": lambda y: y}, "the reference is called with x by name"),
        (SCALE, {"reference": lambda x: {"res": x}}, "no output 'res'. The outputs are out"),
        (SCALE, {"reference": lambda x: x[:2]}, r"the shape \(2,\), and the kernel \(4,\)"),
        (SCALE, {"reference": lambda x: None}, "must return out"),
        (SCALE, {"reference": lambda x: x * np.nan}, "every output is NaN"),
        (SCALE, {"budget": 0}, "budget must be a whole number"),
        (SCALE, {"time_limit": float("nan")}, "time_limit must be a number of seconds"),
        (SCALE, {"device": "abacus"}, "no device 'abacus'. The devices are"),
        (SCALE, {"strategy": "psychic"}, "no strategy name 'psychic'"),
        (SCALE, {"recipe": split}, "split needs values for size"),
        (SCALE, {"recipe": split, "space": lw.Space(sise=[2])}, "no parameter 'sise'.*Did you mean 'size'"),
        (SCALE, {"recipe": split, "space": lw.Space(size=[2]).where(lambda size: size > 2)}, "size"),
        (SCALE, {"space": lw.Space(size=[2])}, "a space needs a recipe"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_a_short_error(knl, options, message):
    with pytest.raises(lw.Error, match=message) as caught:
        lw.tune(knl, **{"sizes": {"n": 4}, "store": False} | options)
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("code", "low", "high"),
    [
        ("out[i] = x[i] + 1", 1, 5),
        ("out[i] = sum(j, x[j])", 1000, 1005),
        ("out[i] = out[i] + x[j]", 1000, 1005),
        (
            "for i\n<> acc = 0.0 {id=a}\nfor j\nacc = acc + x[j] {id=b,dep=a}\nend\nout[i] = acc {dep=b}\nend",
            1000,
            1010,
        ),
        ("out[0] = sum(i, sum(j, x[j]))", 50_000, 52_000),
    ],
)
def test_the_length_of_sums(code, low, high):
    knl = kernel("{[i,j]: 0<=i<50 and 0<=j<m}", code, x=np.float32)
    assert low <= Analysis(knl).terms("out", {"m": 1000}, unknown=7) <= high
