"""A schedule in the making, which goes on without whatever a step refuses."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate

from loopwright.common.errors import Error
from loopwright.ir.prepare import quiet_loopy
from loopwright.kernels.planning.blocks import blocks_of, on_groups
from loopwright.transforms.kernel import new_name
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.step import P


class Attempt:
    def __init__(self, s: Schedule) -> None:
        self.s = s
        self.refusals: list[str] = []

    def tried(
        self, purpose: str, change: Callable[Concatenate[Schedule, P], Schedule], /, *args: P.args, **kwargs: P.kwargs
    ) -> bool:
        """Make all the steps of `change`, or none. An empty `purpose` marks a guess, whose refusal is no news."""
        try:
            with quiet_loopy():
                self.s = change(self.s, *args, **kwargs)
        except Error as error:
            self.refusals += [f"could not {purpose}: {getattr(error, 'cause', error)}"] * bool(purpose)
            return False
        return True

    def name(self, wanted: str) -> str:
        return new_name(self.s._knl, None, wanted)

    def cut(
        self, iname: str | None, length: int, names: tuple[str, str], tag: str | None = None
    ) -> tuple[str | None, str | None]:
        """Split blocks of `length` off a loop, and tag them. Returns the loops over the blocks and inside them.

        A part with one iteration at every size gets no loop, and is None. So is the inner one after a refusal.
        """
        if iname is None or length <= 1:
            return iname, None
        purpose = f"run loop {iname} as {tag}" if tag else f"split loop {iname}"
        if (self.s._domains.length(iname) or length + 1) <= length:
            is_done = not tag or self.tried(purpose, lambda s: s.tag(**{iname: tag}))
            return (None, iname) if is_done else (iname, None)
        outer, inner = map(self.name, names)
        tags: dict[str, Any] = {"inner": tag} if tag else {}  # Only those that are given are recorded.
        if tag == "vec" and self._has_computed_bounds(iname):
            tags["slabs"] = (0, 1)  # Or else every vector would be masked.
        is_done = self.tried(purpose, lambda s: s.split(iname, length, names=f"{outer},{inner}", **tags))
        return (outer, inner) if is_done else (iname, None)

    def _has_computed_bounds(self, iname: str) -> bool:
        return bool(self.s._domains.region([iname]).names & self.s._knl.temporary_variables.keys())

    def extent(self, iname: str | None, guess: int = 1) -> int:
        """A loop's iterations at the planned sizes, or `guess` if they depend on data."""
        if iname is None or self._has_computed_bounds(iname):
            return 1 if iname is None else guess
        return max(self.s.extent(iname), 1)

    def grouped(self, iname: str | None, axis: int) -> bool:
        """Give each iteration of a parallel loop, or of a reduction's, to a work-group."""
        return iname is not None and self.tried(f"share loop {iname} among groups", lambda s: on_groups(s, iname, axis))

    def shared_out(self, iname: str, base: str, groups: int, axis: int) -> tuple[int, str | None]:
        """Cut a loop into about `groups` chunks, one for each work-group. Returns how many, and a chunk's loop."""
        before, extent = self.s, self.extent(iname)
        length = blocks_of(extent, groups)
        outer, inner = self.cut(iname, length, (f"{base}_group", f"{base}_turn"))
        if self.grouped(outer, axis):
            return blocks_of(extent, length), inner
        self.s = before
        return 0, iname

    def nested(self, inames: Sequence[str | None]) -> bool:
        """Nest loops in this order, unless they are so already."""
        named = [iname for iname in inames if iname in self.s._order]
        is_so = named == sorted(named, key=self.s._order.index)
        return is_so or self.tried(f"nest the loops {', '.join(named)}", lambda s: s.reorder(*named))

    def look_ahead(self, arrays: Sequence[str], iname: str, distance: int = 1) -> None:
        self.tried("", lambda s: s.look_ahead(",".join(arrays), iname, distance))
