"""One recorded call of loopy's tests, run through Loopwright and compared. `loopy_suite.py` does this in a worker."""

import traceback
import warnings
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from loopy.preprocess import make_arrays_for_sep_arrays
from loopy_suite_calls import Call, load

import loopwright as lw
from loopwright.backends.cuda import nvrtc
from loopwright.backends.profiles import PROFILES

ROUNDINGS = 32
"""A value may be this many roundings from loopy's, of its own size and of the mean size in its array."""
BUDGET = 3


class Replay:
    def verdict(self, path: Path, target: str) -> tuple[str, str]:
        """One of same, compiles, differs, refused (with an error of ours) and broke (with any other), and the cause."""
        warnings.simplefilter("ignore")
        try:
            call = load(path)
            if target == "cuda":
                nvrtc.build(schedule_of(call).program("cuda"), PROFILES["sm_90"], None)
                return "compiles", ""
            if target.startswith("tune"):
                device = target.partition("-")[2] or "opencl"
                function = lw.tune(call.kernel, inputs=call.arguments(), budget=BUDGET, store=False, device=device).best
            else:
                function = schedule_of(call).compile(target)
            cause = difference(call, function(**call.arguments()))
        except lw.Error as error:
            return "refused", f"{type(error).__name__}: {' '.join(str(error).split())}"
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return "broke", f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})"
        return "differs" if cause else "same", cause


def schedule_of(call: Call) -> lw.Schedule:
    """With the types that loopy's executor takes from the arguments."""
    declared, dtypes = call.kernel.default_entrypoint.arg_dict, {}
    for name, value in call.arguments().items():
        while isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
            value = value[0]
        if name in declared and declared[name].dtype is None and hasattr(value, "dtype"):
            dtypes[name] = value.dtype
    return lw.Schedule(call.kernel).with_dtypes(dtypes)


def difference(call: Call, outputs: dict[str, Any]) -> str:
    """How `outputs` differ from loopy's, in the elements that it defines. Empty if they do not."""
    outputs = dict(outputs)
    for name, parts in make_arrays_for_sep_arrays(call.kernel.default_entrypoint)._separation_info().items():
        if name in outputs:  # loopy returns the parts of a `sep` axis one by one.
            outputs |= {part: reduce(getitem, at, outputs[name]) for at, part in parts.subarray_names.items()}
    for name, theirs in call.outputs.items():
        if name not in outputs:
            return f"there is no output {name}"
        ours = np.asarray(outputs[name])
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{name} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        if cause := _unequal(name, ours[call.defined[name]], theirs[call.defined[name]]):
            return cause
    return ""


def _unequal(name: str, ours: np.ndarray, theirs: np.ndarray) -> str:
    if theirs.dtype.names:
        fields = (field for field in theirs.dtype.names if not field.startswith("padding"))
        return next(filter(None, (_unequal(f"{name}.{field}", ours[field], theirs[field]) for field in fields)), "")
    if theirs.dtype.kind in "fc":
        share, sizes = ROUNDINGS * np.finfo(theirs.dtype).eps, np.abs(theirs[np.isfinite(theirs)])
        wrong = ~np.isclose(ours, theirs, share, share * sizes.mean() if sizes.size else 0, equal_nan=True)
    else:
        wrong = ours != theirs
    if not wrong.any():
        return ""
    return f"{name} has {ours[wrong][0]!s} for {theirs[wrong][0]!s} ({wrong.sum()} of {wrong.size} values differ)"
