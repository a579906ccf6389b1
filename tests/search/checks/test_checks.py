"""Right and wrong kernels given to the Measurer, with the device worker's service run in this process."""

import contextlib
import dataclasses

import loopy as lp
import numpy as np
import pytest
from checking import InProcess, kernel, vector
from stepping import schedule

import loopwright as lw
from loopwright.search.checks import oracle
from loopwright.search.checks.kernel_facts import Analysis
from loopwright.search.clock import Clock
from loopwright.search.measurer import Measurer
from loopwright.search.store.database import Store
from loopwright.search.task import make_task


@pytest.mark.devices("native", "opencl")
def test_each_way_of_being_wrong_is_named(checker):
    verdict = checker(vector("out[i] = 2*x[i]"), {"n": 100_003})
    assert verdict(vector("out[i] = x[i] + x[i]")) == "ok"
    assert verdict(vector("out[i] = 2*x[i]", domain="{[i]: 0<=i<n-1}")).startswith(
        "out[100002] was never written (1 of"
    )
    assert verdict(vector("out[i] = 2*x[i]", domain="{[i]: 0<=i<=n}")) == "it wrote past the end of out"
    assert verdict(vector("out[i] = 2*x[i] {id=a,dep=*}\nx[i] = 0 {dep=a}")) == "it changed its input x"
    assert verdict(vector("out[i] = 2*x[i]*(1.0001 if i == 77777 else 1)")).startswith("out[77777] is")


@pytest.mark.devices("native", "opencl")
def test_global_temporaries_are_guarded_and_start_as_nans(checker):
    def staged(written, more=""):
        code = f"held[j] = x[j % n] {{id=hold}}\nout[i] = 2*held[i] {more} {{dep=hold}}"
        held = lp.TemporaryVariable("held", np.float32, shape=("n + 1",), address_space=lp.AddressSpace.GLOBAL)
        arguments = [lp.GlobalArg("x,out", np.float32, shape="n"), lp.ValueArg("n", np.int32), held]
        options = lp.Options(enforce_array_bounds="no_check")
        domains = ["{[i]: 0<=i<n}", f"{{[j]: 0<=j<{written}}}"]
        return lp.make_kernel(domains, code, arguments, options=options, lang_version=(2018, 2))

    verdict = checker(vector("out[i] = 2*x[i]"), {"n": 50})
    assert verdict(staged("n")) == "ok"
    assert verdict(staged("n + 2")) == "it wrote past the end of held"
    assert verdict(staged("n", "+ 0.0f*held[n]")).startswith("out[0] is nan")


def test_elements_that_the_kernel_leaves_alone_must_stay_unwritten(checker):
    def reference(x):
        return np.concatenate([[0], np.diff(x)])

    verdict = checker(vector("out[i] = x[i] - x[i-1]", domain="{[i]: 1<=i<n}"), {"n": 50}, reference=reference)
    assert verdict(vector("out[i] = -x[i-1] + x[i]", domain="{[i]: 1<=i<n}")) == "ok"
    assert "out[0] was written, but" in verdict(vector("out[i] = x[i] - x[i-1] if i > 0 else 0"))


def test_the_smallest_of_outputs_that_differ_widely_in_scale_is_still_checked(checker):
    x = np.geomspace(1e-12, 1e12, 1000, dtype=np.float32)
    verdict = checker(vector("out[i] = sqrt(x[i])/3"), inputs={"x": x})
    assert verdict(vector("out[i] = sqrt(x[i]/9)")) == "ok"
    assert verdict(vector("out[i] = sqrt(x[i])/(3 if i > 0 else 3.01)")).startswith("out[0] is")


@pytest.mark.parametrize("reference", [None, lambda x: np.square(x, dtype=np.float64).sum()])
def test_one_term_lost_from_millions_is_caught_though_the_baseline_is_inaccurate(checker, reference):
    def total(domain, code):
        return kernel(domain, code, x=("n",), out=())

    x = np.full(4_000_000, 0.3, np.float32)  # Added in sequence, these drift by over 1%.
    verdict = checker(total("{[i]: 0<=i<n}", "out = sum(i, x[i]*x[i])"), inputs={"x": x}, reference=reference)
    blocks, code = "{[i,j]: 0<=i<2000 and 0<=j<2000}", "out = sum(i, sum(j, x[2000*i+j]*x[2000*i+j]{}))"
    assert verdict(lp.fix_parameters(total(blocks, code.replace("{}", "")), n=x.size)) == "ok"
    assert "whole-number inputs" in verdict(total(blocks, code.replace("{}", " if i+j < 3998 else 0")))


