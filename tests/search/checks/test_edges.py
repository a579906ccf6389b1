"""Inputs chosen from the kernel: they show faults in every branch, and none in right candidates."""

import loopy as lp
import numpy as np
import pytest
from checking import kernel

from loopwright.search.checks import other_sizes
from loopwright.search.measurer import OTHER_SIZES
from loopwright.search.workers.process import WorkerKilled


def line(code, dtype=np.float32, length="n"):
    knl = kernel(f"{{[i]: 0<=i<{length}}}", f"for i\n{code}\nend", dtype, x=(length,), y=(length,), out=(length,))
    return knl.with_kernel(knl.default_entrypoint.copy(args=[*knl.default_entrypoint.args, lp.ValueArg("a", dtype)]))


def rows(code, dtype=np.float32):
    return kernel("{[i,j]: 0<=i<n and 0<=j<24}", code, dtype, x=("n", 24), y=(24,), out=("n",))


def integers(code):
    return line(code, np.int32)


@pytest.mark.parametrize(
    ("make", "code", "right", "wrong"),
    [
        pytest.param(line, "out[i] = x[i] if x[i] {} a else y[i]", ">", ">=", id="a tie with a scalar"),
        pytest.param(line, "out[i] = {} if 3*x[i] + 1 == 22 else x[i]", 1, 2, id="equality of a computed value"),
        pytest.param(
            line,
            "grown(v) := 0.3f*exp(v)\n<> r = grown(x[i])\nout[i] = {} if r > 1000 and r < 1001 else x[i]",
            1,
            2,
            id="a narrow band, through a rule and a temporary",
        ),
        pytest.param(line, "if x[i] > 50\nif y[i] < -70\nout[i] = {}\nend\nend", 3, 4, id="predicates"),
        pytest.param(line, "out[i] = {}", "0 if isnan(x[i]) else abs(x[i])", "abs(x[i])", id="NaN"),
        pytest.param(line, "out[i] = x[i]*(y[i] if x[i] {} 0 else 1)", ">", ">=", id="a NaN at a tie"),
        pytest.param(line, "out[i] = {}", "1/(1 + exp(-x[i]))", "exp(x[i])/(1 + exp(x[i]))", id="overflow"),
        pytest.param(line, "out[i] = {}*x[i] if i > 7000 else x[i]", 5, 4, id="beyond the tuned size"),
        pytest.param(integers, "out[i] = {}", "x[i] + (y[i] - x[i])//2", "(x[i] + y[i])//2", id="limits of integers"),
        pytest.param(rows, "out[i] = fmin(sum(j, x[i,j]*y[j]), {})", 5000, 5100, id="a threshold on a sum"),
        pytest.param(rows, "out[i] = reduce(max, j, {})", "x[i,j]", "fmax(x[i,j], -1e6f)", id="the start of a maximum"),
        pytest.param(
            rows,
            "out[i] = sum(j, 1e6f*x[i,j] if abs(x[i,j]) > 1e-9f else {}*x[i,j])",
            2,
            3,
            id="terms that the others would drown",
        ),
    ],
)
def test_a_fault_that_friendly_inputs_miss_is_found(checker, make, code, right, wrong):
    verdict = checker(make(code.format(right)), {"n": 40}, {"a": 0.25} if make is line else None)
    assert " on " in verdict(make(code.format(wrong))).rpartition("wrong)")[2]
    assert verdict.measurer.current_notes() == []


@pytest.mark.parametrize(
    ("make", "code", "other"),
    [
        pytest.param(
            line, "1 if x[i]*y[i] + 0.1f*x[i] > 1 else 0", "1 if x[i]*(y[i] + 0.1f) > 1 else 0", id="rounding"
        ),
        pytest.param(
            line,
            "x[i]*log(x[i])/y[i]",
            "(7 + 0*x[i]*y[i]) if x[i] <= 0 or y[i] == 0 else x[i]*log(x[i])/y[i]",
            id="domain",
        ),
        pytest.param(line, "log(1 + exp(x[i]))", "x[i] if x[i] > 30 else log1p(exp(x[i]))", id="a stabler formula"),
        pytest.param(integers, "(x[i] + y[i])//2", "x[i]//2 + y[i]//2 + (x[i] & y[i] & 1)", id="signed overflow"),
        pytest.param(integers, "x[i] % (y[i] + 200)", "x[i] % (y[i] + 200) if y[i] != -200 else 9", id="by zero"),
        pytest.param(rows, "product(j, x[i,j])", "product(j, x[i,23-j])", id="the order of a product"),
        pytest.param(rows, "reduce(max, j, x[i,j])", "reduce(max, j, 9 if isnan(x[i,j]) else x[i,j])", id="NaN in max"),
        pytest.param(
            rows, "sum(j, x[i,j]*y[j] if j > 3 else 0)", "sum(j, x[i,j]*(y[j] if j > 3 else 0))", id="padding"
        ),
    ],
)
def test_what_the_kernel_does_not_define_turns_no_candidate_away(checker, make, code, other):
    assert checker(make(f"out[i] = {code}"), {"n": 40})(make(f"out[i] = {other}")) == "ok"


