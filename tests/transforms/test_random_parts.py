"""Random programs from a few kinds of statement, so that many regions have one shape and many only seem to."""

import random

import loopy as lp
import numpy as np
import pytest
from stepping import numbers

import loopwright as lw
from loopwright.search.regions import cutting
from loopwright.search.regions.families import families_of, members_of

KINDS = [
    ("{a}[I] - 2*{b}[I]", lambda a, b, p: a - 2 * b),
    ("2*{a}[I] - {b}[I]", lambda a, b, p: 2 * a - b),
    ("{a}[p[I]] - {b}[I]", lambda a, b, p: a[p] - b),
    ("{a}[I] - {b}[p[I]]", lambda a, b, p: a - b[p]),
    ("{a}[I] if {b}[I] > 0 else 1", lambda a, b, p: np.where(b > 0, a, 1)),
]


def program(rng, count):
    """Arrays are written again and again, and some of them are arguments."""
    values = {name: numbers(7) + at for at, name in enumerate("xyz")} | {"p": np.array([3, 0, 6, 1, 5, 2, 4], np.int32)}
    inputs, lines, kinds = dict(values), [], rng.sample(KINDS, 2)
    for k in range(count):
        (text, function), known = rng.choice(kinds), [name for name in values if name != "p"]
        a, b = rng.choice(known[-2:]), rng.choice(known)
        free = [name for name in known if name != "x" and (name not in (a, b) or "p[" not in text)]
        result = rng.choice(free) if free and rng.random() < 0.3 else f"t{k}"
        lines.append(f"{result}[I] = {text.format(a=a, b=b)}".replace("I", f"i{k}"))
        values[result] = function(values[a], values[b], values["p"])
    temporaries = [name for name in values if name not in inputs]
    lines.append(f"out[i{count}] = " + " + ".join(f"{name}[i{count}]" for name in ["x", *temporaries[::3]]))
    args = [lp.GlobalArg(name, array.dtype, 7, is_input=True) for name, array in inputs.items()]
    args += [lp.TemporaryVariable(name, np.float32, (7,), address_space=lp.AddressSpace.GLOBAL) for name in temporaries]
    domains = [f"{{[i{k}]: 0<=i{k}<7}}" for k in range(count + 1)]
    knl = lp.make_kernel(domains, lines, [*args, ...], seq_dependencies=True, lang_version=(2018, 2))
    return knl, inputs, values | {"out": sum(values[name] for name in ["x", *temporaries[::3]])}


@pytest.mark.parametrize("seed", range(2))
def test_regions_that_share_code_and_storage_compute_the_same(native, monkeypatch, seed):
    monkeypatch.setattr(cutting, "MOST_STATEMENTS", 1 + seed % 2)
    knl, inputs, expected = program(random.Random(seed), 16)
    s = lw.Schedule(knl)
    s = s.in_parts(*((lambda part: part, *family.regions) for family in families_of(members_of(s))))
    for name, value in s.compile(native)(**{name: array.copy() for name, array in inputs.items()}).items():
        np.testing.assert_array_equal(value, expected[name], err_msg=name)
