import json
import subprocess
import sys
import warnings

import cloudpickle
import loopy as lp
import numpy as np
import pytest
from stepping import schedule

import loopwright as lw
from loopwright.transforms import allowed
from loopwright.transforms.step import STEPS

RAN = []


@lw.step
def counted(s):
    RAN.append(1)
    return s


def matvec():
    return schedule("{[i,j]: 0<=i<n and 0<=j<8}", "y[i] = sum(j, a[i,j]*x[j])", {"a": "n,8", "x": "8", "y": "n"})


@pytest.fixture(scope="module")
def tuned():
    s = matvec().split("i", np.int64(16), outer="g.0", slabs=[0, 1]).apply(lp.tag_inames, {"i_inner": "l.0"})
    s = s.apply(lp.add_prefetch, "x", ["j"], default_tag=None, temporary_address_space=lp.AddressSpace.PRIVATE)
    return s.apply(lp.add_dtypes, {"n": np.int64}).vectorize("j", width=4)


def saved(*steps, **fields):
    return json.dumps({"format": "loopwright-recipe", "version": 1, "steps": [{"step": "counted"}, *steps]} | fields)


def applying(function, *args, **kwargs):
    return saved({"step": "apply", "function": function, "args": args, "kwargs": kwargs})


@pytest.mark.parametrize(
    "stored",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_json_round_trip(tuned, stored):
    loaded = lw.Schedule.from_json(matvec().kernel, stored(tuned.to_json()))
    assert loaded.code() == tuned.code()
    assert loaded.to_json() == tuned.to_json()


BAD = {
    "cut short": saved()[:-9],
    "not valid JSON": b"\xff\x00\xfe",
    "the limit is 1048576": saved() + " " * 2**20,
    "the limit is 1000$": saved(*[{"step": "hoist"}] * 1000),
    "nested too deeply": "[" * 100_000,
    "nested more than 8": saved({"step": "tag", "args": json.loads("[" * 12 + "]" * 12)}),
    "version 2.*Upgrade": saved(version=2),
    'valid "version"': saved(version=True),
    "no recipe": "[]",
    "same key twice": '{"steps": 1, "steps": 2}',
    'list of "steps"': saved(steps={}),
    "text or bytes": None,
    "step 2 .*no step 'compile'": saved({"step": "compile"}),
    "no step 'os.getcwd'": saved({"step": "os.getcwd"}),
    "which is a name": saved({"step": ["split"]}),
    "no field 'arg'": saved({"step": "split", "arg": []}),
    "missing a required argument": saved({"step": "split", "args": ["i"]}),
    "not finite": saved({"step": "split", "args": ["i", float("nan")]}),
    "no known kind": saved({"step": "split", "args": ["i", {"loopy": "make_kernel"}]}),
    "no loopy transformation 'None'": saved({"step": "apply", "args": ["print"]}),
    "no loopy transformation 'set_options'": applying("set_options", edit_code=True),
    "no loopy transformation 'map_instructions'": applying("map_instructions"),
    "names for new_name": applying("rename_argument", "x", "x=print(1)"),
    "names for temporary_name": applying("precompute", "f", temporary_name="t[9]"),
    "an expression for template": applying("extract_subst", "f", "x[j]; #"),
    "unexpected keyword": applying("split_iname", "i", 4, code="1"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_json_runs_nothing(message):
    RAN.clear()
    with pytest.raises(lw.Error, match=message):
        lw.Schedule.from_json(matvec().kernel, BAD[message])
    assert not RAN
    lw.Schedule.from_json(matvec().kernel, saved())
    assert RAN


@pytest.mark.parametrize("text", [applying("split_iname", "i", None), saved({"step": "reorder", "args": [3]})])
def test_arguments_of_the_wrong_type(text):
    with pytest.raises(lw.Error, match="step"):
        lw.Schedule.from_json(matvec().kernel, text)


def test_every_allowed_transformation_is_public():
    assert all(name in lp.__all__ for name in allowed.TRANSFORMATIONS)
    assert len(allowed.TRANSFORMATIONS) > 40


def test_what_cannot_be_saved():
    s = matvec().apply(lambda knl: lp.split_iname(knl, "i", 4))
    with pytest.raises(lw.Error, match=r"step 1, .* only loopy's own"):
        s.to_json()
    with pytest.raises(lw.Error, match=r"step 1, .* top level of a module"):
        s.to_python()
    with pytest.raises(lw.Error, match="not plain data"):
        matvec().apply(lp.tag_inames, {"j": lp.kernel.data.UnrollTag()}).to_json()


MODULE = """
import loopy as lp
import loopwright as lw

def unrolled(knl, iname):
    return lp.tag_inames(knl, {iname: "unr"})

@lw.step
def halved(s, iname):
    return s.split(iname, 2)
"""

OTHER_PROCESS = """
import pickle, sys
knl, python, recipe = pickle.load(sys.stdin.buffer)
exec(python)
pickle.dump([tuned.schedule(knl).code(), recipe.schedule(knl).to_json()], sys.stdout.buffer)
"""


def test_another_process_repeats_the_python_and_knows_a_recipes_steps(tuned, tmp_path, monkeypatch):
    (tmp_path / "my_steps.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    import my_steps

    @lw.step
    def blocked(s, n):
        return s.split("i", n).tag(i_outer="g.0")

    recipe = lw.recipe(lambda s: s.blocked(4))
    s = my_steps.halved(tuned, "j_outer").apply(my_steps.unrolled, iname="j_outer_inner")
    job = cloudpickle.dumps((matvec().kernel, s.to_python(), recipe))
    done = subprocess.run([sys.executable, "-c", OTHER_PROCESS], input=job, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    code, text = cloudpickle.loads(done.stdout)
    assert code == s.code()
    assert [str(step) for step in lw.Schedule.from_json(matvec().kernel, text).steps] == ["blocked(4)"]


def test_mistakes_in_a_users_step():
    def split(s):
        return s

    with pytest.raises(lw.Error, match="its own 'split'"):
        lw.step(split)
    with pytest.raises(lw.Error, match="public name"):
        lw.step(lambda s: s)

    @lw.step
    def forgetful(s):
        s.split("i", 2)

    with pytest.raises(lw.Error, match=r"step 1, forgetful\(\): it returned NoneType"):
        matvec().forgetful()
    assert STEPS["split"] is lw.Schedule.split


@pytest.mark.parametrize(
    "idle",
    [lambda s: s.reorder("i", "j"), lambda s: s.tag(j=None), lambda s: s.hoist(), lambda s: s.apply(lambda knl: knl)],
)
def test_a_step_that_changes_nothing_says_so(idle):
    with pytest.warns(lw.IdleStepWarning, match="step 1, .*changes nothing") as caught:
        idle(matvec())
    assert caught[0].filename == __file__

    @lw.step
    def useful(s):
        return idle(s).split("i", 2)

    with warnings.catch_warnings():
        warnings.simplefilter("error", lw.IdleStepWarning)
        lw.recipe(idle)(matvec())
        useful(matvec()).assume_independent("y").assume("n > 4").decouple()
