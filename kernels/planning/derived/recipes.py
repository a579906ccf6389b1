"""Put a scheme for each nest together into a recipe."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import loopy as lp

from loopwright.common.errors import Error
from loopwright.ir.prepare import quiet_loopy
from loopwright.kernels.planning import fused
from loopwright.kernels.planning.derived import forms
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.batch_plans import batch_plans
from loopwright.kernels.planning.derived.choices import Plain, schemes
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Structure
from loopwright.kernels.planning.rescheduled import choices as rescheduled
from loopwright.transforms.idle import silently
from loopwright.transforms.recipe import Params, Recipe
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space

_MOST_RECIPES = 3
_MOST_TUNED = 3
_SHORT_BODY = 12
_MINOR = 0.03
"""Nests with less than this share of the work keep their first guess."""

_TRIFLE = 5000
"""Beside far heavier nests, one that takes fewer cycles than this is left as it is."""


class Derived(Recipe):
    """A recipe for one kernel at given sizes. Steps that are refused are left out."""

    def __init__(self, name: str, origin: Schedule, structure: Structure, chosen: Sequence[Scheme], notes: list[str]):
        # Users' pickles fix the names of the attributes, here and in `_Allowed`.
        self._origin, self._form, self._layouts, self._notes = origin, structure.s, tuple(chosen), notes
        self._firsts = _launch_starts(structure)
        work = {scheme: scheme.nest.work for scheme in chosen}
        tuned = sorted(chosen, key=work.__getitem__, reverse=True)[:_MOST_TUNED]
        tuned = [scheme for scheme in tuned if work[scheme] >= _MINOR * work[tuned[0]]]
        prefixes = _prefixes(tuned)
        self._names = {
            scheme: {axis: prefix + axis for axis, values in scheme.axes.items() if len(values) > 1}
            for scheme, prefix in zip(tuned, prefixes, strict=True)
        }
        space = Space(**{name: each.axes[axis] for each in tuned for axis, name in self._names[each].items()})
        for scheme in tuned:
            if limited := {axis: name for axis, name in self._names[scheme].items() if axis in scheme.limited}:
                space = space.where(_Allowed(scheme, limited))
        starts = [
            {name: each.wishes[min(rank, len(each.wishes) - 1)][axis] for each in tuned
             for axis, name in self._names[each].items()}
            for rank in range(max((len(scheme.wishes) for scheme in tuned), default=1))
        ]  # fmt: skip

        def derived(s: Schedule, /, **params: Any) -> Schedule:
            return self._attempt(s, params).s

        super().__init__(derived, name=name, space=space if space.axes else Space.of([{}]), starts=starts)

    def notes(self, params: Params | None = None) -> list[str]:
        """Why loops stay sequential and, for a point of the space, which steps were refused."""
        with silently():
            refusals = [] if params is None else self._attempt(self._origin, params).refusals
        return list(dict.fromkeys([*self._notes, *refusals]))

    def _attempt(self, s: Schedule, params: Params) -> Attempt:
        attempt = Attempt(self._prepared(s))
        points = {}
        for scheme in self._layouts:
            names = self._names.get(scheme, {})
            points[scheme] = scheme.wishes[0] | {axis: params[name] for axis, name in names.items() if name in params}
        spread = {scheme.nest.statements[0] for scheme in self._layouts if scheme.spreads(points[scheme])}
        for earlier, first in self._firsts:
            if spread.intersection([earlier, first]):
                attempt.tried(f"start a launch at {first}", Schedule.new_launch, first)
        for scheme, point in points.items():
            scheme.build(attempt, point)
        return attempt

    def _prepared(self, s: Schedule) -> Schedule:
        origin = self._origin
        if s._unit is origin._unit and (s.steps, s.sizes, s.device) == (origin.steps, origin.sizes, origin.device):
            return self._form
        for step in self._form.steps[len(origin.steps) :]:
            s = step.on(s)
        return s


class _Allowed:
    """A scheme's constraint, under the names that its parameters have in the space."""

    def __init__(self, scheme: Scheme, names: dict[str, str]) -> None:
        self._layout, self._names = scheme, names
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names.values()]
        self.__name__, self.__signature__ = "fits", inspect.Signature(parameters)

    def __call__(self, **values: Any) -> bool:
        return self._layout.allows(**self._layout.wishes[0] | {a: values[name] for a, name in self._names.items()})