@pytest.mark.parametrize("term", ["sqrt(x[{}])", "1/x[{}]"])
def test_the_last_term_lost_from_a_million_is_caught_in_a_sum_that_cannot_be_exact(checker, term):
    def total(index, last="n"):
        return kernel(f"{{[i]: 0<=i<{last}}}", f"out = sum(i, {term.format(index)})", x=("n",), out=())

    verdict = checker(total("i"), inputs={"x": np.random.default_rng(0).uniform(1, 2, 10**6).astype(np.float32)})
    assert verdict(total("n-1-i")) == "ok"
    assert verdict(total("i", last="n-1")).endswith("with most terms switched off")


def test_a_reordered_sum_that_cancels_passes_and_a_dropped_term_does_not(checker):
    def rows(code):
        return kernel("{[i,j]: 0<=i<n and 0<=j<1000}", code, x=("n", 1000), out=("n",))

    verdict = checker(rows("out[i] = sum(j, x[i,j]/(2 + x[i,j]*x[i,j]))"), {"n": 2000})
    assert verdict(rows("out[i] = sum(j, x[i,999-j]/(2 + x[i,999-j]*x[i,999-j]))")) == "ok"
    assert "(1 of 2000" in verdict(rows("out[i] = sum(j, x[i,j]/(2 + x[i,j]*x[i,j]) if i+j > 0 else 0)"))


def test_a_slow_oracle_refines_its_tolerances_before_a_sum_that_cancels_is_called_wrong(checker, monkeypatch):
    def total(term):
        return kernel("{[i]: 0<=i<n}", f"out = sum(i, {term})", x=("n",), out=())

    monkeypatch.setattr(oracle, "_QUICK", 0)
    x = np.random.default_rng(0).permutation(np.linspace(-1, 1, 100_001, dtype=np.float32))
    verdict = checker(total("x[i]"), inputs={"x": x})
    assert verdict(total("x[n-1-i]")) == "ok"
    assert "whole-number inputs" in verdict(total("x[i] if i != 77777 else 0"))


@pytest.mark.parametrize(
    ("dtype", "error"),
    [(np.float16, "*1.01"), (np.float64, "*1.00000000001"), (np.complex64, "*1.0001"), (np.int64, "+1")],
)
def test_the_tolerance_follows_the_dtype(checker, dtype, error):
    large = {"x": np.arange(300) + 2**55} if dtype is np.int64 else None
    verdict = checker(vector("out[i] = 7*x[i]", dtype), {"n": 300}, large)
    assert verdict(vector("out[i] = 3*x[i] + 4*x[i]", dtype)) == "ok"
    assert "values are wrong" in verdict(vector(f"out[i] = 7*x[i]{error}", dtype))


def test_generated_inputs_suit_the_kernel(checker):
    verdict = checker(vector("out[i] = sqrt(log(x[i]))"), {"n": 64})
    assert "(64 of 64 values" in verdict(vector("out[i] = 2*sqrt(log(x[i]))"))


@pytest.mark.devices("native", "opencl")
def test_nan_and_infinity_must_match(checker):
    verdict = checker(vector("out[i] = 1/x[i]"), inputs={"x": np.array([np.nan, 0, np.inf, 2], np.float32)})
    assert verdict(vector("out[i] = 2/(2*x[i])")) == "ok"
    assert verdict(vector("out[i] = 1/x[i]", domain="{[i]: 1<=i<n}")).startswith("out[0] was never written")
    assert verdict(vector("out[i] = (-1 if i == 1 else 1)/x[i]")).startswith("out[1] is -inf, not inf")


@pytest.mark.devices("native", "opencl")
def test_in_place_arguments_are_restored_and_the_users_arrays_untouched(checker):
    def reference(x, out):
        out += x
        return (out,)

    inputs = {"x": np.arange(9, dtype=np.float32), "out": np.ones(9, np.float32)}
    assert checker(vector("out[i] = out[i] + x[i]"), None, inputs, reference)(vector("out[i] = x[i] + out[i]")) == "ok"
    assert inputs["out"].tolist() == [1] * 9


