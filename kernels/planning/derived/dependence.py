"""Which loops are parallel, and why the others are not."""

from collections.abc import Collection
from dataclasses import dataclass

from loopwright.ir.tags import Independent
from loopwright.transforms.legality.events import compared, event, precedes, same_element, where
from loopwright.transforms.legality.hazards import Hazard
from loopwright.transforms.legality.lifetimes import lifetime
from loopwright.transforms.legality.pairs import conflicting
from loopwright.transforms.legality.timeline import Timeline
from loopwright.transforms.schedule import Schedule


@dataclass(frozen=True)
class Ties:
    """What ties the iterations of a loop together."""

    hazard: Hazard | None = None
    """One pair of accesses that keeps it sequential."""
    updated: frozenset[str] = frozenset()
    """Arrays whose elements several iterations update, in any order or atomically."""
    is_ordered: bool = False
    """Whether anything but those updates ties them."""

    @property
    def is_parallel(self) -> bool:
        return self.hazard is None


class Dependences:
    def __init__(self, s: Schedule) -> None:
        self.line = line = Timeline(s._flat, s._domains, s._order)
        trusted = {tag.name for tag in line.knl.tags if isinstance(tag, Independent)}
        self._lifetimes = {name: lifetime(line, name) for name in sorted(line.touches.keys() - trusted)}

    def ties(self, iname: str, outer: Collection[str]) -> Ties:
        """Between the iterations of a loop that lie in one iteration of the loops `outer`."""
        line, first, updated = self.line, None, set()
        for name, fresh in self._lifetimes.items():
            touches = [] if iname in fresh else [t for t in line.touches[name] if iname in t.insn.within_inames]
            for one, other in conflicting(line, touches):
                if iname in line.pinned(one, other):
                    continue
                x, y = event(line, one, "1"), event(line, other, "2")
                apart = (*compared(x, "==", y, sorted({*outer, *fresh})), *compared(x, "!=", y, [iname]))
                points = x.region & y.region & where(same_element(x, y), *apart, precedes(x, y))
                if points.is_empty:
                    continue
                hazard = Hazard("order", x, y, points)
                if not one.commutes_with(other) and not (one.is_atomic and other.is_atomic):
                    return Ties(hazard, is_ordered=True)
                updated.add(name)
                first = first or (None if one.is_atomic and other.is_atomic else hazard)
        return Ties(first, frozenset(updated))