def _prefixes(tuned: Sequence[Scheme]) -> list[str]:
    names = [scheme.nest.name for scheme in tuned]
    numbered = [f"{name}{at + 1}_" if names.count(name) > 1 else f"{name}_" for at, name in enumerate(names)]
    return numbered if len(tuned) > 1 else [""] * len(tuned)


def _launch_starts(structure: Structure) -> list[tuple[str, str]]:
    """The first statements of neighbouring nests between which a launch has to end if either is shared out."""
    placed, knl = structure.placed, structure.s._flat
    ids, pairs = [insn.id for insn in placed], []
    for one, other in zip(structure.nests, structure.nests[1:], strict=False):
        between = placed[ids.index(one.statements[-1]) : ids.index(other.statements[0])]
        is_cut = any(isinstance(i, lp.BarrierInstruction) and i.synchronization_kind == "global" for i in between)
        names = {name for id_ in one.statements for name in knl.id_to_insn[id_].assignee_var_names()}
        is_scalar = not one.extents.keys() - set(one.host) and names <= knl.temporary_variables.keys()
        if not is_cut and not (is_scalar and one.host == other.host and one is structure.nests[0]):
            pairs.append((one.statements[0], other.statements[0]))
    return pairs


def derive(s: Schedule) -> list[Derived]:
    """Recipes for the kernel, sizes and device of `s`, the most promising first and `plain` last."""
    with silently():
        recipes: list[Derived] = []
        troubles: list[str] = []
        bare = forms.untagged(s)
        with _noted(troubles):
            recipes += [Derived(name, s, found, chosen, found.notes) for name, found, chosen in batch_plans(s, bare)]
        shapes = [(bare, _MOST_RECIPES), (s, 1)] if bare else [(s, _MOST_RECIPES)]
        if recipes:  # Other schemes take a body apart, which only a short one repays.
            shapes = [(bare or s, 1)] * (len(s._flat.instructions) <= _SHORT_BODY)
        for form, most in shapes:
            with _noted(troubles):
                recipes += _recipes_for(s, form, most, "_as_tagged" * (bare is not None and form is s))
        form = bare or s._started()
        with _noted(troubles, "the loops could not be rescheduled"):
            usual = (recipes[0]._form, recipes[0]._layouts) if recipes else (form, ())
            for plan in rescheduled.plans(form, *usual, troubles):
                recipes.insert(0 if plan.is_promising else 1, Derived(plan.name, s, plan.structure, plan.schemes, []))
        with _noted([]):
            structure = Structure(form)
            nests = [nest for nest in structure.nests if nest.band and not nest.is_shared_out]
            notes = troubles + ([] if recipes else structure.notes)
            recipes.append(Derived("plain", s, structure, [Plain(s, nest) for nest in nests], notes))
        return recipes


@contextlib.contextmanager
def _noted(troubles: list[str], what: str = "the kernel could not be analysed") -> Iterator[None]:
    """A refusal ends the block, and joins `troubles`."""
    try:
        with quiet_loopy():
            yield
    except Error as error:
        troubles.append(f"{what}: {error}")


def _recipes_for(origin: Schedule, form: Schedule, most: int, suffix: str) -> list[Derived]:
    """Those that fuse nests come first. One that fuses nothing is kept beside them."""
    structure, refusals = forms.prepared(form)
    notes, recipes = [*structure.notes, *refusals], dict[str, Derived]()
    plans = fused.plans(structure) if most > 1 else []
    plans.append((structure, [found for nest in structure.nests if (found := schemes(structure.s, nest))]))
    for at, (planned, choices) in enumerate(plans):
        for name, chosen in itertools.islice(_ranks(choices), 1 if at else most - (len(plans) > 1)):
            name = "fused_" * (planned is not structure) + name + suffix
            name += f"_{len(recipes) + 1}" * (name in recipes)
            recipes[name] = Derived(name, origin, planned, chosen, notes)
    return list(recipes.values())


def _ranks(choices: list[list[Scheme]]) -> Iterator[tuple[str, list[Scheme]]]:
    """A label and each nest's best scheme, then its next best, and so on."""
    work = max((found[0].nest.work for found in choices), default=0)
    choices = [found for found in choices if found[0].nest.work >= min(_TRIFLE, work / 1000)]
    choices = [found if found[0].nest.work >= 4 * _MINOR * work else found[:1] for found in choices]
    for rank in range(max(map(len, choices), default=0)):
        varied = [found[rank] for found in choices if rank < len(found)]
        label = max(varied, key=lambda scheme: scheme.nest.work).label
        yield label, [found[rank] if rank < len(found) else found[0] for found in choices]