@pytest.mark.parametrize("result", ["out[i] = 1 if {} > 1 else 0", "<int32> whole = {}\nout[i] = whole"])
def test_a_last_bit_that_tips_a_branch_on_the_timed_inputs_is_excused_there_only(checker, result):
    x = np.random.default_rng(0).uniform(3, 9, 500).astype(np.float32)
    y = np.where(np.arange(500) < 100, 1 / x, x)
    verdict = checker(line(result.format("x[i]*y[i]")), inputs={"x": x, "y": y})
    assert verdict(line(result.format("(x[i]/3)*(3*y[i])"))) == "ok"
    assert verdict(line(result.format("(x[i]*y[i] - (9 if i == 300 else 0))"))).startswith("out[300]")


def test_a_conversion_to_an_integer_is_compared_only_where_it_fits(checker):
    def converted(value):
        return line(f"<int32> whole = {value}\nout[i] = whole")

    verdict = checker(converted("x[i]"), {"n": 40})
    assert verdict(converted("x[i] if abs(x[i]) < 3e9f else 5")) == "ok"
    assert "wrong" in verdict(converted("x[i] if abs(x[i]) < 3e4f else 5"))


def test_a_total_that_is_too_narrow_and_a_tie_that_falls_the_other_way_are_found(checker):
    def total(kind):
        code = f"for i\n<{kind}> t = 0 {{id=s}}\nt = t + x[i,j] {{id=a,dep=s}}\nout[i] = t // 64 {{dep=a}}\nend"
        return rows(code, np.int32)

    def where(index):
        return rows(f"for i\n<> top, <> at = argmax(j, x[i,{index}], {index})\nout[i] = at\nend")

    assert "wrong" in checker(total("int64"), {"n": 40})(total("int32"))
    assert " on inputs " in checker(where("j"), {"n": 40})(where("23 - j"))


def test_a_scalar_that_a_candidate_has_fixed_keeps_its_value_and_the_branches_are_still_reached(checker):
    def scaled(at_seven):
        return line(f"out[i] = {at_seven} if 3*x[i] + 1 == 22 else a*x[i]")

    verdict = checker(scaled(1), {"n": 40}, {"a": 2.0})
    assert verdict(scaled("2 - 1")) == "ok"
    assert verdict(lp.fix_parameters(scaled(1), a=2)) == "ok"
    assert verdict(lp.fix_parameters(scaled(5), a=2)).endswith("x=7 throughout")


def test_a_branch_that_no_input_reaches_is_named_and_remembered(checker):
    knl = line("out[i] = 1 if x[i]*x[i] < -1 else x[i]")
    verdict = checker(knl, {"n": 40})
    assert verdict(line("out[i] = x[i]"), takes_the_lead=True) == "ok"
    (note,) = checker(knl, {"n": 40}).measurer.notes
    assert "`x[i]*x[i] < -1` is true" in note


def test_a_large_kernel_of_fixed_size_is_checked_at_that_size_before_a_candidate_leads(checker, monkeypatch):
    def huber(slip):
        return line(f"out[i] = x[i] - {slip} if x[i] > 1 else 0.5f*x[i]*x[i]", length=3000)

    monkeypatch.setattr(other_sizes, "_SMALL_ELEMENTS", 100)
    given = {"x": np.zeros(3000, np.float32), "n": 1}
    verdict = checker(huber(0.5), inputs=given, reference=lambda x: 0.5 * x * x)  # Right only on those inputs.
    assert verdict(huber(0.6), takes_the_lead=True).endswith("on inputs of mixed kinds")
    assert verdict(huber("0.25f - 0.25f"), takes_the_lead=True) == "ok"


