"""Apply random steps and derived recipes to random kernels, and compare what they compute with the plain kernel.

    python tests/random_sequences.py --count 2000 --device native --quick-builds
    python tests/random_sequences.py --count 300 --with-items

By default code runs under Oclgrind where that is installed, so a race or an overrun counts as a failure too. Each seed
gives the same kernel, steps and data on every machine, and ten seeds in a row share a kernel.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib
import json
import math
import os
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import loopy as lp
import numpy as np
from loopy.symbolic import Reduction
from random_data import DATA
from random_steps import KERNELS, Sequence, attempt

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.backends.devices import resolve
from loopwright.backends.limits import only
from loopwright.backends.native import compiler, library
from loopwright.backends.native.call import NativeCaller
from loopwright.backends.opencl import oclgrind
from loopwright.backends.profiles import PROFILES
from loopwright.common.errors import DeviceError
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.statements import subexpressions, value_of
from loopwright.kernels.planning.derived import derive
from loopwright.transforms.two_stage import loops_across_groups

for _module in sorted(Path(__file__).parent.glob("random_steps_*.py")):
    importlib.import_module(_module.stem)  # Each adds draws, and kernels that suit them.

SEEDS_A_KERNEL = 10
SEEDS_A_PROCESS = 500
"""A process never unloads a library, and can hold only some thousands."""

PLANNED_FOR = {
    "cpu": Device(name="AVX2", target="c", compute_units=4, vector_bytes=32, vector_registers=16),
    "gpu": PROFILES["sm_80"],
}
_LARGEST_EXACT = 2**21


class Failure(Exception):
    pass


@dataclasses.dataclass
class Call:
    sizes: dict
    data: str
    inputs: dict
    expected: dict


class Subject:
    """A kernel, with what all its sequences share."""

    def __init__(self, kernels, number):
        sample = KERNELS[kernels]
        self.number, self.case = number, sample(rng := random.Random(number))
        with warnings.catch_warnings(record=True, action="always") as caught:
            self.plain = lw.Schedule(self.case.kernel)
        if any("may have lost a bound" in str(warning.message) for warning in caught):  # Do as it advises.
            self.case = sample(rng := random.Random(number), sums_apart=True)
            self.plain = lw.Schedule(self.case.kernel)
        self.sizes, self.small, self.planned = (
            {name: rng.choice(values) for name in self.case.sizes}
            for values in ([5, 7, 9, 19], [0, 1, 2, 3], [40, 3000])
        )
        self.family = list(PLANNED_FOR)[number % 2]

    @functools.cached_property
    def recipes(self):
        s = lw.Schedule(self.case.kernel, self.planned, PLANNED_FOR[self.family])
        return s, derive(s)

    def calls(self, baseline):
        """Inputs, with the plain kernel's outputs, less those on which floats grow too large to be exact."""
        case, found = self.case, []
        for sizes, data in [(self.sizes, data) for data in DATA] + [(self.small, "special")] * bool(case.sizes):
            inputs = case.inputs(sizes, data, [self.number, DATA.index(data)])
            call = Call(sizes, data, inputs, baseline(**_copies(inputs), **sizes))
            values = (value[np.isfinite(value)] for value in call.expected.values())
            if "integer" in case.family or all(np.abs(value).max(initial=0) < _LARGEST_EXACT for value in values):
                found.append(call)
        for call in found[1::2] if case.python else ():
            if fault := difference(case, case.evaluate(call.sizes, call.inputs), call.expected):
                raise Failure(f"the plain kernel differs from Python at {call.sizes}, on {call.data} data: {fault}")
        return found


def _has_nested_sums(s):
    sums = (part for insn in s._flat.instructions for part in subexpressions(value_of(insn)))
    terms = tuple(part.expr for part in sums if isinstance(part, Reduction))
    return any(isinstance(part, Reduction) for part in subexpressions(terms))


def _copies(inputs):
    return {name: value.copy() for name, value in inputs.items()}


def difference(case, expected, found, *, with_signs=True):
    """The first, if there is one. A minimum or a maximum may give either of two zeros."""
    for name in sorted(expected.keys() & found.keys()):
        right, value = expected[name], found[name]
        same = (right == value) | ((right != right) & (value != value))
        if name == "e" and case.rounding:
            with np.errstate(invalid="ignore"):
                same |= np.abs(right - value) <= case.rounding * (20 + np.abs(np.where(np.isfinite(right), right, 0)))
        elif right.dtype.kind == "f" and with_signs and "extreme" not in case.kinds:
            same &= (right != 0) | (np.signbit(right) == np.signbit(value))
        if right.dtype != value.dtype or not same.all():
            at = np.unravel_index(np.argmin(same), same.shape)
            return f"{name}{list(map(int, at))} is {value[at]!r}, not {right[at]!r}"
    return None


