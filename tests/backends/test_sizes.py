import dataclasses
import json

import numpy as np
import pytest
from handmade import AXPY, FLIPS, ROWS, size, vector

from loopwright.backends.arguments import fits_narrow_index
from loopwright.backends.program import Program
from loopwright.backends.sizes import bytes_of, evaluate, infer_sizes, walk
from loopwright.common.errors import InputError


def with_lengths(sizes, **lengths):
    arrays = (vector(name, length=length) for name, length in lengths.items())
    return dataclasses.replace(AXPY, arguments=(*arrays, *map(size, sizes)))


def test_formulas():
    assert evaluate("min(n, 4) if n % 2 == 1 and not n < 0 else -n // 3", {"n": 7}) == 4
    assert evaluate("max(max, 3)", {"max": 9}) == 9
    assert evaluate("n * n", {"n": np.int32(50000)}) == 2_500_000_000
    with pytest.raises(InputError, match="size 'm' is not given"):
        evaluate("m + 1", {})
    with pytest.raises(InputError, match="4 // n has no value at n=0"):
        evaluate("4 // n", {"n": 0})


@pytest.mark.parametrize(
    "text", ["print(1)", "n.real", "2 ** n", "'a' * n", "[n][0]", "min(n, key=n)", "1.5", "n +", ""]
)
def test_only_arithmetic_is_a_formula(text):
    with pytest.raises(InputError, match="is not a formula"):
        evaluate(text, {"n": 1})


def test_bytes_include_padding():
    assert bytes_of(ROWS.arrays[0], {"m": 3, "n": 4, "lda": 10}) == 24 * 4
    assert bytes_of(ROWS.arrays[0], {"m": 3, "n": 0, "lda": 10}) == 0


def test_sizes_are_resolved_in_turn():
    program = with_lengths("kmn", a="k + m * n", b="2 * m - n + 1", c="100 - n")
    for k, m, n in np.random.default_rng(0).integers(0, 40, (20, 3)) + np.array([0, 20, 0]):
        shapes = {"a": (k + m * n,), "b": (2 * m - n + 1,), "c": (100 - n,)}
        assert infer_sizes(program, shapes) == {"k": k, "m": m, "n": n}
    assert infer_sizes(ROWS, {"a": (3, 4)}, {"a": (7, 1)}) == {"m": 3, "n": 4, "lda": 7}


def test_a_length_that_fits_several_sizes_or_none():
    halves = with_lengths("n", a="(n + 1) // 2")
    with pytest.raises(InputError, match="size 'n' cannot be inferred"):
        infer_sizes(halves, {"a": (5,)})
    assert infer_sizes(halves, {"a": (5,)}, defaults={"n": 9}) == {"n": 9}
    with pytest.raises(InputError, match="with n=3 from the default sizes"):
        infer_sizes(halves, {"a": (5,)}, defaults={"n": 3})
    with pytest.raises(InputError, match=r"length 5, but axpy needs 2 \* n there"):
        infer_sizes(with_lengths("n", a="2 * n"), {"a": (5,)})
    assert infer_sizes(with_lengths("n", a="n - 2", b="n"), {"a": (0,), "b": (1,)}) == {"n": 1}


def test_walk_unrolls_host_loops_and_skips_empty_launches():
    steps = [(step.launch.name, step.groups, step.counters["t"]) for step in walk(FLIPS, {"n": 9, "steps": 2})]
    assert steps == [("flip", (9,), 0), ("flip_back", (2,), 0), ("flip", (9,), 1), ("flip_back", (2,), 1)]
    assert list(walk(FLIPS, {"n": 0, "steps": 2})) == []


def test_narrow_indices_need_every_array_to_fit():
    assert fits_narrow_index(ROWS, {"m": 1000, "n": 1000, "lda": 1000})
    assert not fits_narrow_index(ROWS, {"m": 50000, "n": 2, "lda": 50000})


def test_programs_round_trip():
    for program in (AXPY, ROWS, FLIPS):
        loaded = Program.from_json(program.to_json())
        assert (loaded, loaded.digest()) == (program, program.digest())
    with pytest.raises(InputError, match="stored in format 99"):
        Program.from_json(json.dumps({"version": 99}))
    for text in ("", "[]", '{"version": 1, "program": 3}', AXPY.to_json().replace('"Launch"', '"Array"')):
        with pytest.raises(InputError, match="not a stored program"):
            Program.from_json(text)


def test_the_digest_follows_what_runs():
    wider = (dataclasses.replace(AXPY.launches[0], items=(8,)),)
    assert dataclasses.replace(AXPY, name="other").digest() == AXPY.digest()
    assert dataclasses.replace(AXPY, launches=wider).digest() != AXPY.digest()
    assert dataclasses.replace(AXPY, source=AXPY.source.replace("+", "-")).digest() != AXPY.digest()
