"""Steps keep NaNs, the signs of zeros, wrap-around, the widths of sums, and ties."""

import loopy as lp
import numpy as np
import pytest
from random_sequences import PLANNED_FOR, unoptimised
from stepping import schedule

import loopwright as lw
from loopwright.kernels.planning.derived import derive

pytestmark = [pytest.mark.usefixtures("native"), pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning")]

ROWS = "{[r,k]: 0<=r<2 and 0<=k<n}"
BIG = 2_000_000_000
REGROUPINGS = {
    "lanes": lambda s: s.vectorize("k", width=4),
    "reduction": lambda s: s.as_reduction("k").split("k", 4, inner="l.0").reduce_across_groups("k_outer"),
    "accumulated": lambda s: s.as_reduction("k").vectorize("k", width=4),
    "copies": lambda s: s.split("k", 2).private_copies("y", "k_inner").tag(k_inner="g.0"),
}


def rows(statements, **dtypes):
    """`y` and `z` have an element for each row, and the other arrays one for each `k` as well."""
    domains = [ROWS, *["{[j]: 0<=j<2}"] * ("sum(j" in statements)]
    return schedule(
        domains, statements, {name: ("2" if name in "yz" else "2,n", dtype) for name, dtype in dtypes.items()}
    )


def gives(s, expected, **inputs):
    """Bit for bit, but for the kind of a NaN."""
    given = {name: np.array(value, s.dtype(name)) for name, value in inputs.items()}
    found = unoptimised(s)(**given)["y"]
    assert list(map(repr, found)) == list(map(repr, np.array(expected, s.dtype("y"))))


@pytest.mark.parametrize("how", REGROUPINGS)
def test_totals_survive_regrouping(how):
    statements = "y[r] = fmin(y[r], a[r,k])"
    gives(
        REGROUPINGS[how](rows(statements, y="f4", a="f4")),
        [np.nan, 2],
        y=[np.nan] * 2,
        a=[[np.nan] * 5, [3, np.nan, 2, 4, 5]],
    )
    s = REGROUPINGS[how](rows("y[r] = y[r] + a[r,k]", y="f8", a="f8"))
    gives(s, [-0.0, 0.0], y=[-0.0, -0.0], a=[[-0.0] * 5, [-0.0] * 4 + [0.0]])
    s = REGROUPINGS[how](rows("y[r] = y[r] + a[r,k] + a[r,k] - b[r,k]", y="i8", a="i4", b="u4"))
    gives(s, [10 * BIG - 5] * 2, y=[0, 0], a=[[BIG] * 5] * 2, b=[[1] * 5] * 2)


def test_accumulate_keeps_the_width_and_the_zero_of_a_sum():
    s = rows("y[r] = sum(k, a[r,k])", y="i8", a="i4").split("k", 2).accumulate("k_outer")
    gives(s, [3 * BIG - 2**32, 6], a=[[BIG] * 3, [1, 2, 3]])
    s = rows("y[r] = z[r] + sum(k, a[r,k])", y="f4", z="f4", a="f4").accumulate("k")
    gives(s, [0.0, 1], z=[-0.0, 1], a=[[-0.0]] * 2)


@pytest.mark.parametrize(
    ("statement", "dtypes", "step"),
    [
        ("y[r] = y[r] + sum(k, a[r,k])", ("i8", "i4"), lambda s: s.accumulate("k")),
        ("y[r] = sum(k, a[r,k])", ("f4", "f8"), lambda s: s.accumulate("k")),
        ("y[r] = sum(k, a[r,k])", ("f8", "i4"), lambda s: s.accumulate("k")),
        ("y[r] = sum(j, 5000000000*sum(k, a[r,k]))", ("i8", "i4"), lambda s: s.reduce_across_groups("k")),
        ("y[r] = maximum(y[r], a[r,k])", ("u1", "i4"), lambda s: s.as_reduction("k")),
        ("y[r] = maximum(y[r], a[r,k] + a[r,k])", ("u1", "u1"), lambda s: s.vectorize("k", width=4)),
        ("<> t = a[r,k]\ny[r] = y[r] + t", ("i4", "f4"), lambda s: s.split("k", 2).reorder("k_inner", "k_outer")),
        ("y[r] = y[r] + a[r,k]", ("?", "i4"), lambda s: s.vectorize("k", width=4)),
    ],
)
def test_what_a_store_cuts_off_is_not_regrouped(statement, dtypes, step):
    with pytest.raises(lw.IllegalStep):
        step(rows(statement, y=dtypes[0], a=dtypes[1]))


def test_steps_are_made_again_once_the_types_are_known():
    untyped = lw.Schedule(lp.make_kernel(ROWS, "y[r] = sum(k, a[r,k])", lang_version=(2018, 2))).accumulate("k")
    gives(untyped.with_dtypes({"a": "i4", "y": "i8"}), [2 * BIG - 2**32] * 2, a=[[BIG] * 2] * 2)
    with pytest.raises(lw.IllegalStep, match="rounded to float32"):
        untyped.with_dtypes({"a": "f8", "y": "f4"})


def test_a_moved_value_keeps_its_type():
    s = rows("y[r] = y[r] + a[r,k] / 3", y="f8", a="f4").precompute("a / 3")
    gives(s, [1 / 3, 2 / 3], y=[0, 0], a=[[1], [2]])
    s = rows("y[r] = y[r] + (a[r,k] / 2)*2", y="i4", a="i4").precompute("a / 2")
    gives(s, [6, -2], y=[0, 0], a=[[7], [-3]])
    s = rows("<float32> t = a[r,k] / 3\ny[r] = y[r] + t", y="f8", a="f4").inline("t")
    gives(s, np.float32([1, 2]) / 3, y=[0, 0], a=[[1], [2]])
    s = rows("y[r] = sum(k, z[r]*a[r,k])", y="f4", z="f4", a="f4").hoist()
    gives(s, [0.0, -3], z=[-1, -1], a=[[1, -1], [1, 2]])
    s = rows("y[r] = y[r] + a[r,k]*n", y="i8", a="i4").fix(n=2)
    gives(s, [4 * BIG, 6], y=[0, 0], a=[[BIG] * 2, [1, 2]])
    with pytest.raises(lw.IllegalStep, match="wrap around"):
        rows("y[r] = y[r] + a[r,k] + b[r,k]", y="i8", a="i4", b="i4").precompute("a + b")


def test_copies_of_narrow_values():
    s = rows("y[r] = y[r] + a[r,k]", y="u1", a="u1").split("k", 2).private_copies("y", "k_inner", atomic=True)
    gives(s, [45, 4], y=[1, 1], a=[[200, 100], [1, 2]])
    statements = "for r\nz[r] = x[r] {id=set}\ny[r] = z[r] {dep=set}\nend"
    with pytest.raises(lw.IllegalStep, match="half precision"):
        schedule("{[r]: 0<=r<2}", statements, {"x,y": "2", "z": ("2", "f2")}).buffer("z")


def test_the_number_outside_a_halo_need_not_fit_the_array():
    shapes = {"x": ("4", "u1"), "y": ("4", "i4")}
    s = schedule("{[i,k]: 0<=i<4 and 0<=k<2}", "y[i] = sum(k, x[i+k] if i+k < 4 else -300)", shapes)
    gives(s.prefetch_halo("x", "i,k"), [256, 4, 5, -298], x=[255, 1, 3, 2])


def test_an_inlined_truth_is_one_or_zero():
    s = rows("<bool> t = a[r,k]\ny[r] = y[r] + t", y="i4", a="i4").inline("t")
    gives(s, [2, 0], y=[0, 0], a=[[256, -3], [0, 0]])


def test_no_copy_is_made_ahead_of_the_bounds_that_it_tests():
    statements = "for r\n<> stop = ends[r]\ny[r] = sum(k, z[r])\nend"
    s = schedule(["{[r]: 0<=r<2}", "{[k]: 0<=k<stop}"], statements, {"y,z,ends": "2"}, "i4").split("k", 2)
    with pytest.raises(lw.IllegalStep, match="needs stop"):
        s.pack("z", "k_inner,r")


def test_inline_refuses_a_value_whose_source_changes():
    s = schedule("{[i]: 0<=i<4}", "for i\n<> t = x[i]\nx[i] = 0\ny[i] = t\nend", {"x,y": "4"}, seq_dependencies=True)
    with pytest.raises(lw.IllegalStep, match="may change x"):
        s.inline("t")


@pytest.mark.parametrize("family", PLANNED_FOR)
def test_derived_recipes_keep_the_wrap_around_of_bytes(family):
    knl = rows("<> t = a[r,k]*a[r,k]\ny[r] = y[r] + t", y="i4", a="u1").kernel
    s, a = lw.Schedule(knl, {"n": 50_000}, PLANNED_FOR[family]), np.arange(200, dtype="u1").reshape(2, 100)
    recipe = derive(s)[0]
    tuned = recipe.schedule(s, **recipe.starts(s)[0])
    assert {"inline", "as_reduction"} <= {step.name for step in tuned.steps}
    gives(tuned, (a * a).sum(axis=1), y=[0, 0], a=a)


def test_ties_go_to_the_last():
    shapes = {"a": ("2,3,3", "f4"), "top": ("2", "f4"), "y": ("2", "i4")}
    s = schedule("{[r,i,j]: 0<=r<2 and 0<=i,j<3}", "top[r], y[r] = argmax((i,j), a[r,i,j], 3*i + j)", shapes)
    a = np.eye(3)[::-1] * [[[1]], [[np.nan]]]
    gives(s.unroll("j", 2).split("i", 2).vectorize("r"), [6, -1], a=a)
    for step in (
        lambda s: s.reorder("j", "i"),
        lambda s: s.tile(i=2, j=2),
        lambda s: s.split("j", 2).reorder("j_inner", "j_outer"),
        lambda s: s.apply(lp.prioritize_loops, "j,i"),
        lambda s: s.apply(lp.tag_inames, "j:l.0"),
        lambda s: s.vectorize("j"),
    ):
        with pytest.raises(lw.IllegalStep):
            step(s)


@pytest.mark.parametrize("statement", ["y[r] = sum(k, z[r]*a[r,k])", "y[r] = y[r] + z[r]*a[r,k]"])
def test_a_kernel_may_ask_for_its_very_rounding(statement):
    def strict(dtype):
        return lw.Schedule(lp.set_options(rows(statement, y=dtype, z=dtype, a=dtype).kernel, allow_fp_reordering=False))

    steps = [
        lambda s: s.split("k", 2).reorder("k_inner", "k_outer"),
        lambda s: s.hoist() if "sum" in statement else s.as_reduction("k"),
        lambda s: s.split("k", 2).partial_sums("k_outer") if "sum" in statement else s.vectorize("k", width=2),
    ]
    for step in steps:
        step(strict("i4"))
        with pytest.raises(lw.IllegalStep):
            step(strict("f4"))
    assert len(strict("f4").unroll("k", 2).vectorize("r").steps) == 2


def test_updates_that_wait_for_each_other_become_reductions():
    statements = "z[r] = z[r] + a[r,k] {id=first}\ny[r] = y[r] - a[r,k] {dep=first}"
    gives(rows(statements, y="i4", z="i4", a="i4").as_reduction("k"), [-3, -7], y=[0, 0], z=[0, 0], a=[[1, 2], [3, 4]])


def test_a_buffer_keeps_the_other_members_of_a_struct():
    pair = np.dtype([("first", "f4"), ("second", "i4")])
    s = schedule("{[i]: 0<=i<2}", "y[i].first = x[i]", {"x": "2", "y": ("2", pair)}).buffer("y")
    gives(s, [(5, 2), (6, 4)], x=[5, 6], y=[(1, 2), (3, 4)])


def test_recipes_are_derived_for_the_loops_of_a_callee():
    data, version = [lp.GlobalArg("u,v", "i4", shape=2)], {"lang_version": (2018, 2)}
    callee = lp.make_function("{[c]: 0<=c<2}", "v[c] = -u[c]", data, name="minus", **version)
    caller = schedule("{[i,j]: 0<=i<n and 0<=j<2}", "[j]: y[i,j] = minus([j]: x[i,j])", {"x,y": "n,2"}, "i4").kernel
    s = lw.Schedule(lp.merge([caller, callee]), {"n": 50_000}, PLANNED_FOR["gpu"])
    recipe = derive(s)[0]
    tuned = recipe.schedule(s, **recipe.starts(s)[0])
    assert "get_local_id" in tuned.code()
    gives(tuned, [[-1, -2]], x=[[1, 2]])


def test_temporaries_that_share_storage_conflict():
    options = {"shape": (3,), "base_storage": "both", "address_space": lp.AddressSpace.PRIVATE}
    data = [lp.GlobalArg("x,y,z", "i4", shape=3), *(lp.TemporaryVariable(name, "i4", **options) for name in "uv")]
    statements = ["u[i] = x[i]", "y[j] = u[2-j]", "v[k] = -x[k]", "z[l] = v[l]"]
    knl = lp.make_kernel("{[i,j,k,l]: 0<=i,j,k,l<3}", statements, data, seq_dependencies=True, lang_version=(2018, 2))
    s = lw.Schedule(lp.allocate_temporaries_for_base_storage(knl))
    gives(s.fuse("k", "l").vectorize("i"), [3, 2, 1], x=[1, 2, 3])
    with pytest.raises(lw.IllegalStep):
        s.fuse("j", "k")


@pytest.mark.parametrize(("operation", "sign", "expected"), [("sum", "+", -3), ("product", "*", -8)])
def test_the_type_of_a_total_reaches_into_its_terms_in_every_group(operation, sign, expected):
    s = rows(f"y[r] = {operation}(k, a[r,k] {sign} u[r,k])", y="i8", a="i4", u="u4")
    for each in (s, s.reduce_across_groups("k")):
        gives(each, [expected] * 2, a=[[-2] * 3] * 2, u=[[1] * 3] * 2)


@pytest.mark.parametrize(
    ("statements", "step", "wraps"),
    [
        ("y[r] = sum(k, @)", lambda s: s.reduce_across_groups("k"), False),
        ("y[r] = y[r] + (@)", lambda s: s.as_reduction("k").reduce_across_groups("k"), False),
        ("y[r] = @ + y[r]", lambda s: s.as_reduction("k"), True),
        ("<> t = @\ny[r] = y[r] + t", lambda s: s.inline("t"), True),
        ("y[r] = sum(k, q[r,0]*(@))", lambda s: s.hoist("k"), True),
    ],
)
def test_narrow_terms_wrap_around_only_before_they_meet_a_wide_one(statements, step, wraps):
    s = rows(statements.replace("@", "u[r,k] + u[r,k] + q[r,k]"), y="i8", u="u4", q="i8")
    for each in (s, step(s)):
        gives(each, [3 * (4 * BIG + 1 - wraps * 2**32)] * 2, y=[0, 0], u=[[2 * BIG] * 3] * 2, q=[[1] * 3] * 2)


def test_a_product_of_signed_and_unsigned_is_a_narrow_term():
    s = rows("y[r] = sum(k, u[r,k] + u[r,k]*a[r,k])", y="i8", u="u4", a="i4")
    for each in (s, s.reduce_across_groups("k")):
        gives(each, [6 * BIG] * 2, u=[[2 * BIG] * 3] * 2, a=[[0] * 3] * 2)
        gives(each, [12 * BIG] * 2, u=[[2 * BIG] * 3] * 2, a=[[1] * 3] * 2)


@pytest.mark.parametrize("test", ["k > 0", "u[r,k] > 0"])
@pytest.mark.parametrize("inner", [None, "ilp"])
def test_a_table_keeps_the_other_branch_where_a_read_would_lie_outside(test, inner):
    choice = f"a[r,k-1] if {test} else 300"
    s = rows(f"y[r] = sum(k, {choice})", y="f4", a="f4", u="i4")
    s = lw.Schedule(lp.set_options(s.kernel, enforce_array_accesses_within_bounds="no_check"))
    table = s.split("k", 2, inner=inner).precompute(choice, "k_inner")
    gives(table, [303, 309], a=[[1, 2, 3], [4, 5, 6]], u=[[0, 1, 1]] * 2)


@pytest.mark.parametrize(
    ("statement", "ways", "term"),
    [
        ("y[r] = y[r] - x[r,k]", ["lanes", "accumulated", "copies"], -5),
        ("y[r] = y[r] - x[r,k] + w[r,k]", ["lanes", "reduction"], -4),
        ("y[r] = -x[r,k] + y[r]", ["lanes", "reduction"], 2**32 - 5),
        ("y[r] = y[r] + sum(k, -x[r,k])", ["items", "vectors"], -5),
        ("y[r] = y[r] + sum(k, -x[r,k] + x[r,k]*x[r,k])", ["items"], 20),
    ],
)
def test_an_unsigned_term_is_subtracted_in_the_type_of_the_total(statement, ways, term):
    others = {"w": np.int64} if "w[" in statement else {}
    steps = REGROUPINGS | {
        "items": lambda s: s.split("k", 4, inner="l.0").reduce_across_groups("k_outer"),
        "vectors": lambda s: s.vectorize("k", width=4),
    }
    plain, inputs = rows(statement, y=np.int64, x=np.uint32, **others), dict.fromkeys(others, np.ones((2, 7)))
    for s in (plain, *(steps[how](plain) for how in ways)):
        gives(s, [7 * term] * 2, y=[0, 0], x=np.full((2, 7), 5), **inputs)


def line(statements, *data, domain="{[i]: 2<=i<4}", **options):
    return lw.Schedule(
        lp.make_kernel(domain, statements, [*data, ...], seq_dependencies=True, lang_version=(2018, 2), **options)
    )


def arrays(**dtypes):
    return [lp.GlobalArg(name, dtype, 4, is_input=True) for name, dtype in dtypes.items()]


@pytest.mark.parametrize(
    ("dtype", "step"),
    [
        ("f4", lambda s: s.split("i", 2)),
        ("f8", lambda s: s.fuse_nests("y", {"i": 2})),
        ("i8", lambda s: s.shift("i", 5)),
    ],
)
def test_a_counter_still_wraps_around_with_an_unsigned_value(dtype, step):
    s = step(line("y[i] = u[i]*i + (u[i]*(i + 2) >> 1)", *arrays(y=dtype, u="u4")))
    gives(s, [0, 0, 2 + 2, 2**31 + 2**30], y=[0] * 4, u=[0, 0, 2**31 + 1, 2**31])


@pytest.mark.parametrize("step", ["fix", "specialize"])
def test_a_size_keeps_its_width_beside_data_in_a_subscript(step):
    data = [*arrays(y="i4", at="u4"), lp.GlobalArg("x", "i4", "n"), lp.ValueArg("n", "i8")]
    s = getattr(line("y[i] = x[(at[i]*n) % 7]", *data), step)(n=9)
    gives(s, [0, 0, 9 * 2**31 % 7, 9 * 2**30 % 7], y=[0] * 4, x=range(9), at=[0, 0, 2**31, 2**30])


@pytest.mark.parametrize("step", [lambda s: s.expand("t", "i"), lambda s: s.shift("i", 5)])
def test_a_flat_index_stays_wide(step):
    s = step(line(f"for i\n<int32> t = {BIG}*i\ny[i] = t\nend", *arrays(y="i8")))
    gives(s, [0, 0, 2 * BIG, 3 * BIG], y=[0] * 4)


def test_a_private_half_is_not_rounded_once_it_is_expanded():
    data = [lp.GlobalArg("x,y", "f4", "n"), lp.TemporaryVariable("t", np.float16, ())]
    s = line("for i\nt = x[i]\ny[i] = t\nend", *data, domain="{[i]: 0<=i<n}")
    gives(s.expand("t", "i"), [2049], x=[2049])


@pytest.mark.parametrize(
    ("statements", "step"),
    [
        ("y[i] = a[i] + 1.0*(b[i] - a[i])", lambda s: s.simplify()),
        ("y[i] = a[i] + (b[i] - a[i] if i > 0 else b[i])", lambda s: s.simplify()),
        ("<> t = b[i] + b[i]\ny[i] = a[i] + t - a[i]", lambda s: s.inline("t")),
    ],
)
def test_a_kernel_that_asks_for_its_very_rounding_keeps_its_brackets(statements, step):
    s = line(statements, *arrays(y="f4", a="f4", b="f4"), options=lp.Options(allow_fp_reordering=False))
    gives(step(s), [0, 0, *[2 if "<>" in statements else 1] * 2], y=[0] * 4, a=[2**24] * 4, b=[1] * 4)


def test_simplify_lets_no_wide_sum_reach_into_a_narrow_one():
    s = line("y[i] = y[i] + 1*(u[i] + u[i] + y[i])", *arrays(y="i8", u="u4"))
    gives(s.simplify(), [1, 1, 2, 2], y=[1] * 4, u=[2**31] * 4)