def unoptimised(s):
    """Like `s.compile("native")`, but built with -O0, in a third of the time."""
    found, program = compiler.find(), s.program("c")
    built = library.Library(dataclasses.replace(found, flags=(*found.flags, "-O0")).build(program.source))
    caller = NativeCaller(program, {}, only(program, resolve("native")), lambda _: built)
    return lambda **arguments: caller(arguments)


class Runner:
    def __init__(self, device, log, with_loopy=False, build=None, *, with_items=False, kernels="mixed"):
        self.device, self.log, self.with_loopy, self.with_items = device, log, with_loopy, with_items
        self.build = build or (lambda s: s.compile(device))
        self.tally = defaultdict(Counter)
        self._made, self._seed = None, 0
        self._subject = functools.lru_cache(1)(functools.partial(Subject, kernels))
        self._calls = functools.lru_cache(1)(lambda subject: subject.calls(self.build(subject.plain)))

    @property
    def told(self):
        """The kernel and the steps of the last seed, as far as they got."""
        return f"{self._made.case.text}\n{self._made.s}{self._made.pending}" if self._made else ""

    def draw(self, seed, first=None):
        """Up to five steps, beginning with `first` if that is given. One seed in ten gives a derived recipe."""
        self._made, self._seed = None, seed
        rng, subject = random.Random(f"steps {seed}"), self._subject(seed // SEEDS_A_KERNEL)
        made = self._made = Sequence(rng, subject.case, subject.plain, subject.sizes)
        wanted = rng.randint(1, 5)
        if first:
            wanted = (wanted - 1) // 2 if any(made.draw(first) for _ in range(4)) else 0
        elif seed % SEEDS_A_KERNEL == SEEDS_A_KERNEL - 1:
            made.pending, (s, recipes) = f", then derived for a {subject.family}", subject.recipes
            recipe = rng.choice(recipes[:-1] or recipes)
            params = rng.choice(recipe.starts(s)) | {
                name: rng.choice(list(values)) for name, values in recipe.space(s).axes.items() if rng.random() < 0.3
            }
            derived, made.pending = recipe.schedule(s, **params), ""
            if derived.steps:
                made.s, wanted = derived, 0
                made.applied[f"derived for a {subject.family}"] += 1
        for _ in range(8 * wanted):
            if (wanted := wanted - made.draw()) <= 0:
                break
        return made

    def run(self, seed, first=None):
        """Raises `Failure` for a wrong answer, and otherwise says what became of the sequence."""
        made = self.draw(seed, first)
        s, subject = made.s, self._subject(seed // SEEDS_A_KERNEL)
        self.tally["refused steps"] += made.refused
        if not s.steps:
            return "every step refused"
        if self.with_items and not any(kind_of(s._knl, iname) is Kind.ITEM for iname in s._knl.all_inames()):
            return "without work-items"
        if isinstance(program := attempt(lambda: s.program(self.device.target)), lw.Error):
            self.tally["refused by a generator"][f"{str(program)[:110]} (seed {seed})"] += 1
            return "refused by the generator"
        names, function, compared = {step.name for step in s.steps}, self.build(s), 0
        # docs/legality.md has the two things that `hoist` may change.
        agree = functools.partial(difference, made.case, with_signs=not names >= {"hoist", "as_reduction"})
        moves_factors = "hoist" in names or bool(loops_across_groups(s._knl) and _has_nested_sums(subject.plain))
        for call in self._calls(subject):
            if (call.sizes != made.sizes and names & {"fix", "assume"}) or (call.data == "infinite" and moves_factors):
                continue
            sizes = {name: value for name, value in call.sizes.items() if name in s._knl.arg_dict}
            if fault := agree(call.expected, function(**_copies(call.inputs), **sizes)):
                raise Failure(f"wrong at {call.sizes}, on {call.data} data: {fault}")
            if faults := oclgrind.faults_in(self.log.read(), program.source):
                raise Failure(f"Oclgrind at {call.sizes}: {faults[0]}")
            compared += 1
        if not compared:
            return "without exact data"
        if self.with_loopy:
            self._run_with_loopy(subject, s, agree)
        self.tally["applied steps"] += made.applied
        self.tally["families"][made.case.family] += 1
        return "accepted and right"

    def _run_with_loopy(self, subject, s, agree):
        """Where loopy itself runs the plain kernel as we do."""
        calls = [call for call in self._calls(subject) if call.sizes == subject.sizes and call.data != "infinite"]
        if "by_loopy" not in vars(subject):
            subject.by_loopy = []
            with contextlib.suppress(Exception):
                subject.by_loopy = self._by_loopy(subject.plain, calls)
        suited = [call for call, found in zip(calls, subject.by_loopy, strict=False) if not agree(call.expected, found)]
        self.tally["loopy's executor"]["run" if suited else "differs on the plain kernel"] += 1
        self.tally["loopy's executor"]["written out"] += bool(suited) and s.kernel is not s._portable
        try:
            results = self._by_loopy(s, suited)
        except Exception as error:
            raise Failure(f"loopy refuses s.kernel: {type(error).__name__}: {str(error)[:300]}") from error
        for call, found in zip(suited, results, strict=True):
            if fault := agree(call.expected, found):
                raise Failure(f"loopy's code is wrong at {call.sizes}, on {call.data} data: {fault}")

    def _by_loopy(self, s, calls):
        from loopwright.backends.opencl.devices import open_queue  # `make gpu-check` has no pyopencl.

        queue, unit = open_queue(self.device), lp.set_options(s.kernel, return_dict=True)
        run, names = unit.executor(queue.context), unit.default_entrypoint.arg_dict
        try:
            with lp.CacheMode(False), contextlib.redirect_stdout(None):
                given = (_copies(call.inputs) | {n: call.sizes[n] for n in call.sizes if n in names} for call in calls)
                return [run(queue, **arguments)[1] for arguments in given]
        finally:
            self.log.read()


def run_range(args, seeds):
    """The tally of some seeds. Failures are printed as they come."""
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)  # The collector would take a tenth of the time.
    with tempfile.NamedTemporaryFile("r", prefix="loopwright-oclgrind-") as log:
        os.environ.update(oclgrind.environment(Path(log.name)), OCLGRIND_MAX_ERRORS="100000000")
        try:
            device = resolve(args.device) if args.device else oclgrind.simulator()
        except DeviceError:
            device = resolve(args.device)
        if (args.loopy and device.target != "opencl") or (args.quick_builds and device.target != "c"):
            sys.exit(f"--loopy needs an OpenCL device and --quick-builds the native one, but this is {device.id}")
        runner = Runner(device, log, args.loopy, with_items=args.with_items, kernels=args.kernels)
        usual = runner.build
        for seed in seeds:
            runner.build = unoptimised if args.quick_builds and seed % 11 else usual
            try:
                runner.tally["sequences"][runner.run(seed, args.step)] += 1
            except Exception as error:
                runner.tally["sequences"]["failed"] += 1
                runner.tally["failed seeds"][str(seed)] += 1
                why = error if isinstance(error, Failure) else traceback.format_exc(limit=-4)
                print(f"--- seed {seed}\n{runner.told}\n{why}", file=sys.stderr, flush=True)
                log.read()
    runner.tally["cpu seconds"][device.name] = math.ceil(sum(os.times()[:4]))
    return dict(runner.tally)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--kernels", choices=KERNELS, default="mixed", help="the kind of kernel to draw")
    parser.add_argument("--step", help="begin each sequence with this one")
    parser.add_argument("--device", help="instead of Oclgrind")
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time")
    parser.add_argument("--quick-builds", action="store_true", help="optimise only one sequence in eleven")
    parser.add_argument("--with-items", action="store_true", help="run only the sequences that have work-items")
    parser.add_argument("--loopy", action="store_true", help="also run s.kernel with loopy's own executor")
    args = parser.parse_args()
    seeds, total = range(args.first, args.first + args.count), defaultdict(Counter)
    parts = [seeds[at : at + SEEDS_A_PROCESS] for at in range(0, len(seeds), SEEDS_A_PROCESS)]
    with ProcessPoolExecutor(args.jobs, max_tasks_per_child=1) as pool:
        tallies = (pool.map if len(parts) > 1 else map)(functools.partial(run_range, args), parts)
        for part, tally in zip(parts, tallies, strict=True):
            for name, counts in tally.items():
                total[name].update(counts)
            print(f"done below seed {part.stop}: {dict(total['sequences'])}", file=sys.stderr, flush=True)
    print(json.dumps({name: dict(sorted(counts.items())) for name, counts in sorted(total.items())}, indent=1))
    return bool(total["failed seeds"])


if __name__ == "__main__":
    sys.exit(main())
