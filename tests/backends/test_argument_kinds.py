"""loopy's less common kinds of argument, on each way to make a call."""

import dataclasses

import loopy as lp
import numpy as np
import pytest
from call_routes import BODY, DOUBLE4, exported, on, open_route, program_of
from numpy.testing import assert_array_equal

import loopwright as lw
from loopwright.backends.c_flags import options_for
from loopwright.backends.program import Program

pytestmark = pytest.mark.slow

X = np.arange(12, dtype=np.float32)
A = X.reshape(4, 3)

COMPILED = ["compiled-native", "compiled-opencl-arrays", "compiled-gpu-cupy"]
IN_PYTHON = [*COMPILED, "module-native"]
IN_C = ["c-native", "c-opencl-arrays"]


@pytest.fixture
def route(request):
    return open_route(request)


def get(array):
    return array if isinstance(array, np.ndarray) else array.get()


@on(COMPILED)
def test_automatic_strides_vector_axes_and_constants(route):
    call, put = route.kernel("automatic"), route.put
    given = {"points": A, "weights": put(X[1:4])}
    for a, values in [
        (put(A), A),
        (put(A.T.copy()).T, A),
        (put(A.repeat(2, 1))[:, 1::2], A),
        (put(A)[:, :0], A[:, :0]),
    ]:
        outputs = call(a=a, **given)
        assert_array_equal(get(outputs["out"]), 2 * values)
        assert outputs["out"].strides == (4 * values.shape[1], 4) or not values.size
        assert outputs["turned"].strides == (16, 4)
    turned, out = np.zeros((4, 3), np.float32), put(A.T.copy()).T
    call(a=put(A), out=out, turned=turned, **given)
    assert_array_equal([get(out), turned], [2 * A, A[:, ::-1] * X[1:4]])


@on(COMPILED, ["compiled-opencl"])
def test_arrays_with_no_shape_are_read_as_they_lie_and_never_left(route):
    call, put = route.kernel("open"), route.put
    for a in (put(A.T.copy()).T, put(A.T.copy()), put(A.ravel("F"))):
        assert_array_equal(get(call(a=a, b=np.asfortranarray(A), out=put(X), m=4, inc=1)["out"]), 2 * X)
    memory = put(np.zeros(40, np.float32))
    good = {"a": a, "b": put(A), "out": memory[:23], "m": 4, "inc": 2}
    for change, message in [
        ({"inc": 3}, "at inc=3, m=4, open needs 34 elements of 'out', which has 23"),
        ({"out": memory[:22]}, "needs 23 elements of 'out', which has 22"),
        ({"inc": -1}, "goes before the first element of 'out'"),
        ({"a": a[:11]}, "needs 12 elements of 'a'"),
        ({"b": put(A[:3])}, "needs 12 elements of 'b', which has 9"),
        ({"b": put(A.reshape(6, 2))}, r"needs \(any, 3\)"),
    ]:
        call(**good)
        with route.refuses(message):
            call(**good | change)
    assert_array_equal(get(memory), np.pad(np.column_stack([2 * X, 0 * X]).ravel(), (0, 16)))


@on(IN_PYTHON, ["compiled-emulator", "module-opencl", "module-gpu"], IN_C)
def test_build_options_and_what_is_assumed_of_a_real_number(route):
    call, out = route.kernel("shifted"), route.put(0 * X)
    given = {"x": route.put(X), "out": out, "n": 12, "start": 0}
    for gain in (9, 0.5):
        assert_array_equal(get(call(gain=gain, **given)["out"]), gain * X + 5)
    for gain in (0, -0.5, 10.5, np.nan, np.inf):
        with route.refuses("shifted assumes .*gain.*, which fails at gain="):
            call(gain=gain, **given)
    assert_array_equal(get(out), X / 2 + 5)


@on(["compiled-opencl-arrays"])
def test_an_offset_counts_from_the_start_of_the_buffer(route):
    call, x = route.kernel("shifted"), route.put(X)
    for start in (0, 3, 4):
        for stated in ({}, {"start": start}):
            assert_array_equal(call(x=x[start:][:5], gain=1, **stated)["out"].get(), X[start:][:5] + 5)
    assert_array_equal(call(x=x[3::2], gain=1)["out"].get(), X[3::2] + 5)
    for start, message in [(2, "goes before the first element of 'x'"), (4, "needs 6 elements of 'x', which has 5")]:
        with route.refuses(message):
            call(x=x[3:8], gain=1, start=start)
    assert_array_equal(call(x=x[3:8], out=x[4:9], gain=1)["out"].get(), X[3:8] + 5)


@on(["compiled-opencl-arrays"])
def test_an_image_is_read_as_an_array(route, queue):
    cl, rows = pytest.importorskip("pyopencl"), route.kernel("rows")
    if not queue.device.image_support:
        pytest.skip("needs images")
    pixels = np.stack([A, -A, -A, -A], axis=-1)
    for image in (cl.image_from_array(queue.context, A), cl.image_from_array(queue.context, pixels, 4)):
        assert_array_equal(rows(a=image, sums=route.put(0 * X[:4]))["sums"].get(), A.sum(axis=1))
    with route.refuses("cannot be read as float32"):
        rows(a=cl.image_from_array(queue.context, A.astype(np.int32)), sums=route.put(X[:4]))


