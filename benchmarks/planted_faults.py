"""Plant faults in right candidates, and count those that `tune` rejects.

python benchmarks/planted_faults.py [KERNEL ...] [--each 12] [--seed 0]

For each kernel, a derived recipe gives a right candidate. Mutations of it are drawn at random, first the kind and then
the place, and all become candidates of one search on the native device. Whether a mutation changes any result is
decided apart from the search, and with none of its checks: the mutant and the right candidate are called on many sizes
and inputs, and any difference in any output counts, as does a write outside an array or a crash.
"""

from __future__ import annotations

import argparse
import collections
import multiprocessing
import pickle
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from planted_kernels import Subject, subjects
from planted_mutations import Mutation, mutations

import loopwright as lw
from loopwright.backends.call import Compiled
from loopwright.backends.devices import resolve
from loopwright.backends.program import Array, Program
from loopwright.backends.sizes import evaluate, shape_of
from loopwright.ir.prepare import flattened, quiet_loopy, typed
from loopwright.search.plan import make_plan
from loopwright.search.task import make_task

CALLS = 400
MARGIN = 4096
SAME, ROUNDING, CHANGED = 0, 10, 11
"""Exit codes of the comparison. Any other is a crash."""


class Planted(NamedTuple):
    subject: str
    kind: str
    text: str
    status: str
    effect: int


def random_values(dtype: np.dtype, shape: tuple[int, ...], style: int, rng: np.random.Generator) -> np.ndarray:
    if style == 0:
        return rng.integers(-6 * (dtype.kind != "u"), 7, shape).astype(dtype)
    if style == 1:
        return rng.integers(-500 * (dtype.kind != "u"), 501, shape).astype(dtype)
    if dtype.kind != "f":
        bits = np.frombuffer(rng.bytes(dtype.itemsize * int(np.prod(shape))), dtype).reshape(shape)
        return bits >> dtype.type(rng.integers(0, 8 * dtype.itemsize - 1) * (style > 3))
    if style == 2:
        return (rng.integers(-40, 41, shape) / 4).astype(dtype)
    values = (rng.standard_normal(shape) + rng.choice([0, 0, 3, -3])) * 10 ** rng.uniform(-3, 3)
    if style == 3:
        values = np.where(rng.random(shape) < 0.02, rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape), values)
    return values.astype(dtype)


def random_calls(subject: Subject, programs: list[Program]) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(12345)
    for call in range(CALLS):
        sizes = {name: int(rng.integers(1, size + 2)) if call % 4 else size for name, size in subject.sizes.items()}
        if call % 16 == 1:  # Beyond the tuned sizes, for faults in a later tile.
            sizes[str(rng.choice(list(sizes)))] += int(rng.integers(60, 300))
        is_allowed = all(evaluate(formula, sizes) for program in programs for formula in program.assumptions)
        if not is_allowed or max(np.prod(shape_of(array, sizes)) for array in programs[0].arrays) > 1e6:
            sizes = subject.sizes
        values = sizes | (subject.indices(rng, **sizes) if subject.indices else {})
        for argument in programs[0].arguments:
            if argument.name not in values:
                shape = shape_of(argument, sizes) if isinstance(argument, Array) else ()
                values[argument.name] = random_values(np.dtype(argument.dtype), shape, call % 7, rng)[()]
        yield values


def called(function: Compiled, values: dict[str, Any]) -> list[np.ndarray]:
    """Every array after the call, with the margins that it lay between."""
    arguments, wholes = dict(values), []
    for array in function.program.arrays:
        value = np.asarray(values[array.name])
        wholes.append(whole := np.full(value.size + 2 * MARGIN, 113, value.dtype))
        arguments[array.name] = whole[MARGIN : MARGIN + value.size].reshape(value.shape)
        arguments[array.name][...] = value
    function(
        **{name: value for name, value in arguments.items() if any(a.name == name for a in function.program.arguments)}
    )
    return wholes


def compare(pickled: bytes, right: Program, mutant: Program) -> None:
    """Exits with the effect. It is only rounding if no difference is over 16 last places of the largest value."""
    functions, effect = [Compiled(program, "native") for program in (mutant, right)], SAME
    for values in random_calls(pickle.loads(pickled), [right, mutant]):
        # The mutant goes first, or it might find the right values left in scratch memory.
        for theirs, ours in zip(*(called(function, values) for function in functions), strict=True):
            if not np.array_equal(ours, theirs, equal_nan=True):
                close = 16 * np.finfo(ours.dtype).eps if ours.dtype.kind == "f" else 0
                inside = np.abs(ours[MARGIN:-MARGIN])
                largest = inside[np.isfinite(inside)].max(initial=0)
                if not close or not np.allclose(ours, theirs, 0, close * largest, equal_nan=True):
                    sys.exit(CHANGED)
                effect = ROUNDING
    sys.exit(effect)


