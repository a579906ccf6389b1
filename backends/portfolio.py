"""A Portfolio: interchangeable Programs for one kernel, and the selector that chooses among them, as plain data."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from loopwright.backends.c_flags import PREPROCESSOR_OPTIONS
from loopwright.backends.device import Device
from loopwright.backends.limits import check_runnable
from loopwright.backends.opencl.halves import prelude
from loopwright.backends.program import Array, HostLoop, Launch, Program, Typed
from loopwright.backends.selector import rank
from loopwright.backends.sizes import Sizes, check_assumptions, describe, evaluate, names
from loopwright.common.conditions import NO_CONDITIONS, Conditions
from loopwright.common.errors import DeviceError, InputError, Rejected

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|bfloat16|float(16|32|64)|complex(64|128)")


@dataclass(frozen=True, kw_only=True, eq=False)
class Variant:
    program: Program
    recipe: str
    params: Mapping[str, Any]
    sizes: Mapping[str, int]
    """Those that it was planned for. It runs at any that its program's assumptions allow."""
    steps: str | None = None
    """As `Schedule.to_json` gives them, where they have that form."""
    conditions: Conditions = NO_CONDITIONS

    @property
    def label(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
        return f"{self.recipe}({listed})" if listed else self.recipe

    def __repr__(self) -> str:
        return f"<Variant {self.label}>"


@dataclass(frozen=True, kw_only=True, eq=False)
class Portfolio:
    name: str
    device: Device
    """The one that it was tuned on."""
    variants: tuple[Variant, ...]
    selector: Mapping[str, Any]
    """See `backends.selector`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What is fixed in the kernel, such as a dtype or a layout."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    """Sizes to use where a call's arguments do not determine them."""

    @classmethod
    def of_one(cls, name: str, device: Device, variant: Variant) -> Portfolio:
        selector = {"trees": [], "grids": [[]], "known": [], "units": device.compute_units}
        return cls(name=name, device=device, variants=(variant,), selector=selector, defaults=variant.sizes)

    @property
    def interface(self) -> Program:
        """The last variant's program, which is the most general. All take its arguments."""
        return self.variants[-1].program

    def ranked(self, sizes: Sizes, device: Device) -> list[int]:
        return rank(self.selector, sizes, device.compute_units, evaluate)

    def choose(self, sizes: Sizes, device: Device) -> int:
        """The most promising variant that is valid at `sizes`, and within the limits of `device`."""
        check_assumptions(self.interface, sizes)
        refusals = {}
        for number in self.ranked(sizes, device):
            try:
                check_runnable(self.variants[number].program, device, sizes)
            except (InputError, Rejected, DeviceError) as error:
                refusals[number] = error
            else:
                return number
        raise DeviceError(
            f"no variant of {self.name} can run on {device.name} at {describe(sizes, sizes)}: {refusals[max(refusals)]}"
        )

    def with_prelude(self) -> Portfolio:
        """For export: each source preceded by what the driver needs to get its wide vectors right, if anything."""

        def cured(variant: Variant) -> Variant:
            source = prelude(variant.program.source, self.device.sound_vector_bytes) + variant.program.source
            return dataclasses.replace(variant, program=dataclasses.replace(variant.program, source=source))

        return dataclasses.replace(self, variants=tuple(map(cured, self.variants)))

    def to_dict(self) -> dict[str, Any]:
        variants = [
            {
                "recipe": variant.recipe,
                "params": dict(variant.params),
                "sizes": dict(variant.sizes),
                "steps": variant.steps,
                "conditions": variant.conditions.to_dict(),
                "digest": variant.program.digest(),
                **json.loads(variant.program.to_json()),
            }
            for variant in self.variants
        ]
        return {
            "name": self.name,
            "settings": dict(self.settings),
            "defaults": dict(self.defaults),
            "device": dataclasses.asdict(self.device),
            "variants": variants,
            "selector": self.selector,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Portfolio:
        """Raises `ValueError`, `TypeError`, `LookupError` or `AttributeError` for what `to_dict` cannot have given."""
        variants = []
        for number, entry in enumerate(stored["variants"]):
            program = Program.from_json(json.dumps({key: entry[key] for key in ("version", "program")}))
            _need(program.digest() == entry["digest"], f"the code of variant {number} does not match its hash")
            details = {"recipe": str(entry["recipe"]), "params": dict(entry["params"]), "steps": entry["steps"]}
            conditions = Conditions.from_dict(entry["conditions"]) if "conditions" in entry else NO_CONDITIONS
            variants.append(Variant(program=program, sizes=dict(entry["sizes"]), conditions=conditions, **details))
        portfolio = cls(
            name=str(stored["name"]),
            device=device_from(stored["device"]),
            variants=tuple(variants),
            selector=stored["selector"],
            settings=dict(stored["settings"]),
            defaults=dict(stored["defaults"]),
        )
        portfolio.validate()
        return portfolio

    def validate(self) -> None:
        """Names, numbers and formulas are pasted into exported code, so they must be no more than that."""
        _need(self.variants, "it has no variants")
        sizes = {*self.interface.size_names}
        for variant in self.variants:
            _check_program(variant.program)
            _need(variant.program.target == self.device.target, "a variant is for another target")
            _need(same_interface(variant.program, self.interface), "the variants take different arguments")
            _need(_are_whole(variant.sizes.values()), "a size is not a whole number")
        _need(_are_whole([*self.defaults.values(), self.device.compute_units]), "a size is not a whole number")
        _need(_are_whole([self.device.sound_vector_bytes]), "a vector width is not a whole number")
        _need(_is_selector(self.selector, sizes, len(self.variants)), "the selector does not fit the variants")


def device_from(stored: Mapping[str, Any]) -> Device:
    known = {entry.name for entry in dataclasses.fields(Device)}
    fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
    return Device(**{name: fields[name] for name in known & fields.keys()})


def is_alike(one: Device, other: Device) -> bool:
    """Whether timings on one hold for the other."""
    return all(getattr(one, name) == getattr(other, name) for name in ("name", "vendor", "driver", "compute_units"))


def spell_device(device: Device) -> str:
    return f"{device.name} ({device.compute_units} compute units, {device.driver})"


def same_interface(one: Program, other: Program) -> bool:
    def signature(program: Program) -> dict[str, Any]:
        return {
            arg.name: (arg.dtype, arg.members)
            + ((arg.shape, arg.strides, arg.offset, arg.is_output, arg.part_of) if isinstance(arg, Array) else ())
            for arg in program.arguments
        }

    return signature(one) == signature(other) and {*one.size_names} <= {*other.size_names}


def _need(condition: object, fault: str) -> None:
    if not condition:
        raise InputError(fault)


def _are_whole(values: Iterable[Any]) -> bool:
    return all(type(value) is int and abs(value) < 1 << 63 for value in values)


def _has_known_type(value: Typed) -> bool:
    if not value.members:
        return bool(_DTYPE.fullmatch(value.dtype))
    is_plain = re.fullmatch(r"V\d+", value.dtype) and all(map(_has_known_type, value.members))
    return bool(is_plain and value.numpy_dtype.names)


def _check_program(program: Program) -> None:
    def check_formulas(formulas: Iterable[str], known: set[str]) -> None:
        _need(all(names(formula) <= known for formula in formulas), "a formula uses an unknown size")

    def check_body(body: Iterable[Launch | HostLoop], counters: set[str]) -> None:
        for node in body:
            if isinstance(node, HostLoop):
                _need(_NAME.fullmatch(node.counter), f"{node.counter!r} is not a name")
                check_formulas((node.start, node.stop), sizes | counters)
                check_body(node.body, counters | {node.counter})
                continue
            _need(_NAME.fullmatch(node.name), f"{node.name!r} is not a name")
            _need({*node.arguments} <= {arg.name for arg in declared} | counters, "a launch has an unknown argument")
            _need(_are_whole((*node.items, node.local_bytes, node.private_bytes)), "a launch has a broken size")
            _need(1 <= len(node.items) == len(node.groups) <= 3, "a launch has the wrong number of axes")
            check_formulas(node.groups, sizes | counters)

    sizes, declared = {*program.size_names}, (*program.arguments, *program.temporaries)
    _need(isinstance(program.source, str), "a program has no source")
    for argument in declared:
        _need(_NAME.fullmatch(argument.name), f"{argument.name!r} is not a name")
        _need(_has_known_type(argument), f"{argument.name} has the unknown dtype {argument.dtype!r}")
        if isinstance(argument, Array):
            check_formulas((*(argument.shape or ()), *(argument.strides or ()), argument.offset or "0"), sizes)
            _need(_NAME.fullmatch(argument.part_of or "none") and _are_whole(argument.position), "a part is broken")
    check_formulas(program.value_assumptions, {argument.name for argument in program.arguments})
    starts = "" if program.target == "opencl" else PREPROCESSOR_OPTIONS
    _need(all(option.startswith(starts) for option in program.build_options), "a build option is not for its target")
    check_formulas(program.assumptions, sizes)
    check_body(program.launches, set())


def _is_selector(selector: Mapping[str, Any], sizes: set[str], count: int) -> bool:
    def is_node(node: Mapping[str, Any], at: int, end: int) -> bool:
        if "speeds" in node:
            return len(node["speeds"]) == count and _are_whole(node["speeds"])
        is_whole = _are_whole(node[key] for key in ("at_most", "then", "else"))
        return is_whole and node["size"] in sizes and at < node["then"] < end and at < node["else"] < end

    def is_known(known: Mapping[str, Any]) -> bool:
        is_whole = _are_whole([known["variant"], *known["sizes"].values()])
        return is_whole and 0 <= known["variant"] < count and known["sizes"].keys() <= sizes

    return (
        all(tree and all(is_node(node, at, len(tree)) for at, node in enumerate(tree)) for tree in selector["trees"])
        and len(selector["grids"]) == count
        and all(len(grid) <= 3 and all(names(formula) <= sizes for formula in grid) for grid in selector["grids"])
        and all(map(is_known, selector["known"]))
        and _are_whole([selector["units"]])
    )