@on(IN_PYTHON)
def test_a_sep_argument_goes_in_and_comes_out_whole(route):
    call, put = route.kernel("parts"), route.put
    x, expected = np.empty(2, object), [X[6:], X[:6] + 1]
    x[0], x[1] = put(X[:6]), put(X[6:])
    for given in ({"x": x}, {"x": list(x)}, {"x": put(X.reshape(2, 6))}, {"x_s0": x[0], "x_s1": x[1]}):
        outputs = call(**given)
        assert (outputs["out"].shape, outputs["out"].dtype) == ((2,), object)
        assert outputs["out"][1] is outputs["out_s1"]
        assert_array_equal([*map(get, outputs["out"])], expected)
    out = [put(X[:6]), put(X[:6])]
    assert call(x=x, out=out)["out"] is out
    assert_array_equal([*map(get, out)], expected)
    for given, message in [
        ({}, "parts needs 'x', which"),
        ({"x": x[:1]}, r"'x' must be an object array of shape \(2,\), not one of shape \(1,\)"),
        ({"x": 3}, "'x' must be an object array"),
        ({"x": x, "x_s0": x[0]}, "'x_s0' is a part of 'x', and the call gives both"),
    ]:
        with route.refuses(message):
            call(**given)


@on(COMPILED, IN_C)
def test_structs_as_arrays_and_as_a_scalar(route):
    call, bodies, before = route.kernel("structs"), np.zeros(12, BODY), np.ones(12, BODY)
    bodies["kind"], bodies["mass"] = X, X / 4
    for unit in (np.array((3, 0, 2.0), BODY)[()], (3, 0, 2.0)):
        out = get(call(bodies=route.put(bodies), out=route.put(before), more=1, unit=unit, n=12)["out"])
        assert_array_equal([out["kind"], out["mass"], out["spare"][:, 8]], [X + 4, X / 2, X**0])
    if route.form != "c":
        assert call(bodies=route.put(bodies)[1:], more=0, unit=unit)["out"].dtype == BODY
        with route.refuses("'bodies' has dtype .*, but structs needs"):
            call(bodies=bodies[["mass", "kind"]], more=0, unit=unit)
        with route.refuses("'unit' must be one value of"):
            call(bodies=bodies, more=0, unit=2.0)


@on(
    ["compiled-native", "compiled-opencl", "compiled-opencl-arrays", "compiled-gpu-cupy", "module-native"], ["c-native"]
)
def test_sizes_of_zero(route):
    sums, put = route.put(X[:4]), route.put
    route.kernel("rows")(a=put(A[:, :0]), sums=sums, upper=put(A[:, :0]), m=4, n=0, lda=0)
    assert_array_equal(get(sums), X[:4])
    assert get(route.kernel("total")(x=put(X[:0]), out=put(np.array(7, np.float32)), n=0)["out"]) == 0


@pytest.mark.devices("native", "opencl")
def test_scalars_of_every_dtype(device):
    values = [True, -3, 200, -300, 60000, -7, 4 * 10**9, -(2**40), 2**63 + 5, 0.1, 0.1, 0.1, 0.1 + 2j, 0.1j]
    given = {
        f"a{n}": np.dtype(code).type(value)
        for n, (code, value) in enumerate(zip("?bBhHiIqQefdFD", values, strict=True))
    }
    args = [lp.ValueArg(name, value.dtype) for name, value in given.items()]
    args += [lp.GlobalArg(f"{name}_out", value.dtype, shape=()) for name, value in given.items()]
    knl = lp.make_kernel("{:}", [f"{name}_out = {name}" for name in given], args, lang_version=(2018, 2))
    outputs = lw.Schedule(knl).compile(device)(**dict(zip(given, values, strict=True)))
    assert [*outputs.values()] == [*given.values()]


@on(["compiled-native", "compiled-opencl", "compiled-gpu", "c-native"])
def test_vector_types_need_more_alignment_than_numpy_gives(route):
    call, memory = route.kernel("vectors"), np.arange(64.0)
    for start in range(-memory.ctypes.data % 16 // 8, 8, 2):
        x, outputs = memory[start : start + 12].view(DOUBLE4), {"out": np.zeros(3, DOUBLE4), "last": np.zeros(3)}
        for given in [outputs] if route.form == "c" else [outputs, {}]:
            found = call(x=x, n=3, shift=(1, 2, 3, 4), **given)
            assert_array_equal(found["out"], x)
            assert_array_equal(found["last"], x["s0"] + 4)


def test_exported_c_refuses_an_array_with_no_shape(native):
    with pytest.raises(lw.Error, match="'a' has no shape"):
        exported("open", native, ".c")


@pytest.mark.parametrize("name", ["open", "shifted", "parts", "structs"])
def test_json_keeps_all_of_it(name):
    program = program_of(name, "c")
    assert Program.from_json(program.to_json()) == program
    assert dataclasses.replace(program, build_options=("-DOTHER",)).digest() != program.digest()


def test_options_are_passed_on_dropped_or_refused():
    given = ["-D A=1", "-U", "B", '-I"some folder"', "-cl-fast-relaxed-math", "-DC=$(true);"]
    assert options_for("opencl", given) == tuple(given)
    assert options_for("cuda", given) == options_for("c", given) == ("-DA=1", "-UB", "-Isome folder", "-DC=$(true);")
    assert options_for("opencl", "-DA -DB") == ("-DA", "-DB")
    for bad, message in [
        ("-cl-single-precision-constant", "constant is for OpenCL"),
        ("-D", "no value"),
        ('"', "read"),
    ]:
        with pytest.raises(lw.Error, match=message):
            options_for("c", [bad])