def effect_of(subject: Subject, right: Program, mutant: Program) -> int:
    process = multiprocessing.get_context("forkserver").Process(
        target=compare, args=(cloudpickle.dumps(subject._replace(kernel=None)), right, mutant)
    )
    process.start()
    process.join()
    if process.exitcode == 1:
        raise RuntimeError(f"the comparison failed for {subject.name}")
    return process.exitcode if process.exitcode in (SAME, ROUNDING) else CHANGED


def right_candidate(subject: Subject, inputs: dict[str, Any], rng: random.Random) -> Any:
    task = make_task(subject.kernel, subject.sizes, inputs, None, resolve("native"))
    plan = make_plan(task, None, None)
    for point in rng.sample(plan.starts, len(plan.starts)):
        try:
            schedule = plan.recipes[point.space].schedule(task.schedule, **point.params)
        except lw.Error:
            continue
        with quiet_loopy():
            return flattened(schedule._finished)
    return flattened(task.schedule.kernel)


def drawn(unit: Any, count: int, rng: random.Random) -> list[Mutation]:
    with quiet_loopy():
        known = typed(unit).default_entrypoint
    knl = unit.default_entrypoint.copy(args=known.args, temporary_variables=known.temporary_variables)
    by_kind = collections.defaultdict(list)
    for mutation in mutations(knl):
        by_kind[mutation.kind].append(mutation)
    chosen = []
    while len(chosen) < count and (kinds := sorted(kind for kind in by_kind if by_kind[kind])):
        places = by_kind[rng.choice(kinds)]
        chosen.append(places.pop(rng.randrange(len(places))))
    return chosen


def plant(subject: Subject, count: int, seed: int) -> Iterator[Planted]:
    rng = random.Random(f"{seed} {subject.name}")
    inputs = subject.indices(np.random.default_rng(seed), **subject.sizes) if subject.indices else {}
    unit = right_candidate(subject, inputs, rng)
    chosen = drawn(unit, count, rng)
    units = [unit, *(unit.with_kernel(mutation.make()) for mutation in chosen)]

    @lw.recipe
    def mutated(s: lw.Schedule, *, number: int) -> lw.Schedule:
        return lw.Schedule(units[number], s.sizes, s.device)

    options = {"sizes": subject.sizes, "inputs": inputs, "device": "native", "store": False, "strategy": "exhaustive"}
    result = lw.tune(subject.kernel, mutated, lw.Space(number=range(len(units))), **options)
    right, *trials = sorted(result.trials, key=lambda trial: trial.params["number"])
    if right.status != "ok":
        raise RuntimeError(f"the right candidate for {subject.name} is {right.status}: {right.reason}")
    for mutation, trial in zip(chosen, trials, strict=True):
        has_run = trial.status not in ("rejected", "build_failed")
        effect = effect_of(subject, right.program, trial.program) if has_run else SAME
        yield Planted(subject.name, mutation.kind, mutation.text, trial.status if has_run else "refused", effect)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL")
    parser.add_argument("--each", type=int, default=12, help="mutations of each kernel")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    known = {subject.name: subject for subject in subjects()}
    if strangers := sorted(set(options.kernels) - known.keys()):
        parser.error(f"no kernel {strangers[0]!r}. The kernels are {', '.join(known)}.")
    multiprocessing.set_forkserver_preload(["__main__", "planted_kernels", "loopwright.search.plan"])
    warnings.simplefilter("ignore")

    planted: list[Planted] = []
    for name in options.kernels or known:
        planted += (found := list(plant(known[name], options.each, options.seed)))
        print(f"{name}: {dict(collections.Counter(each.status for each in found))}", flush=True)
        for each in found:
            if each.status != "refused" and (each.status == "ok") != (each.effect == SAME):
                what = {SAME: "rejected, with no change found", ROUNDING: "passed, rounding only", CHANGED: "MISSED"}
                print(f"  {what[each.effect]}: {each.kind}: {each.text[:200]}", flush=True)

    faults = [each for each in planted if each.effect != SAME]
    print("\n| Fault | Change a result | Rejected |\n|---|---|---|")
    for kind in [*sorted({each.kind for each in faults}), "all"]:
        statuses = [each.status for each in faults if kind in (each.kind, "all")]
        print(f"| {kind} | {len(statuses)} | {len(statuses) - statuses.count('ok')} |")
    refused = sum(each.status == "refused" for each in planted)
    silent = len(planted) - refused - len(faults)
    print(
        f"\n{sum(each.status != 'ok' for each in faults) / max(len(faults), 1):.1%} rejected. Of {len(planted)} "
        f"mutations, {refused} were refused before they ran and {silent} showed no change."
    )


if __name__ == "__main__":
    main()
