"""Single executions of an access, and conditions on pairs of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import pymbolic.primitives as p
from pytools import memoize_on_first_arg

from loopwright.ir.grid import Axis, base_of
from loopwright.ir.linear import Expr, Linear, in_bounds, is_integer, names_in, substituted
from loopwright.ir.loops import Kind
from loopwright.ir.polyhedra import ALWAYS, NEVER, Region, is_quasi_affine
from loopwright.ir.statements import operands
from loopwright.transforms.legality.timeline import PRIVATE, Timeline, Touch

JAMMED = (Kind.JAMMED, Kind.TILE, Kind.LANES)
_Key = tuple[int | str, ...]


def every(conditions: Iterable[Expr]) -> Expr:
    parts = tuple(condition for condition in conditions if condition != ALWAYS)
    return NEVER if NEVER in parts else p.LogicalAnd(parts)


def some(conditions: Iterable[Expr]) -> Expr:
    parts = tuple(condition for condition in conditions if condition != NEVER)
    return ALWAYS if ALWAYS in parts else p.LogicalOr(parts)


def where(*conditions: Expr) -> Region:
    return Region.exactly(every(conditions))


class Event:
    """One execution of a Touch. Its loop counters are variables marked with `mark`, or as `marks` says."""

    def __init__(self, line: Timeline, touch: Touch, mark: str, marks: Mapping[str, str] | None = None) -> None:
        self.line, self.touch, self.mark, self._marks = line, touch, mark, marks or {}
        self.insn, self.access = touch.insn, touch.access
        self.place = line.places[touch.insn.id]

    def name(self, name: str) -> str:
        """Sizes are the same for all events. Counters and the values of variables are not."""
        varies = name in self.line.domains.inames or name in self.line.written
        return f"{name}#{self._marks.get(name, self.mark)}" if varies else name

    def __getitem__(self, iname: str) -> Expr:
        return p.Variable(self.name(iname))

    def marked(self, expr: Expr) -> Expr:
        return substituted(expr, {name: self[name] for name in names_in(expr)})

    @cached_property
    def _guards(self) -> list[Expr]:
        """Those that are known. The others depend on data, and may hold anywhere."""
        known = self.line.domains.inames | self.line.sizes if self.access.guards else frozenset()
        guards = (part for guard in self.access.guards for part in operands(guard, p.LogicalAnd))
        return [guard for guard in guards if names_in(guard) <= known and Region.where(guard) is not None]

    @cached_property
    def region(self) -> Region:
        """Where it may happen."""
        region = self.line.domains.region(self.access.inames) & where(*self._guards) & self.line.domains.assumptions
        return region.renamed({name: self.name(name) for name in region.all_names})

    @property
    def is_certain(self) -> bool:
        """Whether it happens throughout `region`, to the element that `element` gives."""
        return (
            len(self._guards) == sum(1 for guard in self.access.guards for _ in operands(guard, p.LogicalAnd))
            and self.is_exact
            and not self.line.domains.region(self.access.inames).names & self.line.written
        )

    @property
    def is_exact(self) -> bool:
        index = self.line.index(self.touch)
        return self.access.is_exact and all(map(is_quasi_affine, index)) and not names_in(index) & self.line.written

    @cached_property
    def element(self) -> dict[_Key, Expr]:
        """What is known of its subscript. A flat one, such as ``i*n + j``, counts as two where ``0 <= j < n``."""
        found: dict[_Key, Expr] = {}
        pending: list[tuple[_Key, Expr]] = [((at,), i) for at, i in enumerate(self.line.index(self.touch))]
        while pending:
            key, index = pending.pop()
            if is_quasi_affine(index):
                found[key] = self.marked(index)
                continue
            for size in sorted(names_in(index) & self.line.sizes):
                high, low = _divided(Linear.of(index), p.Variable(size))
                inside = every(in_bounds([low], [p.Variable(size)]))
                if is_quasi_affine(low) and self.region <= where(self.marked(inside)):
                    pending += [((*key, size, "high"), high), ((*key, size, "low"), low)]
                    break
        return found

    def position(self, axis: Axis) -> Expr:
        """The id of its group or item along `axis`."""
        iname = self.line.axes_of(self.access.inames).get(axis)
        anywhere = p.Variable(f"<{axis[0].value}.{axis[1]}>#{self.mark}")
        if iname is None:
            return anywhere if axis in self.line.repeats(self.touch) else 0
        base = base_of(self.line.knl, self.line.domains, iname)
        return self.marked((Linear.of(iname) - base).expr) if is_quasi_affine(base) else anywhere


@memoize_on_first_arg
def event(line: Timeline, touch: Touch, mark: str) -> Event:
    """Shared by all the pairs that an access is in, so that its region is found once."""
    return Event(line, touch, mark)


def _divided(form: Linear, size: p.Variable) -> tuple[Expr, Expr]:
    high, low = Linear(), Linear((), form.constant)
    for term, weight in form.terms:
        factors = list(term.children) if isinstance(term, p.Product) else [term]
        if size in factors:
            factors.remove(size)
            high += Linear.of(p.Product((weight, *factors)))
        else:
            low += Linear.of(term) * weight
    return high.expr, low.expr


def compared(x: Event, operator: str, y: Event, inames: Iterable[str]) -> list[Expr]:
    return [p.Comparison(x[iname], operator, y[iname]) for iname in inames]


def same_element(x: Event, y: Event) -> Expr:
    """Holds wherever they may touch the same element."""
    equal = [p.Comparison(index, "==", y.element[key]) for key, index in x.element.items() if key in y.element]
    shape = getattr(x.line.knl.temporary_variables.get(x.access.name), "shape", None)
    for at, length in enumerate(shape if isinstance(shape, tuple) else ()):
        if is_integer(length) and (at,) in x.element:
            equal += in_bounds([x.element[at,]], [length])
    return every([*equal, *(_same_values(x, y) if x.line is y.line else ())])


def _same_values(x: Event, y: Event) -> Iterator[Expr]:
    """A private scalar in both subscripts, such as where a row starts, is the same until its statement runs again."""
    line = x.line
    ours, theirs = (names_in(line.index(event.touch)) for event in (x, y))
    for name in sorted(ours & theirs & line.written):
        writer, *others = (touch for touch in line.touches[name] if touch.access.is_write)
        loops = writer.insn.within_inames
        is_before = line.places[writer.insn.id].position < min(x.place.position, y.place.position)
        is_around = loops <= x.insn.within_inames & y.insn.within_inames
        if not others and not writer.access.guards and is_before and is_around and line.space(name) == PRIVATE:
            yield some([*compared(x, "!=", y, sorted(loops)), *compared(x, "==", y, [name])])


def same_position(x: Event, y: Event, kind: Kind, skip: Iterable[Axis] = ()) -> Expr:
    """They are in the same work-group, or have the same id within theirs."""
    line, equal = x.line, []
    ours, theirs = line.axes_of(x.access.inames), line.axes_of(y.access.inames)
    for axis in line.axes(x.touch):
        if axis[0] is kind and axis not in skip:
            if axis in ours and ours[axis] == theirs.get(axis):
                equal += compared(x, "==", y, [ours[axis]])
            else:
                equal.append(p.Comparison(x.position(axis), "==", y.position(axis)))
    return every(equal)


def same_launch(x: Event, y: Event) -> Expr:
    hosts = [iname for iname in x.place.path if iname in x.line.host_loops]
    return every(compared(x, "==", y, hosts)) if x.place.launch == y.place.launch else NEVER


def same_copy(x: Event, y: Event) -> Expr:
    """They use one copy of the variable. Where every item makes a write, it reaches every copy."""
    line, name = x.line, x.access.name
    if not line.owners(name):
        return ALWAYS
    if same_launch(x, y) == NEVER:
        return NEVER
    skip = {axis for event in (x, y) if event.access.is_write for axis in line.repeats(event.touch)}
    places = (same_position(x, y, kind, skip) for kind in line.owners(name))
    return every([same_launch(x, y), *places, *compared(x, "==", y, sorted(line.copies(name)))])


@dataclass(frozen=True)
class Stage:
    """One way for an event to come before another: in an earlier iteration of `loop`, or else by its place."""

    loop: str | None
    holds: Expr
    on_host: bool
    """Whether they are in different launches then."""
    can_wait: bool
    """Whether a barrier could stand between them."""


def stages(x: Event, y: Event) -> list[Stage]:
    """The ways in which `x` comes before `y`, hardware axes aside.

    Jammed loops are distributed and sunk differently by our generator and by loopy's, so this counts only on what
    holds wherever they are put.
    """
    line = x.line
    found: list[Stage] = []
    outside: list[Expr] = []
    for iname in line.common_path(x.touch, y.touch):
        if line.kinds[iname].is_ordered:
            found.append(Stage(iname, every(outside + compared(x, "<", y, [iname])), iname in line.host_loops, True))
        outside += compared(x, "==" if line.kinds[iname].is_ordered else "<=", y, [iname])
    common = x.insn.within_inames & y.insn.within_inames
    outside += compared(x, "<=", y, line.of_kind(common, *JAMMED))
    if line.rank(x.touch) < line.rank(y.touch):
        found.append(Stage(None, every(outside), x.place.launch != y.place.launch, x.insn.id != y.insn.id))
    elif x.insn.id == y.insn.id and not y.access.summed:
        later = some(compared(x, "<", y, line.of_kind(common, Kind.JAMMED, Kind.TILE)))
        found.append(Stage(None, every([*outside, later]), False, False))
    return found


def precedes(x: Event, y: Event) -> Expr:
    """`x` is sure to be over when `y` begins. The generator puts barriers between the items of a group."""

    def together(stage: Stage) -> Iterator[Expr]:
        if not stage.on_host and x.line.space(x.access.name) != PRIVATE:
            yield same_position(x, y, Kind.GROUP)
            yield ALWAYS if stage.can_wait else same_position(x, y, Kind.ITEM)

    return some(every([stage.holds, *together(stage)]) for stage in stages(x, y))
