"""Draws whole kernels, and compares what Loopwright and loopy's own executor make of them.

python tests/random_against_loopy.py --count 5000

loopy runs a kernel as C where it can, since that builds far sooner. What it does on OpenCL decides if that differs.
"""

import argparse
import collections
import contextlib
import copy
import io
import json
import sys
import time
import traceback
from unittest import mock

import loopy as lp
import numpy as np
from loopy.preprocess import make_arrays_for_sep_arrays
from random_features import draw

import loopwright as lw
from loopwright.backends.devices import resolve
from loopwright.ir.prepare import without_cache
from loopwright.ir.refusals import raised_by_loopy
from loopwright.search.checks import loopy_runs
from loopwright.search.checks.loopy_corrections import MISTYPED_CONDITION, KnownFaults


class Skipped(Exception):
    """loopy cannot make or run the kernel, so it has no meaning to compare."""


@contextlib.contextmanager
def _quietly():
    """loopy prints each kernel that it refuses. Its code runs in this process, so it is built with no traps."""
    flags = [flag for flag in loopy_runs._C_FLAGS if not flag.startswith("-fsanitize")]
    with without_cache(), contextlib.redirect_stdout(io.StringIO()), mock.patch.object(loopy_runs, "_C_FLAGS", flags):
        yield


def _fresh(value):
    """A copy with the same strides."""
    if not isinstance(value, np.ndarray) or value.dtype == object or value.flags.forc:
        return copy.deepcopy(value)
    return np.ndarray(value.shape, value.dtype, value.base.copy("K").ravel("K"), 0, value.strides)


def _parts(unit):
    knl = unit.default_entrypoint
    separated = (
        knl if knl.state >= lp.KernelState.PREPROCESSED else make_arrays_for_sep_arrays(knl)
    )._separation_info()
    return {name: list(info.subarray_names.values()) for name, info in separated.items()}


def loopys_outputs(plain, on_opencl):
    values, parts = {name: _fresh(value) for name, value in plain.values.items()}, _parts(plain.unit)
    for name in parts.keys() & values.keys():
        values |= dict(zip(parts[name], values.pop(name), strict=True))
    try:
        start = loopy_runs.opencl_executor if on_opencl else lambda unit, *_: loopy_runs.c_executor(unit)
        outputs = start(plain.unit, resolve("native"), {})(values)
    except Exception as error:
        raise Skipped(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}") from error
    return {
        name: np.stack([outputs[part] for part in parts[name]]) if name in parts else outputs[name]
        for name in plain.errors
    }


def difference(name, ours, theirs, error):
    ours = np.stack(list(ours)) if ours.dtype == object else ours
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{name} is {ours.dtype}{list(ours.shape)}, and loopy's is {theirs.dtype}{list(theirs.shape)}"
    if error and ours.dtype.kind in "fc":
        same = np.isclose(ours, theirs, 4 * np.finfo(ours.dtype).eps, 2 * error)
    else:
        same = ours == theirs
    return "" if same.all() else f"{name} has {ours[~same][:4]}, and loopy's has {theirs[~same][:4]}"


def compare(seed, devices):
    """The features of the kernel, and loopy's language for it. Raises `AssertionError` if they differ."""
    with _quietly():
        try:
            drawn = draw(seed)
            is_plain = {"awkward names", "preprocessed", "linearised"}.isdisjoint(drawn.features)
            plain = drawn if is_plain else draw(seed, is_plain=True)
        except Exception as error:
            if not raised_by_loopy(error):
                raise
            raise Skipped(f"{type(error).__name__}: {error}") from error
        is_open = any(arg.dtype is None for arg in drawn.unit.default_entrypoint.args)
        if is_open and any(name.startswith(("M_", "INT_", "FLT_")) for name in drawn.names):
            raise Skipped("loopy infers types from such a name, so the kernel with plain names is another")
        renamed, results = dict(zip(plain.names, drawn.names, strict=True)), {}

        def ours(device):
            if device not in results:
                arguments = {name: _fresh(value) for name, value in drawn.values.items()}
                results[device] = lw.Schedule(drawn.unit).compile(device)(**arguments)
            return results[device]

        def faults(theirs):
            found = (
                (device, difference(renamed[name], ours(device)[renamed[name]], theirs[name], error))
                for device in devices
                for name, error in plain.errors.items()
            )
            return [f"on {device}, {fault}" for device, fault in found if fault]

        try:
            if not plain.needs_opencl and not faults(loopys_outputs(plain, on_opencl=False)):
                return drawn.features, "C"
        except Skipped:
            pass
        found = faults(loopys_outputs(plain, on_opencl=True))
        if found and MISTYPED_CONDITION in map(KnownFaults(plain.unit).excuse, plain.errors):
            raise Skipped(MISTYPED_CONDITION)
        assert not found, "\n".join(found)
        return drawn.features, "OpenCL"


def told(seed):
    with _quietly():
        drawn = draw(seed)
    knl = drawn.unit.default_entrypoint
    types = ", ".join(f"{arg.name}:{getattr(arg.dtype, 'numpy_dtype', None)}" for arg in knl.args)
    lines = [
        f"if {', '.join(map(str, i.predicates))}: " * bool(i.predicates) + str(i).partition("{")[0]
        for i in knl.instructions
    ]
    return "\n".join([f"--- seed {seed}: {', '.join(drawn.features)}", types, *lines])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200, help="kernels to compare. Those that loopy refuses are extra")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--every", type=int, default=10, help="of so many, one also runs on OpenCL and one on cuda-cpu")
    parser.add_argument("--verbose", action="store_true", help="say what loopy refused")
    options = parser.parse_args()
    counts, features, failed, seed = collections.Counter(), collections.Counter(), [], options.first
    while counts["same"] + len(failed) < options.count:
        devices = ["native", *{1: ["opencl"], 2: ["cuda-cpu"]}.get(seed % options.every, [])]
        try:
            drawn, language = compare(seed, devices)
            counts.update(["same", f"loopy on {language}", *(f"ours on {device}" for device in devices)])
            features.update(drawn)
        except KeyboardInterrupt:
            break
        except Skipped as reason:
            counts["refused by loopy"] += 1
            print(*[f"skipped {seed}: {reason}\n"] * options.verbose, end="", flush=True)
        except Exception as error:
            failed.append(seed)
            why = error if isinstance(error, AssertionError | lw.Error) and str(error) else traceback.format_exc(-3)
            print(told(seed), why, sep="\n", flush=True)
        if (seed := seed + 1) % 250 == 0:
            print(f"at seed {seed}: {counts['same']} same, {len(failed)} failed", flush=True)
    summary = {**counts, "features": dict(features.most_common()), "failed seeds": failed, "next seed": seed}
    print(json.dumps(summary | {"cpu seconds": round(time.process_time())}))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
