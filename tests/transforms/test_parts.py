"""`in_parts`: regions with steps of their own."""

import loopy as lp
import numpy as np
import pytest
from large_kernels import rounds, rounds_case
from stepping import agrees, numbers, schedule

import loopwright as lw
from loopwright.common.errors import InputError, StepError


def shared_out(s):
    """Whatever the first region's loops are called."""
    for iname in sorted(iname for iname in s.kernel.default_entrypoint.all_inames() if iname[1:2] == "e"):
        s = s.split(iname, 4, outer="g.0")
    return s


def regions(*ks):
    return [f"g{k},m{k},s{k}" for k in ks]


@pytest.fixture(scope="module")
def cut():
    return lw.Schedule(rounds(4)).in_parts((shared_out, *regions(1, 2)))


@pytest.mark.devices("native", "opencl")
def test_regions_of_one_shape_share_functions_and_storage(cut, device):
    inputs, out = rounds_case(4, 11)
    agrees(cut, device, (inputs, {"out": out}))
    program = cut.program(device.target)
    assert len(program.functions) == 2 + 2 * len({launch.name for launch in program.functions[1:-1]})
    assert len(program.temporaries) < len(lw.Schedule(rounds(4)).program().temporaries)


def test_cuda_names_each_array_in_its_own_function(cut):
    program = cut.program("cuda")
    for launch in program.functions:
        head = program.source.split(f" {launch.name}(")[1].split("{")[0]
        assert all(name in head for name in launch.arguments)


def test_later_steps_and_loopy_see_the_joined_kernel(cut, native, queue):
    inputs, out = rounds_case(4, 11)
    agrees(cut.split("se3", 2), native, (inputs, {"out": out}))
    np.testing.assert_allclose(cut.kernel.executor(queue)(queue, **inputs)[1][0], out)


def test_the_steps_of_parts_are_saved_and_printed(cut):
    digest, space = cut.program().digest(), {}
    assert lw.Schedule.from_json(rounds(4), cut.to_json()).program().digest() == digest
    exec(cut.to_python(), space)
    assert space["tuned"].schedule(rounds(4)).program().digest() == digest
    assert 'def part_1(s):\n    s = s.split("ge1", 4, outer="g.0")' in cut.to_python()


@pytest.mark.parametrize(
    ("recipes", "words"),
    [
        ("[]", "an entry for each"),
        ('[[{"step": "apply", "function": "os.system"}]]', "loopy transformation"),
        ('[[{"step": "in_parts"}]]', "again"),
        ("[3]", "a list of at most"),
    ],
)
def test_the_steps_of_saved_parts_are_checked(recipes, words):
    step = f'{{"step": "in_parts", "args": [[["g0"]]], "recipes": {recipes}}}'
    with pytest.raises(InputError, match=words):
        lw.Schedule.from_json(rounds(1), f'{{"format": "loopwright-recipe", "version": 1, "steps": [{step}]}}')


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([(shared_out, "g1,s1")], "other statements must come in between"),
        ([(shared_out, "g1", "m1")], "differs from that of g1"),
        ([(shared_out, "g1"), (shared_out, "m1,g1")], "in two regions"),
        ([(shared_out, "g9")], "no statement 'g9'"),
        ([(lambda s: s.fix(n=3), "g1")], "which the rest of the kernel sees"),
        ([(lambda s: s.kernel, "g1")], "must return the Schedule"),
        (["g1"], "expected a recipe"),
    ],
)
def test_bad_parts_are_refused(parts, words):
    with pytest.raises(StepError, match=words):
        lw.Schedule(rounds(2)).in_parts(*parts)


@pytest.mark.parametrize("second", ["b[j] = x[j] + 1.0", "b[j] = x[j] + 2", "b[j] = x[7 - j] + 1", "b[j] = z[j] + 1"])
def test_a_number_a_subscript_or_a_type_makes_another_shape(second):
    shapes = {"x": "8", "z": ("8", np.int32), "a": "8", "b": "8"}
    s = schedule(["{[i]: 0<=i<8}", "{[j]: 0<=j<8}"], ["a[i] = x[i] + 1 {id=a}", f"{second} {{id=b}}"], shapes)
    with pytest.raises(StepError, match="differs"):
        s.in_parts((lambda s: s, "a", "b"))


def test_values_cross_a_cut_unchanged(native):
    """A private scalar, a table, an array that two parts write, one domain for two nests, and bounds from data."""
    table = lp.TemporaryVariable("w", initializer=np.array([2, 3], np.float32), shape=(2,), read_only=True,
                                 address_space=lp.AddressSpace.GLOBAL)  # fmt: skip
    lines = """
        <> scale = 2*x[0] {id=scale}
        y[i] = scale*x[i] + w[0] {id=first}
        y[2*j] = y[2*j] + scale*w[1] {id=second, dep=first}
        <> stop = ends[0] {id=stop}
        z[0] = sum(k, y[k]) {id=total, dep=second:stop}
    """
    args = [table, lp.GlobalArg("x,y", np.float32, 8), lp.GlobalArg("ends", np.int32, 1), ...]
    knl = lp.make_kernel(["{[i,j]: 0<=i<8 and 0<=j<4}", "{[k]: 0<=k<stop}"], lines, args, lang_version=(2018, 2))
    s = lw.Schedule(knl).in_parts(
        (lambda s: s.tag(i="g.0"), "first"), (lambda s: s.tag(j="vec"), "second"), (lambda s: s, "total")
    )
    x = numbers(8)
    y = 2 * x[0] * x + 2 + np.tile([6 * x[0], 0], 4)
    assert len(s.program().functions) == 4
    agrees(s, native, ({"x": x, "y": 0 * x, "ends": np.array([5], np.int32)}, {"y": y, "z": [y[:5].sum()]}))
