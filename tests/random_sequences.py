"""Apply random steps to random kernels, run the generated code, and compare it with plain Python.

    python tests/random_sequences.py --count 2000
    python tests/random_sequences.py --count 300 --device native

By default code runs under Oclgrind where that is installed, so a race or an overrun counts as a failure too. A step
that is refused is left out, and the sequence goes on. Each seed gives the same kernel and steps on every machine.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import loopy as lp
import numpy as np
from random_kernels import sample

import loopwright as lw
from loopwright.backends.devices import resolve
from loopwright.backends.opencl import oclgrind
from loopwright.backends.opencl.devices import open_queue
from loopwright.common.errors import DeviceError

TAGS = ["g.0", "g.0", "g.1", "l.0", "l.0", "l.1", "unr", "ilp", "ilp", "ilp.seq", "vec", None]


def random_step(rng, s, case):
    """A step's name, arguments and keywords."""
    knl = s._knl
    loops, written = sorted(knl.all_inames()), sorted(knl.get_written_variables() & set(case.arrays))
    loop, array, n = rng.choice(loops), rng.choice(case.arrays), rng.choice([1, 2, 2, 3, 4, 4])
    insn = rng.choice([insn for insn in knl.instructions if insn.within_inames or insn.reduction_inames()])
    nest = sorted(insn.within_inames | insn.reduction_inames())
    some = rng.sample(nest, rng.randint(1, min(3, len(nest))))
    few = some[: rng.randint(1, 2)]
    read = rng.choice(sorted(insn.read_dependency_names() & set(case.arrays)) or [array])
    summed = rng.choice(sorted(insn.reduction_inames()) or [loop])
    mapping = rng.choice([{}, {"inner": rng.choice(TAGS)}, {"outer": "g.0"}, {"outer": "g.0", "inner": "l.0"}])
    slabs = rng.choice([{}, {}, {}, {"slabs": (0, 1)}, {"slabs": (1, 1)}])
    choices = [
        (8, "split", (loop, n), mapping | slabs),
        (5, "tag", (), {loop: rng.choice(TAGS)}),
        (4, "reorder", tuple(rng.sample(nest, len(nest))), {}),
        (3, "vectorize", (loop,), rng.choice([{}, {"width": 2}, {"width": 4}])),
        (2, "register_tile", (), {loop: n}),
        (4, "prefetch", (read, few), rng.choice([{}, {}, {"transpose": True, "pad": 1}, {"width": 2}])),
        (2, "pack", (read, few), {"trim": n % 2 == 0}),
        (1, "decouple", rng.choice([(), (few,), (few[:1], some[1:])]), {}),
        (1, "partial_sums", (summed,), {}),
        (1, "apply", (lp.split_iname, loop, n), {"inner_tag": rng.choice([None, "l.0", "unr"])}),
        (1, "apply", (lp.prioritize_loops, tuple(some)), {}),
        (1, "accumulate", (summed,), {}),
        (1, "hoist", (), {}),
        (1, "precompute", (summed, few[:1]), {}),
        (1, "reduce_across_groups", (summed,), {}),
        (1, "grid_stride", (loop, rng.randint(1, 3), n), {"block": rng.randint(1, 2)}),
        (1, "chunks", (loop, rng.randint(1, 3), n), {}),
        (3, "buffer", (rng.choice(sorted(set(insn.assignee_var_names()) & set(written)) or written), few), {}),
        (2, "tile", (), {iname: rng.choice([2, 3]) for iname in some[:2]}),
        (1, "unroll", (loop, rng.choice([None, n])), {}),
        (3, "fuse", (loop, rng.choice(loops)), {}),
        (2, "fission", (some[0], insn.id), {}),
        (1, "layout", (rng.choice([array, *sorted(knl.temporary_variables)]),), {"pad": 1}),
        (1, "constant", (array,), {}),
        (1, "assume", (f"{rng.choice(case.sizes or 'n')} <= 9",), {}),
    ]
    return rng.choices(choices, [weight for weight, *_ in choices])[0][1:]


class Failure(Exception):
    pass


def attempt(action):
    """The result, or our own error. One that only wraps a crash in loopy or isl is a failure."""
    try:
        return action()
    except lw.Error as error:
        if error.__cause__ is not None and not isinstance(error.__cause__, lp.LoopyError | lw.Error):
            raise
        return error


