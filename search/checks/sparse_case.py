"""A case for very long sums that cannot be made exact, such as those with division or maths functions.

Rounding hides one term among millions. So all but a few terms are switched off, by a value of one input at which they
vanish. Those left lie mostly at the two ends, which is where a wrong bound or a forgotten tail loses them.
"""

import dataclasses
import functools
import itertools

import numpy as np

from loopwright.common.dtypes import finfo, number_kind
from loopwright.search.checks.tolerance import Outputs, Rerun, sum_length
from loopwright.search.task import Task
from loopwright.search.workers.cases import Case, Expected, is_poison
from loopwright.search.workers.spilling import by_parts, in_memory, spilled

_FILLS = (0.0, 2.0**40, -(2.0**40))  # For terms such as x/y or sqrt(x), 1/x, and exp(x).
_MOST_TRIES = 6
_FIRST, _LAST, _BETWEEN = 32, 64, 32
_LONG_AXIS = 1024
_TOLERANCE = 2.0**-11  # Far above the rounding of so few terms, and well below one of them.


def sparse_case(task: Task, case: Case, exact: Outputs, rerun: Rerun) -> Case | None:
    """None where no sum is that long, or no input switches its terms off. `exact` holds the outputs for `case`."""
    analysis = task.analysis
    names = [name for name in exact if number_kind(exact[name].dtype) in "fc" and _hides_a_term(task, case, name)]
    if not names or analysis.is_opaque or analysis.computes_with_counters:
        return None
    sources = frozenset().union(*map(analysis.inputs_of, names)) - analysis.indices
    switches = [
        name
        for name, layout in case.layouts.items()
        if name in sources & case.values.keys()
        and number_kind(layout.dtype) in "fc"
        and max((0, *layout.shape)) > _LONG_AXIS
    ]
    for fill, switch in itertools.islice(itertools.product(_FILLS, switches), _MOST_TRIES):
        if abs(fill) > finfo(case.layouts[switch].dtype).max.item():
            continue
        off = rerun(
            _with(case, switch, by_parts(functools.partial(np.full_like, fill_value=fill), case.values[switch]))
        )
        if off is None:
            return None
        silenced = [name for name in names if name in off and _typical(off[name]) < 1e-4 * _typical(exact[name])]
        sparse = _with(case, switch, _thinned(case, switch, fill))
        if silenced and (outputs := rerun(sparse)):
            expected = {name: Expected(outputs[name], _tolerance(outputs[name])) for name in silenced}
            return dataclasses.replace(sparse, expected=expected, label=f"{case.label} with most terms switched off")
    return None


def _hides_a_term(task: Task, case: Case, output: str) -> bool:
    return sum_length(task, case, output) ** 1.5 * float(finfo(task.analysis.precision(output)).eps) > 0.06


def _with(case: Case, name: str, flat: np.ndarray) -> Case:
    return dataclasses.replace(case, values={**case.values, name: spilled(flat)})


def _thinned(case: Case, name: str, fill: float) -> np.ndarray:
    layout, flat, rng = case.layouts[name], in_memory(case.values[name]), np.random.default_rng(3)
    for axis, length in enumerate(layout.shape):
        if length > _LONG_AXIS:
            is_off = np.ones(length, bool)
            is_off[:_FIRST] = is_off[-_LAST:] = is_off[rng.integers(length, size=_BETWEEN)] = False
            np.moveaxis(layout.unpack(flat), axis, 0)[is_off] = fill
    return flat


def _typical(flat: np.ndarray) -> float:
    """The mean size of what was written. It is NaN or infinite if any of that is."""
    with np.errstate(all="ignore"):
        written = np.abs(flat[~is_poison(flat)])
        return float(written.mean(dtype=np.float64)) if written.size else 0.0


def _tolerance(flat: np.ndarray) -> np.ndarray:
    info = finfo(flat.dtype)
    with np.errstate(all="ignore"):
        size = np.nan_to_num(np.abs(flat).astype(np.float64), nan=0, posinf=0)
    typical = size[size > 0].mean() if size.any() else 0.0
    return max(_TOLERANCE, 2 * float(info.eps)) * (size + typical) + float(info.tiny)
