"""Failures are told apart by their kind, whatever their messages say."""

import pickle

import loopy as lp
import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.devices import open_runtime
from loopwright.common.errors import BuildError, DeviceError, DeviceLost, InternalError, OutOfMemory
from loopwright.search.failures import as_failure
from loopwright.search.measurement import Cause
from loopwright.search.workers import build_service
from loopwright.search.workers.build_service import BuildService, RecipeBug, kernel_key
from loopwright.search.workers.cases import Expected, Layout, compare, poison
from loopwright.search.workers.pickling import ship
from loopwright.search.workers.process import WorkerFaulted
from loopwright.transforms.recipe import as_recipe


def doubling():
    knl = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = 2*x[i]", lang_version=(2018, 2))
    return lp.add_dtypes(knl, {"x": np.float32})


@pytest.mark.parametrize(
    ("error", "status", "is_lasting"),
    [
        (OutOfMemory("no room"), "crashed", False),
        (DeviceError("the kernel 'out of memory' is faulty"), "crashed", False),
        (DeviceLost("out of memory"), "crashed", True),
        (WorkerFaulted("died with SIGSEGV: SIGKILL"), "crashed", True),
        (InternalError("oops"), "build_failed", False),
        (BuildError("internal error in the compiler"), "build_failed", False),
    ],
)
def test_only_what_the_candidate_caused_is_worth_storing(error, status, is_lasting):
    found = as_failure(error, "the kernel", 1)
    assert (found.status, found.is_lasting) == (status, is_lasting)


def test_a_failed_allocation_has_its_own_class(native):
    with pytest.raises(OutOfMemory):
        open_runtime(native).allocate(1 << 60)


def test_only_a_number_outside_its_tolerance_is_inexact():
    ones, layout = np.ones(2, "f4"), Layout(np.dtype("f4"), (2,), (1,))
    assert compare("x", ones, Expected(ones), layout) is None
    assert compare("x", 2 * ones, Expected(ones, ones / 2), layout).cause is Cause.INEXACT
    assert compare("x", 2 * ones, Expected(ones), layout, " within reason").cause is Cause.MISMATCH
    assert compare("x", poison(layout.dtype, 2), Expected(ones, ones / 2), layout).cause is Cause.MISMATCH


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        (lambda knl: lp.split_iname(knl, "i", 4, outer="g.0"), RecipeBug),
        (lambda knl: lp.split_iname(knl, "i"), RecipeBug),
        (lambda knl: lp.tag_inames(knl, {"i": "no such argument"}), BuildError),
    ],
)
def test_a_miswritten_call_of_loopy_is_a_bug_and_its_refusal_is_not(native, recipe, kind):
    service = BuildService(ship((lw.Schedule(doubling(), {"n": 8}, native), [as_recipe(recipe)]), [recipe]))
    with pytest.raises(kind):
        service.transform(0, pickle.dumps({}))


def test_a_kernel_that_loopy_cannot_hash_has_no_key_and_a_bug_is_passed_on(monkeypatch):
    knl = doubling()
    assert kernel_key(knl.with_kernel(knl.default_entrypoint.copy(preambles=((object(), ""),)))) is None
    monkeypatch.setattr(build_service, "LoopyKeyBuilder", lambda: lambda kernel: kernel.misspelt)
    with pytest.raises(AttributeError, match="misspelt"):
        kernel_key(knl)
