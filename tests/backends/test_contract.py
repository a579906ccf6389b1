"""The rules of a call, on each of the ways to make one that call_routes.py has."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from call_routes import IN_C, ON_DEVICE, ON_INTERFACE, ON_NUMPY, everywhere, in_python, on, open_route, with_copies
from numpy.testing import assert_allclose, assert_array_equal

from loopwright.backends import caller

pytestmark = pytest.mark.slow

X = np.arange(11, dtype=np.float32)
Y = X**2
A = np.arange(12, dtype=np.float32).reshape(3, 4)
SHIFT = 1024
"""Elements. A sub-buffer of OpenCL can start at any multiple of it."""


@pytest.fixture
def route(request):
    return open_route(request)


@pytest.fixture
def axpy(route):
    return route.kernel("axpy")


@pytest.fixture
def put(route):
    return route.put


def get(array):
    return array if isinstance(array, np.ndarray) else array.cpu().numpy() if hasattr(array, "cpu") else array.get()


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype)
    moved[:] = array
    return moved


def flipped(u, steps):
    for t in range(steps):
        u = u[::-1] + t
    return u


@everywhere
def test_outputs_are_updated_in_place_and_skipped_elements_kept(route, put):
    padded, rows = np.pad(A, [(0, 0), (0, 3)]), route.kernel("rows")
    for _ in range(2):
        sums, upper = put(np.ones(3, np.float32)), put(np.full((4, 3), -1, np.float32)).T
        outputs = rows(a=put(padded)[:, :4], sums=sums, upper=upper, m=3, n=4, lda=7)
        assert list(outputs) == ["sums", "upper"]
        assert outputs["sums"] is sums and outputs["upper"] is upper
        assert_array_equal(get(sums), 1 + A.sum(axis=1))
        assert_array_equal(get(upper), np.where(np.triu(np.ones_like(A)), A, -1))


@everywhere
def test_host_loops_temporaries_and_assumptions(route, put):
    flips = route.kernel("flips")
    for n, steps in [(5, 3), (50, 4), (5, 0)]:
        u = np.arange(n, dtype=np.int32)
        assert_array_equal(get(flips(u=put(u), n=n, steps=steps)["u"]), flipped(u, steps))
    given = put(u)
    with route.refuses(r"flips assumes .*, which fails at steps=101|no variant of flips is valid"):
        flips(u=given, n=5, steps=101)
    assert_array_equal(get(given), u)


@everywhere
def test_outputs_that_overlap_are_refused_even_in_a_repeated_call(route, put):
    rows, memory = route.kernel("rows"), put(np.zeros(4 * SHIFT, np.float32))
    args = {"a": put(np.ones((SHIFT + 1, 1), np.float32)), "m": SHIFT + 1, "n": 1, "lda": 1}

    def call(sums, upper):
        rows(sums=memory[sums : sums + SHIFT + 1], upper=memory[upper : upper + SHIFT + 1, None], **args)

    call(0, 2 * SHIFT)
    before = get(memory).copy()
    assert before.sum() == SHIFT + 2
    for places in [(0, 0), (0, SHIFT), (2 * SHIFT, SHIFT)]:
        with route.refuses("outputs 'sums' and 'upper' overlap"):
            call(*places)
    assert_array_equal(get(memory), before)


@on(ON_NUMPY, ON_DEVICE, IN_C)
def test_an_input_that_overlaps_an_output_is_read_first(route, axpy, put):
    n, values = 2 * SHIFT + 1, np.arange(7 * SHIFT, dtype=np.float32)
    x, y = np.s_[2 * SHIFT : 2 * SHIFT + n], np.ones(n, np.float32)
    for shift in [-2 * SHIFT, -SHIFT, 0, SHIFT, 2 * SHIFT, *[-1, 1, 9] * (route.form != "c")]:
        memory, out = put(values), np.s_[x.start + shift : x.stop + shift]
        axpy(alpha=2, x=put(values[x]), y=put(y), out=put(y), n=n)
        axpy(alpha=2, x=memory[x], y=put(y), out=memory[out], n=n)
        expected = values.copy()
        expected[out] = 2 * values[x] + 1
        assert_array_equal(get(memory), expected)


@on(ON_INTERFACE)
def test_what_would_need_a_new_device_array_is_refused(route, axpy, put):
    x, out = put(X), put(Y)
    with route.refuses("pass the output 'out' too"):
        axpy(alpha=1, x=x, y=x)
    for bad in (put(X.repeat(2))[::2], out):
        with route.refuses(r"'y' must have strides \(4,\).*Copy it"):
            axpy(alpha=1, x=x, y=bad, out=out)
    assert_array_equal(get(out), Y)


@with_copies
def test_new_outputs_are_the_kind_of_array_that_went_in(axpy, put):
    for n in (0, 1, 11):
        x = put(X[:n])
        first, second = (axpy(alpha=alpha, x=x, y=put(Y[:n]), out=None) for alpha in (2, 3))
        assert list(first) == ["out"] and type(first["out"]) is type(x)
        assert_array_equal([get(first["out"]), get(second["out"])], [2 * X[:n] + Y[:n], 3 * X[:n] + Y[:n]])


@on(ON_NUMPY)
def test_new_numpy_outputs_start_at_zero(route):
    for padding in ({}, {"lda": 9}):
        assert_array_equal(route.kernel("rows")(a=A, sums=np.zeros(3, np.float32), **padding)["upper"], np.triu(A))


@with_copies
def test_an_output_with_no_axes_and_an_empty_sum(route, put):
    total = route.kernel("total")
    for n in (11, 0):
        found = get(total(x=put(X[:n]))["out"])
        assert (found.shape, found) == ((), X[:n].sum())
    assert get(total(x=put(Y), out=put(found))["out"]) == Y.sum()


WAYS = {
    "strided": lambda a: a.repeat(2)[::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "misaligned": misaligned,
    "in a record": lambda a: np.rec.fromarrays([a.astype("i1"), a])["f1"],
    "of a subclass": lambda a: np.ma.array(a, copy=True),
}


@in_python
def test_numpy_arrays_may_lie_in_any_way_beside_the_routes_own(axpy, put):
    for name, way in WAYS.items():
        for odd in ["", "x", "out", "", "x y out", "x y out"]:
            given = {"x": X, "y": Y, "out": 0 * X}
            given = {key: way(value) if key in odd.split() else put(value) for key, value in given.items()}
            assert axpy(alpha=2, **given)["out"] is given["out"]
            assert_array_equal(get(given["out"]), 2 * X + Y, f"{name}: {odd}")
    assert_array_equal(axpy(alpha=2, x=X, y=np.broadcast_to(np.float32(5), X.shape))["out"], 2 * X + 5)
    assert_array_equal(axpy(alpha=np.float64(0.5), x=[2, 4], y=[0.5, 1], n=2.0)["out"], [1.5, 3])


@with_copies
def test_views_at_any_address_and_stride(route, axpy, put):
    values, memory = np.arange(22, dtype=np.float32), put(np.zeros(22, np.float32))
    for part in (np.s_[:11], np.s_[1:12], np.s_[2:13], np.s_[::2], np.s_[:11]):
        assert_array_equal(get(axpy(alpha=2, x=put(values)[part], y=put(Y))["out"]), 2 * values[part] + Y)
    axpy(alpha=1, x=put(X), y=put(Y), out=memory[1::2])
    assert_array_equal(get(memory).reshape(11, 2).T, [0 * X, X + Y])
    upper = put(np.full((3, 4), -1, np.float32))
    route.kernel("rows")(a=put(A.T.copy()).T, sums=put(X[:3]), upper=upper)
    assert_array_equal(get(upper), np.where(np.triu(np.ones_like(A)), A, -1))


@on(ON_NUMPY, ["compiled-gpu-cupy"], ON_INTERFACE)
def test_reversed_arrays_suit_a_kernel_that_takes_strides_as_sizes(route, put):
    spaced, out = route.kernel("spaced"), put(Y)
    assert_array_equal(get(spaced(x=put(X)[::-1], out=out)["out"]), 2 * X[::-1])
    spaced(x=put(Y), out=out[::-1])
    assert_array_equal(get(out), 2 * Y[::-1])
    with route.refuses("cannot hold shape"):
        spaced(x=X, out=out, incx=-1)


@with_copies
def test_outputs_may_interleave_but_not_overlap(route, put):
    rows, memory = route.kernel("rows"), put(np.zeros((3, 5), np.float32))
    with route.refuses("outputs 'sums' and 'upper' overlap"):
        rows(a=A, sums=memory[:, 3], upper=memory[:, :4])
    rows(a=A, sums=memory[:, 4], upper=memory[:, :4])
    assert_array_equal(get(memory), np.column_stack([np.triu(A), A.sum(axis=1)]))


@on(ON_NUMPY)
def test_an_output_may_have_any_strides_that_keep_its_elements_apart(route):
    def call(*strides):
        upper = np.lib.stride_tricks.as_strided(np.zeros(30, np.float32), (3, 4), strides)
        return route.kernel("rows")(a=A, sums=np.zeros(3, np.float32), upper=upper)["upper"]

    assert_array_equal(call(16, 12), np.triu(A))
    for strides in [(0, 4), (12, 4), (24, 12)]:
        with route.refuses("'upper' is written to, but its strides put several elements in one place"):
            call(*strides)


@in_python
def test_complex_half_and_bool(route, put):
    z, h, keep = (X + 1j * Y).astype(np.complex64), (X / 4).astype(np.float16), X % 3 == 0
    types, out = route.kernel("types"), put(z[1:])
    for keep_all in (False, True):
        types(w=2 - 1j, keep_all=keep_all, z=put(z)[1:], h=put(h)[1:], keep=put(keep)[1:], out=out)
        assert_allclose(get(out), ((2 - 1j) * z * h * (keep | keep_all))[1:])


@in_python
def test_defaults_serve_for_sizes_that_the_arrays_leave_open(route, put):
    u = np.arange(5, dtype=np.int32)
    assert_array_equal(get(route.kernel("flips")(u=put(u))["u"]), flipped(u, 3))


@with_copies
def test_of_two_open_sizes_a_module_defaults_the_first_by_name_and_a_winner_the_first_argument(route, put):
    lag = 2 if route.form == "module" else len(Y) - 5
    assert_array_equal(get(route.kernel("lag")(x=put(Y))["out"]), Y[lag:] - Y[:-lag])


def read_only(array):
    array.flags.writeable = False
    return array


@in_python
def test_what_is_kept_from_a_good_call_lets_no_bad_one_through(route, axpy, put):
    good = {"alpha": 2.0, "x": put(X), "y": put(Y), "out": put(0 * X), "n": 11}
    for change, message in [
        ({"x": put(X.astype(float))}, r"'x' has dtype float64, but axpy needs float32\. Convert it with x.astype"),
        ({"y": put(Y.view("i4"))}, "'y' has dtype int32"),
        ({"y": put(Y[:5]), "n": None}, r"'y' has shape \(5,\), but axpy needs \(n,\), with n=11 from 'x'"),
        ({"y": put(A)}, r"'y' has shape \(3, 4\), but axpy needs \(n,\)"),
        ({"n": 4}, "with n=4 from the call"),
        *(({"n": n}, "'n' must be a whole number") for n in (11.5, [11], 11 + 0j)),
        ({"n": 1 << 40}, "'n' must be a whole number from -2147483648 to 2147483647"),
        ({"alpha": 10**400}, "'alpha' is too large for float32"),
        ({"alpah": 1}, "no argument 'alpah'.*Did you mean 'alpha'"),
        ({"alpha": 1j}, r"'alpha' must be a real number \(float32\), not 1j"),
        *(({"alpha": alpha}, "'alpha' must be a real number") for alpha in ("2", X)),
        ({"alpha": None}, "'alpha' must be a real number|axpy needs 'alpha'"),
        ({"y": None}, "'y' must be an array|axpy needs 'y'"),
        ({"y": "text"}, "'y' must be an array of float32, not a str"),
        ({"y": [[1], [1, 2]]}, "'y' must be an array"),
        ({"y": np.ma.masked_less(Y, 3)}, "masked values"),
        ({"out": [0] * 11}, "'out' is written to, so it must be an array, not a list"),
        ({"out": read_only(0 * X)}, "read-only"),
        ({"out": read_only(X.repeat(2)[::2])}, "read-only"),
    ]:
        for _ in range(2):
            axpy(**good)
            with route.refuses(message):
                axpy(**good | change)
    with route.refuses("axpy needs 'alpha', 'y'"):
        axpy(x=put(X))
    with route.refuses(r"strides \(2, 1\), which cannot hold shape \(3, 4\)"):
        route.kernel("rows")(a=put(A), sums=put(X[:3]), lda=2)


@in_python
def test_threads_share_a_function_and_its_temporaries(route, put):
    flips, starts = route.kernel("flips"), [np.arange(30 + seed % 2, dtype=np.int32) * seed for seed in range(12)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda u: flips(u=u, steps=5)["u"], [*map(put, starts)]))
    assert [get(u).tolist() for u in found] == [flipped(u, 5).tolist() for u in starts]


@on(["compiled-native", "compiled-opencl-arrays", "compiled-gpu-cupy"])
def test_plans_are_kept_but_not_without_limit(axpy, put, monkeypatch):
    planned, call_sizes = [], caller.call_sizes
    monkeypatch.setattr(caller, "MAX_PLANS", 2)
    monkeypatch.setattr(caller, "call_sizes", lambda *args: planned.append(*args[1]["x"].shape) or call_sizes(*args))
    for alpha, n in enumerate([1, 1, 2, 1, 3, 1]):
        assert_array_equal(get(axpy(alpha=alpha, x=put(Y[-n:]), y=put(Y[-n:]), n=n)["out"]), (alpha + 1) * Y[-n:])
    assert planned == [1, 2, 3, 1]
    monkeypatch.setattr(caller, "check_names", None)  # A repeated call skips what cannot have changed.
    assert get(axpy(alpha=2, x=put(Y[-1:]), y=put(Y[-1:]), n=1)["out"]) == 3 * Y[-1]


@on(["module-native"])
def test_a_module_takes_numbers_loosely_and_passes_over_none(route, axpy):
    class Scalar:
        def __array__(self, dtype=None, copy=None):
            return np.array(2.0)

    assert_array_equal(axpy(alpha=Scalar(), x=X, y=Y, unknown=None)["out"], 2 * X + Y)
    ones = {"z": np.ones(1, "c8"), "h": np.ones(1, "f2"), "keep": [False]}
    assert route.kernel("types")(w=3, keep_all=2, **ones)["out"] == 3
