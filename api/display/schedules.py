"""A Schedule as HTML: its steps, loops, launches and code."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from markupsafe import Markup

from loopwright.backends.cuda import nvrtc
from loopwright.backends.device import Device
from loopwright.backends.limits import check_limits
from loopwright.backends.program import Array, Launch, Program
from loopwright.backends.sizes import Sizes, bytes_of, evaluate, names
from loopwright.common.errors import DeviceError, Error, InputError, Rejected, unknown
from loopwright.display import listings
from loopwright.display import markup as m
from loopwright.display.nests import loop_nest
from loopwright.ir.prepare import Kernel
from loopwright.ir.variables import dtype_of
from loopwright.search.trial import Trial
from loopwright.transforms.idle import silently
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.step import STEPS
from loopwright.wording import settings, shortened

PARTS = ("steps", "loops", "launches", "opencl", "cuda", "c")
LANGUAGES = {"opencl": "OpenCL", "cuda": "CUDA", "c": "C"}


def show(schedule: Schedule | Trial, *parts: str) -> m.View:
    """Some parts of what a Schedule displays: "steps", "loops", "launches", "opencl", "cuda", "c". By default all."""
    s = _as_schedule(schedule)
    return m.View(m.panel(m.title(s._knl.name, setting(s.sizes, s.device)), *_sections([s], parts)))


def compare(left: Schedule | Trial, right: Schedule | Trial, *parts: str) -> m.View:
    """Two schedules side by side, with their differences marked. `parts` are as for `show`."""
    pair = _as_schedule(left), _as_schedule(right)
    titles = [m.title(s._knl.name, setting(s.sizes, s.device)) for s in pair]
    return m.View(m.panel(m.columns(*dict.fromkeys(titles)), *_sections(pair, parts)))


def setting(sizes: Mapping[str, object], device: Device) -> str:
    return f"{settings(sizes)} on {device.name}".lstrip()


def _as_schedule(thing: Trial | Schedule | Kernel) -> Schedule:
    if isinstance(thing, Trial):
        if thing.schedule is None:
            raise InputError(f"{thing.label} has no schedule: {thing.reason}")
        return thing.schedule
    return thing if isinstance(thing, Schedule) else Schedule(thing)


def _part(schedules: Sequence[Schedule], part: str) -> Markup:
    """Of one schedule, or of two side by side."""
    s, *others = schedules
    if part == "launches":
        tables = [launches(each.program(), each.device, each.sizes) for each in schedules]
        return m.columns(*tables) if others else tables[0]
    if others:
        (left, language), (right, _) = (_text(each, part) for each in schedules)
        return listings.side_by_side(left, right, language)
    return _steps(s) if part == "steps" else listings.listing(*_text(s, part))


def _sections(schedules: Sequence[Schedule], parts: Sequence[str]) -> Iterator[Markup]:
    """By default all, with the code folded. A part that cannot be made says why, and leaves the others standing."""
    for part in parts:
        if part not in PARTS:
            raise InputError(unknown("part", part, PARTS))
    for part in parts or PARTS:
        try:
            content = _part(schedules, part)
        except Error as error:
            content = m.trouble(error)
        name = LANGUAGES.get(part, part.capitalize())
        yield m.folded(m.tag("b", name), content) if not parts and part in LANGUAGES else m.heading(name) + content


def _text(s: Schedule, part: str) -> tuple[str, str]:
    """A part that is code, and its language."""
    if part == "steps":
        return "\n".join(map(str, s.steps)) or "# none", "python"
    return (loop_nest(s), "python") if part == "loops" else (s.code(part), part)


def _steps(s: Schedule) -> Markup:
    """Each step unfolds into the change that it made to the code."""
    if not s.steps:
        return m.paragraph(m.faint("None yet."))
    target, items = s.device.target, []
    stages = _sources(s)
    before = next(stages)
    for step, after in zip(s.steps, stages, strict=True):
        if isinstance(before, Error) or isinstance(after, Error):
            cause = after if isinstance(after, Error) else before
            body, extent = m.paragraph(m.faint(f"There is no code to compare here: {shortened(str(cause))}")), ""
        else:
            body, extent = listings.change(before, after, target)
        items.append(m.tag("li", m.folded(m.joined([m.literal(shortened(str(step))), " ", m.faint(extent)]), body)))
        before = before if isinstance(after, Error) else after
    return m.tag("ol", *items, style="margin:.3em 0")


def _sources(s: Schedule) -> Iterator[str | Error]:
    """The code before the first step and after each, or why there is none. A Schedule keeps only the last."""
    start = Schedule(s._origin, s.sizes, s.device)
    now = s._knl.arg_dict
    untyped = [name for name, argument in start._knl.arg_dict.items() if argument.dtype is None and name in now]
    dtypes = {name: dtype_of(now[name]) for name in untyped if now[name].dtype is not None}
    stage: Schedule | Error = start.with_dtypes(dtypes)
    for step in s.steps:
        yield _source(stage)
        if isinstance(stage, Schedule) and step is not s.steps[-1]:
            try:
                with silently():
                    stage = STEPS[step.name](stage, *step.args, **dict(step.kwargs))
            except Exception as error:  # The user's own function, or what it refers to, may have changed since.
                stage = Error(f"{step.name} cannot be repeated ({error})")
    yield _source(s)


def _source(stage: Schedule | Error) -> str | Error:
    try:
        return stage if isinstance(stage, Error) else stage.program().source
    except Error as error:
        return error


def launches(program: Program, device: Device, sizes: Sizes) -> Markup:
    """What each device function asks of the device, beside what the device has."""
    compiled = {}
    if program.target == "cuda" and device.unit_groups and sizes.keys() >= set(program.size_names):
        with contextlib.suppress(DeviceError):  # NVRTC is an extra.
            compiled = {used.function: used for used in nvrtc.build(program, device, sizes).resources}
    tables = []
    for launch in program.functions:
        rows = list(_needs(program, launch, device, sizes))
        if used := compiled.get(launch.name):
            rows += [
                _share("registers of a thread", used.registers, 255),
                ("register spills", m.amount(used.spill_bytes), "", ""),
                _share("resident threads", used.resident_groups * used.threads, device.unit_items),
            ]
        tables.append(m.table([launch.name, "uses", "limit", ""], rows, right=["uses", "limit"]))
    if sizes.keys() >= set(program.size_names):
        try:
            check_limits(program, device, sizes)
        except Rejected as refusal:
            tables.append(m.trouble(f"It cannot run on {device.name}: {refusal}."))
    return m.joined(tables)


def _needs(program: Program, launch: Launch, device: Device, sizes: Sizes) -> Iterator[Sequence[object]]:
    def total(arrays: Sequence[Array]) -> int:
        formulas = [formula for array in arrays for formula in (*(array.shape or ()), *(array.strides or ()))]
        is_known = all(names(formula) <= sizes.keys() for formula in formulas)
        return sum(bytes_of(array, sizes) for array in arrays if array.shape is not None) if is_known else 0

    items = math.prod(launch.items)
    groups = [f"{evaluate(count, sizes):,}" if names(count) <= sizes.keys() else count for count in launch.groups]
    yield "work-groups", " x ".join(groups), "", ""
    shape = f" ({' x '.join(map(str, launch.items))})" if len(launch.items) > 1 else ""
    yield _share(f"items in a group{shape}", items, device.max_group_size)
    yield _share("local memory", launch.local_bytes, device.local_bytes, m.amount)
    if device.item_private_bytes is None:
        yield _share("private memory of a group", launch.private_bytes * items, device.private_bytes, m.amount)
    else:
        yield _share("private memory of an item", launch.private_bytes, device.item_private_bytes, m.amount)
    arrays = [array for array in (*program.arrays, *program.temporaries) if array.name in launch.arguments]
    if constant := total([array for array in arrays if array.is_constant]):
        yield _share("constant memory", constant, device.constant_bytes, m.amount)
    if whole := total(arrays):
        yield _share("global memory", whole, device.global_bytes, m.amount)


def _share(what: str, used: int, limit: int, spelt: Callable[[int], str] = "{:,}".format) -> Sequence[object]:
    return what, spelt(used), spelt(limit), m.meter(used / max(limit, 1), m.RED if used > limit else m.BLUE)