class Runner:
    def __init__(self, device, log, with_loopy=False, build=None):
        self.device, self.log, self.with_loopy = device, log, with_loopy
        self.build = build or (lambda s: s.compile(device))
        self.counts, self.steps, self.refusals = Counter(), Counter(), Counter()
        self.told, self.seed = "", 0

    def run(self, seed):
        rng, self.seed = random.Random(seed), seed
        case = sample(rng)
        with warnings.catch_warnings(record=True, action="always") as caught:
            s, refused = lw.Schedule(case.kernel), False
        if any("may have lost a bound" in str(warning.message) for warning in caught):  # Do as it advises.
            self.counts["warned of a lost bound"] += 1
            case = sample(rng := random.Random(seed), sums_apart=True)
            s = lw.Schedule(case.kernel)
        self.told = case.text
        for _ in range(rng.randint(2, 6)):
            name, args, kwargs = random_step(rng, s, case)
            self.told = f"{case.text}\n{s}, then {name} {args} {kwargs}"
            result = attempt(lambda: getattr(s, name)(*args, **kwargs))  # noqa: B023
            is_refused = isinstance(result, lw.Error)
            self.counts["steps refused" if is_refused else "steps accepted"] += 1
            self.steps[name] += not is_refused
            s, refused = s if is_refused else result, refused or is_refused
        self.told = f"{case.text}\n{s}"
        if not s.steps:
            return "every step refused"
        if isinstance(program := attempt(lambda: s.program(self.device.target)), lw.Error):
            self.refusals[f"{str(program)[:110]} (seed {seed}: {s})"] += 1
            return "refused by the generator"
        call = self.build(s)
        for values in ([5, 7, 9], [0, 1, 2, 3])[: 1 + bool(case.sizes)]:
            sizes = {name: rng.choice(values) for name in case.sizes}
            inputs = case.inputs(sizes, seed)
            expected = case.evaluate(sizes, inputs)
            outputs = call(**{name: value.copy() for name, value in inputs.items()}, **sizes)
            if not self.agree(case, outputs, expected):
                raise Failure(f"our code gives wrong values at {sizes}")
            if faults := oclgrind.faults_in(self.log.read(), program.source):
                raise Failure(f"Oclgrind at {sizes}: {faults[0]}")
            if self.with_loopy and values[0] > 0:
                self.run_with_loopy(s, case, sizes, inputs, expected)
        return "accepted with some steps refused" if refused else "accepted whole"

    def run_with_loopy(self, s, case, sizes, inputs, expected):
        queue, unit = open_queue(self.device), lp.set_options(s.kernel, return_dict=True)
        try:
            with lp.CacheMode(False), contextlib.redirect_stdout(None):
                _, outputs = unit.executor(queue.context)(queue, **{k: v.copy() for k, v in inputs.items()}, **sizes)
        except Exception as error:
            self.counts["refused by loopy's executor"] += 1
            self.refusals[f"loopy: {type(error).__name__}: {str(error)[:90]} (seed {self.seed})"] += 1
        else:
            self.counts["run by loopy's executor"] += 1
            if not self.agree(case, outputs, expected):
                raise Failure(f"loopy's code gives wrong values at {sizes}")
        self.log.read()

    def agree(self, case, outputs, expected):
        tolerance = 1e-4 if case.dtype == "float32" else 1e-11
        return all(np.allclose(value, expected[name], rtol=tolerance, atol=0) for name, value in outputs.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", help="instead of Oclgrind")
    parser.add_argument("--loopy", action="store_true", help="also run s.kernel with loopy's own executor")
    parser.add_argument("--verbose", action="store_true", help="list what the generators refused")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A run that is cut short still gives its summary.
    failures = []
    with tempfile.NamedTemporaryFile("r", prefix="loopwright-oclgrind-") as log:
        os.environ.update(oclgrind.environment(Path(log.name)), OCLGRIND_MAX_ERRORS="100000000")
        try:
            device = resolve(args.device) if args.device else oclgrind.simulator()
        except DeviceError:
            device = resolve(args.device)
        if args.loopy and device.target != "opencl":
            parser.error(f"--loopy needs an OpenCL device, not {device.id}")
        runner = Runner(device, log, args.loopy)
        for seed in range(args.first, args.first + args.count):
            try:
                runner.counts[runner.run(seed)] += 1
            except KeyboardInterrupt:
                print(f"--- stopped in seed {seed}\n{runner.told}", file=sys.stderr)
                break
            except Exception as error:
                failures.append(seed)
                why = error if isinstance(error, Failure) else traceback.format_exc(limit=-4)
                print(f"--- seed {seed}\n{runner.told}\n{why}", file=sys.stderr, flush=True)
                log.read()
    if args.verbose:
        print(*sorted(runner.refusals), sep="\n", file=sys.stderr)
    summary = {"device": device.name, **dict(sorted(runner.counts.items())), "accepted by step": runner.steps}
    print(json.dumps(summary | {"failed seeds": failures, "cpu seconds": round(time.process_time())}))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
