"""The manual's page on recipes: it has every step, and each example computes what its plain kernel does."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from stepping import numbers, quickest

import loopwright as lw
from loopwright.transforms.step import STEPS, USER_STEPS

pytestmark = pytest.mark.devices("native", "opencl")

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "recipes.md").read_text(encoding="utf-8")
SETUP, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def numpy_version(a=None, b=None, c=0, x=None, y=None, u=None, jac=None, mat=None, vec=None):
    if a is not None:
        return {"c": c + a @ b}
    if jac is not None:
        return {"out": np.einsum("xre,rij,je->xie", jac, mat, vec)}
    if x is None:
        return {"y": y + np.bincount([0, 1, 4, 9], np.arange(4))}
    if y is not None:
        return {"out": x @ y}
    return {"y": np.convolve(x, np.ones(3), "same")} if u is None else {"u": 2 * x, "v": 3 * x}


@pytest.fixture(scope="module")
def names():
    exec(SETUP, found := {})
    exec(next(example for example in EXAMPLES if "two = " in example), found)
    return found


@pytest.mark.filterwarnings("error::loopwright.IdleStepWarning")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: "-".join(re.findall(r"\.(\w+)\(", example)[-2:]))
def test_example(example, names, device):
    exec(example, found := dict(names))
    s = found["s"]
    arrays = [argument for argument in s.program().arguments if getattr(argument, "is_input", False)]
    given = {array.name: numbers(*(eval(length, s.sizes) for length in array.shape)) for array in arrays}
    expected = numpy_version(**given)
    outputs = s.compile(quickest(device))(**given)
    for name, value in expected.items():
        np.testing.assert_array_equal(outputs[name], value)


def test_the_json_is_what_is_written(names):
    exec(EXAMPLES[-1], found := dict(names))
    assert f"```json\n{found['tuned'].to_json()}```" in PAGE


def test_every_step_has_its_signature_and_every_member_a_row():
    steps = STEPS.keys() - USER_STEPS.keys()
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    for name in steps:
        parameters = list(inspect.signature(STEPS[name]).parameters.values())[1:]
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        assert f"### `{name}{str(bare).replace('/, ', '')}`" in manual
        assert f"`{name}" in PAGE
    members = {name for name in dir(lw.Schedule) if not name.startswith("_")} - STEPS.keys()
    table = PAGE.partition("## A Schedule")[2].partition("## Loops")[0]
    assert not [name for name in members if f"`{name}" not in table]
