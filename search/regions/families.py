"""The regions of a program by their shapes, and the recipe that gives each the cost model's first plan."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from loopwright.ir.parts.shapes import shape_of_kernel
from loopwright.kernels.planning.derived import derive
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.rewriting import rewritten
from loopwright.kernels.planning.derived.work import bodies_of
from loopwright.search.regions.baselines import nest_count, statement_count
from loopwright.search.regions.cutting import regions_of
from loopwright.transforms.idle import silently
from loopwright.transforms.recipe import Recipe
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.steps.parts import part_schedule, whole_of

_MOST_NESTS = 16
"""Up to so many, a candidate for the whole kernel is cheap enough."""
_MOST_REWRITTEN = 100


@dataclass(eq=False)
class Family:
    """The regions of one shape."""

    schedule: Schedule
    """Of the first alone."""
    regions: list[tuple[str, ...]] = field(default_factory=list)
    """For each, a statement of each of its nests."""

    @property
    def work(self) -> float:
        """Of them all, in rough cycles."""
        extent, bodies = Attempt(self.schedule).extent, bodies_of(self.schedule, self.schedule._flat.instructions)
        each = sum(math.prod(map(extent, body.loops)) * (body.cycles + 0.5 * len(body.uses)) for body in bodies)
        return each * len(self.regions)


class Member(NamedTuple):
    family: Family
    names: Mapping[str, str]
    """For the variables of the family's schedule, its own."""


@functools.lru_cache(maxsize=1)
def form_to_cut(s: Schedule) -> Schedule:
    """After the rewrites that gain from seeing all the statements. A longer kernel gets them only within regions."""
    if statement_count(s) > _MOST_REWRITTEN:
        return s
    with silently():
        return rewritten(s)


def is_searched_in_parts(s: Schedule) -> bool:
    if statement_count(s) <= _MOST_NESTS // 4 or nest_count(s) <= _MOST_NESTS // 4:  # Rewrites add only a few to each.
        return False
    form = form_to_cut(s)
    return nest_count(form) > _MOST_NESTS and len(regions_of(form, whole_of(form))) > 1


def members_of(s: Schedule) -> list[Member]:
    """The regions that compute something, in the order in which they run."""
    whole, members = whole_of(s), []
    firsts: dict[Hashable, tuple[Family, tuple[str, ...]]] = {}
    for blocks in regions_of(s, whole):
        unit = whole.part(blocks)
        if any(arg.is_output for arg in unit.default_entrypoint.args):
            shape = shape_of_kernel(unit.default_entrypoint)
            if shape.key not in firsts:
                firsts[shape.key] = Family(part_schedule(s, unit)), shape.names
            family, names = firsts[shape.key]
            family.regions.append(tuple(whole.blocks[at].statements[0] for at in blocks))
            members.append(Member(family, dict(zip(names, shape.names, strict=True))))
    return members


def families_of(members: Sequence[Member]) -> list[Family]:
    return list(dict.fromkeys(member.family for member in members))


def assembled(parts: Sequence[tuple[object, ...]], s: Schedule, /, **_: object) -> Schedule:
    return s.in_parts(*parts)


@Recipe
def first_plan(s: Schedule) -> Schedule:
    """The first start of the first derived recipe."""
    for recipe in derive(s):
        return recipe.schedule(s, **next(iter(recipe.starts(s)), {}))
    return s


@Recipe
def in_parts(s: Schedule) -> Schedule:
    """What stands for a search in parts where there can be only whole candidates, as on a cluster."""
    s = form_to_cut(s)
    return s.in_parts(*((first_plan, *family.regions) for family in families_of(members_of(s))))
