"""What loopy refuses becomes one of our errors, and a mistake of ours stays what it is."""

import islpy as isl
import loopy as lp
import pytest
from stepping import schedule

from loopwright.codegen import generate
from loopwright.common.errors import BuildError, Error, StepError
from loopwright.ir.polyhedra import Region
from loopwright.ir.prepare import quiet_loopy
from loopwright.transforms import matching
from loopwright.transforms.steps import domains

S = schedule("{[i]: 0<=i<n}", "y[i] = 2 * x[i]", {"x": "n", "y": "n"})
KNL = S.kernel.default_entrypoint


def planted(*args, **kwargs):
    return {}["planted"]


@pytest.mark.parametrize(
    "refused",
    [
        lambda: lp.split_iname(KNL, "absent", 4),
        lambda: lp.tag_inames(KNL, {"i": "no such tag"}),
        lambda: lp.add_dtypes(KNL, {"absent": "float32"}),
        lambda: isl.Set("{ no set"),
    ],
)
def test_what_loopy_or_isl_raises_is_a_build_error(refused):
    with pytest.raises(BuildError) as caught, quiet_loopy():
        refused()
    assert not isinstance(caught.value.__cause__, Error | None)


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (planted, KeyError),
        (lambda: KNL.instructions[0].misspelt, AttributeError),
        (lambda: lp.split_iname(S.kernel, "i", 4, misspelt=1), TypeError),
        (lambda: lp.split_iname(KNL), TypeError),
        (lambda: KNL.instructions[0].with_transformed_expressions(planted), KeyError),
    ],
    ids=["own code", "attribute", "keyword", "missing argument", "callback"],
)
def test_a_mistake_is_no_refusal(mistake, kind):
    with pytest.raises(kind), quiet_loopy():
        mistake()


@pytest.mark.parametrize(
    ("module", "name", "use"),
    [
        (generate, "prepare", lambda: generate.generate(KNL)),
        (domains, "parse", lambda: S.assume("n > 0")),
        (matching, "parse", lambda: S.precompute("2*x")),
    ],
    ids=["generate", "assume", "precompute"],
)
def test_a_planted_bug_surfaces(monkeypatch, module, name, use):
    monkeypatch.setattr(module, name, planted)
    with pytest.raises(KeyError, match="planted"):
        use()


@pytest.mark.parametrize("text", ["n >", "n $ 2", "", "(n", "sum(n)", 4, None])
def test_text_that_does_not_parse_is_refused(text):
    for step in (S.assume, S.precompute):
        with pytest.raises(StepError):
            step(text)


def test_a_domain_with_a_hole_is_refused():
    with pytest.raises(BuildError, match="convex"):
        (Region.box({"i": (0, 9)}) - Region.box({"i": (4, 5)})).to_domain(["i"])


def test_a_temporary_of_no_shape_is_refused():
    data = [lp.TemporaryVariable("t", "float32", shape=None), lp.GlobalArg("y", "float32", shape="n"), ...]
    with pytest.raises(BuildError, match="t needs a constant shape"):
        generate.generate(lp.make_kernel("{[i]: 0<=i<n}", "t[0] = i\ny[i] = t[0]", data, lang_version=(2018, 2)))