def test_code_that_is_right_only_at_the_tuned_size_is_found_out_unless_it_says_so(checker):
    verdict = checker(vector("out[i] = 2*x[i]"), {"n": 64})
    fours = vector("out[4*i+j] = 2*x[4*i+j]", domain="{[i,j]: 0<=4*i<=n-4 and 0<=j<4}")
    for takes_the_lead in (False, True):
        assert verdict(fours, takes_the_lead) == "out[0] was never written (1 of 1 values are wrong) at n=1"
    assert verdict(lp.assume(fours, "n mod 4 = 0"), takes_the_lead=True) == "ok"


def test_a_fault_between_the_blocks_of_a_short_loop_is_found_out(checker):
    def rows(last):
        statement = f"out[i] = sum(k, x[i,k]{last})"
        return schedule("{[i,k]: 0<=i<m and 0<=k<n}", statement, {"x": "m,n", "out": "m"}).kernel

    verdict = checker(rows(""), {"m": 90, "n": 40})
    assert verdict(rows(" if k < 512 else 0"), takes_the_lead=False).endswith("at m=3, n=4099")


def test_without_the_baseline_at_full_size_candidates_must_pass_at_small_ones_and_agree(checker):
    verdict = checker(vector("out[i] = 2*x[i]"), {"n": 9000}, slow_baseline=True)
    assert verdict(vector("out[i] = 3*x[i]")).endswith("at n=1")
    assert verdict(vector("out[i] = x[i] + x[i]")) == "ok"
    with pytest.raises(lw.Error, match=r"two candidates disagree at full size \(out\[8000\]"):
        verdict(vector("out[i] = 2*x[i] if i < 8000 else 0"))


def test_a_slow_baseline_is_not_run_again_in_double_precision(checker, monkeypatch):
    monkeypatch.setattr(Analysis, "in_double", lambda self: pytest.fail("it would be slower still"))
    sums = [kernel("{[i]: 0<=i<n}", f"out = sum(i, x[{i}])", x=("n",), out=()) for i in ("i", "n-1-i")]
    assert checker(sums[0], {"n": 9000}, slow_baseline=True)(sums[1]) == "ok"


@pytest.mark.parametrize(("reference", "wait"), [(None, 7.5), (lambda x: 2 * x, 2)])
def test_a_baseline_that_is_not_the_oracle_gets_little_of_the_time_limit(device, reference, wait):
    task = make_task(vector("out[i] = 2*x[i]"), {"n": 9000}, None, reference, device)
    client = InProcess(device, lambda code, case: case.sizes == task.sizes)
    with contextlib.closing(Store(False)) as store:
        assert Measurer(task, client, store, Clock(30, 60)).measure_baseline()[0].limit == wait


def test_a_reference_that_disagrees_with_the_kernel_is_an_error(checker):
    with pytest.raises(lw.Error, match=r"disagrees with the reference: out\[0\] is"):
        checker(vector("out[i] = 2*x[i]"), {"n": 64}, reference=lambda x: {"out": 2.001 * x})


def test_a_candidate_may_not_change_the_arguments(checker):
    with pytest.raises(lw.Error, match="changes the type of 'x' from float32 to float64"):
        checker(vector("out[i] = 2*x[i]"), {"n": 64})(vector("out[i] = 2*x[i]", np.float64))


def test_a_cold_cache_is_emptied_before_each_run_at_full_size_and_stored_apart(device, monkeypatch):
    task, keys, copies = make_task(vector("out[i] = 2*x[i]"), {"n": 64}, None, None, device), set(), []
    client = InProcess(device, lambda *arguments: False)
    monkeypatch.setattr(client.service._runtime, "copy", lambda target, source, nbytes: copies.append(nbytes))
    with contextlib.closing(Store(False)) as store:
        for cold_cache in (False, True):
            measurer = Measurer(dataclasses.replace(task, cold_cache=cold_cache), client, store, Clock(None, 60))
            runs = len(measurer.measure_baseline()[0].samples)
            assert len(copies) > runs if cold_cache else not copies
            keys.add(measurer.key)
    assert len(keys) == 2 and set(copies) == {device.cache_bytes}
