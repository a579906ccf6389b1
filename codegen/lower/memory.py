"""Loads and stores: scalar, whole vectors, masked vectors, and lane by lane."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from loopwright.codegen import tree as t
from loopwright.codegen.lower.complex_numbers import ZERO, Complex, Number, parts, whole
from loopwright.codegen.lower.values import Arithmetic, Value
from loopwright.common.dtypes import is_half
from loopwright.common.errors import BuildError
from loopwright.ir.names import identifier
from loopwright.ir.storage import Storage
from loopwright.ir.value_types import BOOL, FLOAT32, INT32

_WIDEST_SPACING = 4


@dataclass(frozen=True)
class Place:
    """An element of a variable for each lane. Addresses count reals, so a complex element takes two."""

    variable: str
    storage: Storage
    at: Callable[[int, int], t.Index]
    """The address in one lane, plus a constant."""
    stride: int | None
    """From one lane's address to the next, if that is a constant."""
    is_safe: bool
    """Whether even the lanes that are masked off point inside the variable."""
    lane: int | None
    """Set where scalar code for a single lane is wanted."""

    @property
    def dtype(self) -> np.dtype:
        """The type of one part once it is loaded."""
        return FLOAT32 if is_half(self.storage.real) else self.storage.real


class Memory:
    def __init__(self, reals: Arithmetic) -> None:
        self.reals, self.make = reals, reals.make

    def converted(self, number: Number, storage: Storage) -> list[Value]:
        """The parts of `number` in the type of `storage`."""
        if isinstance(number, Complex) and storage.parts == 1:
            raise BuildError(
                f"a complex value cannot be stored in the real variable {storage.name}: use real() or abs()"
            )
        dtype = FLOAT32 if is_half(storage.real) else storage.real
        values = parts(number, storage.parts)
        return [self.reals.cast(self.reals.truth(v) if storage.dtype == BOOL else v, dtype) for v in values]

    def _element(self, place: Place, lane: int, part: int) -> Value:
        """One lane's real. In a vector variable, the vector that holds it."""
        storage, name = place.storage, identifier(place.storage.name)
        if storage.is_array and storage.space != "value":
            return Value(
                self.make(t.Load, place.variable, place.at(lane, part), 1, None), place.dtype, storage.width > 1
            )
        node: t.Expression = self.make(t.Part, name, part) if storage.parts == 2 else self.make(t.Name, name)
        if is_half(storage.real) and self.reals.width > 1 and not self.reals.features.has_vector_registers:
            node = self.make(t.Cast, self.make(t.Type, FLOAT32, 1), node)  # C++ makes only one conversion by itself.
        return Value(node, place.dtype, storage.width > 1)

    def _vector(self, place: Place, at: t.Index, mask: t.Expression | None = None) -> Value:
        return Value(self.make(t.Load, place.variable, at, self.reals.width, mask), place.dtype, True)

    def load(self, place: Place, mask: Value | None) -> Number:
        reals, storage = self.reals, place.storage
        mask = None if place.is_safe else mask
        if place.lane is not None:
            return whole([reals.lane(self._element(place, 0, part), place.lane) for part in range(storage.parts)])
        if place.stride == 0:
            found = [self._element(place, 0, part) for part in range(storage.parts)]
            return whole([reals.select(reals.any(mask), value, ZERO) if mask else value for value in found])
        if storage.width == 1 and place.stride == storage.parts:
            return self._load_adjacent(place, mask)
        if storage.width == 1 and place.stride == -1 and not mask:
            backwards = self._vector(place, place.at(reals.width - 1, 0))
            return self._shuffled([reals.bind(backwards)], range(reals.width - 1, -1, -1))
        if reals.features.has_vector_registers and not mask and (shuffled := self._load_spaced(place)):
            return shuffled
        mask = mask and reals.bind(mask)

        def lane(number: int, part: int) -> Value:
            with reals.aside() as body:
                value = reals.lane(self._element(place, number, part), number)
            if not mask or not body:
                reals.body += body
                return reals.select(reals.lane(mask, number), value, ZERO) if mask else value
            name = reals.fresh()
            reals.body.append(self.make(t.Let, reals.type_of(value), name, ZERO.node, is_constant=False))
            reals.body.append(t.If(reals.lane(mask, number).node, [*body, self.make(t.Assign, name, value.node)]))
            return Value(name, value.dtype)

        return whole([reals.gather([lane(n, part) for n in range(reals.width)]) for part in range(storage.parts)])

    def _shuffled(self, vectors: list[Value], order: range | list[int]) -> Value:
        """Pick lanes from vectors laid end to end. Compilers turn this into shuffles."""
        width = self.reals.width
        picked = [Value(self.make(t.Lane, vectors[n // width].node, n % width), vectors[0].dtype) for n in order]
        return self.reals.gather(picked)

    def _load_spaced(self, place: Place) -> Value | None:
        """Elements a short way apart, picked from whole vectors that reach from the first of them to the last."""
        storage, stride, width = place.storage, place.stride or 0, self.reals.width
        if not 1 < stride <= _WIDEST_SPACING or width < 4 or storage.width * storage.parts > 1:
            return None
        if storage.space not in ("global", "constant") or storage.is_contested:  # Others may be writing in between.
            return None
        starts = [min(number * width, stride * (width - 1) + 1 - width) for number in range(stride)]
        vectors = [self.reals.bind(self._vector(place, place.at(0, start))) for start in starts]
        picks = (lane * stride for lane in range(width))
        return self._shuffled(vectors, [at // width * width + at - starts[at // width] for at in picks])

    def _part_masks(self, mask: Value | None, count: int) -> list[t.Expression | None]:
        """The mask for each vector of adjacent reals."""
        if mask is None or count == 1:
            return [mask.node if mask else None] * count
        bits, width = replace(self.reals.bind(mask), dtype=INT32), self.reals.width
        return [self._shuffled([bits], [(half * width + n) // 2 for n in range(width)]).node for half in range(2)]

    def _load_adjacent(self, place: Place, mask: Value | None) -> Number:
        width, count = self.reals.width, place.storage.parts
        masks = self._part_masks(mask, count)
        vectors = [self._vector(place, place.at(0, half * width), some) for half, some in enumerate(masks)]
        if count == 1:
            return vectors[0]
        vectors = [self.reals.bind(vector) for vector in vectors]
        return Complex(*(self._shuffled(vectors, range(part, 2 * width, 2)) for part in range(2)))

    def store(self, place: Place, number: Number, mask: Value | None) -> None:
        reals, storage, width = self.reals, place.storage, self.reals.width
        values = self.converted(number, place.storage)
        if len(values) > 1:
            # The second part may read what the first overwrites.
            values = [reals.bind(value) for value in values]
        if place.stride == 0 and (place.lane is None or storage.width == 1):
            body: list[t.Statement] = []
            for part, value in enumerate(values):
                value = reals.spread(value) if storage.width > 1 else value
                if mask and storage.width > 1:
                    value = reals.select(mask, value, self._element(place, 0, part))
                body.append(self._assignment(place, 0, part, value))
            if mask and not (storage.width > 1 and place.is_safe):
                body = [t.If(reals.any(mask).node, [one], layout="no braces") for one in body]
            reals.body += body
        elif storage.width == 1 and place.stride == storage.parts:
            vectors = [reals.spread(value) for value in values]
            if len(vectors) > 1:
                vectors = [reals.bind(vector) for vector in vectors]
                woven = [n // 2 + n % 2 * width for n in range(2 * width)]
                vectors = [self._shuffled(vectors, woven[:width]), self._shuffled(vectors, woven[width:])]
            for half, (vector, some) in enumerate(zip(vectors, self._part_masks(mask, len(vectors)), strict=True)):
                at = place.at(0, half * width)
                reals.body.append(self.make(t.Store, place.variable, at, vector.node, width, some))
        else:
            self._scatter(place, [reals.bind(value) for value in values], mask and reals.bind(mask))

    def _scatter(self, place: Place, values: list[Value], mask: Value | None) -> None:
        reals = self.reals
        for number in range(reals.width) if place.lane is None else [place.lane]:
            with reals.aside() as body:
                for part, value in enumerate(values):
                    single = reals.lane(value, number)
                    if place.storage.width > 1:
                        target = reals.lane(self._element(place, number, part), number)
                        body.append(self.make(t.Assign, target.node, single.node))
                    else:
                        body.append(self._assignment(place, number, part, single))
            reals.body += [t.If(reals.lane(mask, number).node, body, layout="one line")] if mask else body

    def _assignment(self, place: Place, lane: int, part: int, value: Value) -> t.Statement:
        if not place.storage.is_array:
            return self.make(t.Assign, self.make(t.Name, identifier(place.storage.name)), value.node)
        return self.make(t.Store, place.variable, place.at(lane, part), value.node, 1, None)