def test_index_arrays_stay_as_given_and_so_does_what_guards_them(checker):
    def gather(cap):
        code = f"out[i] = (fmin(x[at[i]], {cap}) if at[i] != 7 else 1) if mask[i] > 0 else 0"
        knl = lp.make_kernel("{[i]: 0<=i<n}", code, [lp.GlobalArg("x", shape="n"), ...], lang_version=(2018, 2))
        return lp.add_dtypes(knl, {"x,mask,out": np.float32, "at,n": np.int32})

    mask = np.arange(200, dtype=np.float32) % 2
    verdict = checker(gather(40), inputs={"mask": mask, "at": np.where(mask, 3, 2**30).astype(np.int32)})
    assert verdict(gather("20 + 20")) == "ok"
    assert "wrong" in verdict(gather(41))
    (note,) = verdict.measurer.current_notes()
    assert "`at[i] != 7` is false" in note and "cannot change at" in note


def test_a_kernel_with_work_items_of_its_own_is_instrumented(checker):
    def grouped(cap):
        return lp.split_iname(rows(f"out[i] = sum(j, fmin(x[i,j], {cap}))"), "i", 8, outer_tag="g.0", inner_tag="l.0")

    verdict = checker(grouped(40), {"n": 40})
    assert "wrong" in verdict(grouped(41))
    assert verdict.measurer.current_notes() == []


def test_a_pass_is_not_stored_if_the_machine_cost_some_cases(checker, monkeypatch):
    verdict = checker(line("out[i] = abs(x[i])"), {"n": 40})
    measurer, candidate = verdict.measurer, line("out[i] = fmax(x[i], -x[i])")

    def killed(code, case):
        raise WorkerKilled("died with SIGKILL")

    monkeypatch.setattr(measurer._client.service, "run", killed)
    assert verdict(candidate, takes_the_lead=True) == "ok"
    assert measurer._stored(measurer._best, OTHER_SIZES) is None
    assert "Some checks were skipped: the kernel died with SIGKILL." in measurer.notes


def test_a_divisor_that_is_all_rounding_turns_no_candidate_away(checker):
    def quotient(terms):
        code = f"<> r = (x[i] + 0.1)*(y[i] + 0.3) - ({terms}) + (1 if abs(x[i]) < 50 else 0)\nout[i] = 1/r**4"
        return line(code, np.float64)

    verdict = checker(quotient("x[i]*y[i] + 0.3*x[i] + 0.1*y[i] + 0.03"), {"n": 4000}, {"a": 0.25})
    assert verdict(quotient("0.03 + 0.1*y[i] + x[i]*(0.3 + y[i])")) == "ok"


def test_an_infinity_whose_sign_hangs_on_rounding_turns_no_candidate_away(checker):
    def root(difference):
        return line(f"<> t = y[i] + y[i]*({difference})\nout[i] = sqrt(t*t)", np.float64, 3000)

    verdict = checker(root("3*(0.1*x[i]) - 0.3*x[i]"), inputs={"a": 0.25, "n": 1})
    assert verdict(root("0.1*(3*x[i]) - x[i]*0.2 - x[i]*0.1"), takes_the_lead=True) == "ok"


@pytest.mark.parametrize("result", ["out[i] = {}", "<> rest = {}\nout[i] = rest / abs(rest) if n < 9 else x[i]"])
def test_a_result_that_is_all_rounding_turns_no_candidate_away(checker, result):
    def cancelled(expression, shift=""):
        return line(f"{result.format(expression)}\ny[i] = 3*x[i]{shift}", np.float64)

    verdict = checker(cancelled("x[i] - sqrt(x[i]*x[i] + 1)*(x[i]/sqrt(x[i]*x[i] + 1))"), {"n": 40})
    assert verdict(cancelled("x[i] - (x[i]/7)*7")) == "ok"
    assert verdict(cancelled("x[i] - (x[i]/7)*7", " + (1e-9 if n < 9 else 0)")).startswith("y[")
    if "rest" not in result:
        assert verdict(cancelled("1e-9*x[i]")).startswith("out[")


def test_a_kernel_that_amplifies_its_own_rounding_turns_no_candidate_away(checker):
    def amplified(third):
        return line(f"<> third = {third}\nout[i] = x[i] + 1e6*(3*third - x[i])", np.float64)

    verdict = checker(amplified("x[i]/3"), {"n": 40})
    assert verdict(amplified("(x[i]/21)*7")) == "ok"
    assert verdict(amplified("x[i]/3.000000001")).startswith("out[")
