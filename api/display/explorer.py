"""`explore`: a control for each parameter of a recipe, the code that they give, and its time on request."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from loopwright.backends.devices import resolve
from loopwright.common.errors import Error, InputError, Rejected
from loopwright.common.views import from_extra
from loopwright.display import markup as m
from loopwright.display.schedules import LANGUAGES, PARTS, show
from loopwright.search.driver import tune
from loopwright.search.plan import make_plan
from loopwright.search.result import Result
from loopwright.search.task import Tunable, make_task
from loopwright.search.trial import Trial
from loopwright.transforms.axis import ABSENT
from loopwright.transforms.schedule import Schedule
from loopwright.transforms.space import Space, grid_of
from loopwright.wording import keywords, shortened

_MOST_LISTED = 200


def explore(
    knl: Tunable,
    recipe: Any = None,
    space: Any = None,
    *,
    sizes: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    timeout: float | None = None,
    device: Any = None,
    store: Any = None,
) -> "Explorer":
    """Controls for a recipe's parameters, in Jupyter. The arguments are as for `tune`, with one recipe at most."""
    widgets = from_extra("ipywidgets")
    if isinstance(recipe, list | tuple):
        raise InputError("explore takes one recipe, not a list of them")
    task = make_task(knl, sizes, inputs, reference, resolve(device))
    plan = make_plan(task, recipe, space)
    if not plan.recipes:
        raise InputError(f"there is no recipe for {task.name}. Pass one, and its space.")
    options: dict[str, Any] = {"sizes": sizes, "inputs": inputs, "reference": reference, "timeout": timeout}
    function, space = plan.functions[0], plan.spaces[0]

    def measure(params: dict[str, Any]) -> Result:
        point = Space.of([params])
        return tune(knl, function, point, budget=1, device=device, store=store, progress=lambda _: None, **options)

    starts = [point.params for point in plan.starts if point.space == 0 and point.params in space]
    first = starts[0] if starts else next(iter(space), None) or space.sample(1)[0]
    return Explorer(widgets, space, first, lambda params: plan.recipes[0].schedule(task.schedule, **params), measure)


class Explorer:
    """What `explore` returns. `widget` holds it all, `controls` its controls by name, and `trials` what was timed."""

    def __init__(
        self,
        widgets: Any,
        space: Space,
        first: Mapping[str, Any],
        build: Callable[[dict[str, Any]], Schedule],
        measure: Callable[[dict[str, Any]], Result],
    ) -> None:
        self._space, self._build, self._measure = space, build, measure
        self.trials: list[Trial] = []
        axes = {axis.name: axis.values for axis in grid_of(space).axes}
        self.controls = {name: _control(widgets, name, values, first) for name, values in axes.items()}
        parts = [(LANGUAGES.get(part, part.capitalize()), part) for part in PARTS]
        self._part = widgets.ToggleButtons(options=parts, value="loops", style={"button_width": "7em"})
        self._button = widgets.Button(description="Check and time", button_style="primary")
        self._timings, self._view = widgets.HTML(), widgets.HTML(layout={"min_width": "0"})
        lines = [*self.controls.values()], [self._part, self._button]
        rows = [widgets.HBox(line, layout={"flex_flow": "row wrap"}) for line in lines]
        self.widget = widgets.VBox([*rows, self._timings, self._view])
        for control in (*self.controls.values(), self._part):
            control.observe(lambda _: self._redraw(), "value")
        self._button.on_click(lambda _: self.time())
        self._redraw()

    @property
    def params(self) -> dict[str, Any]:
        """As the controls stand."""
        values = {name: control.value for name, control in self.controls.items()}
        return {name: value for name, value in values.items() if value is not ABSENT}

    @property
    def schedule(self) -> Schedule:
        if self.params not in self._space:
            raise Rejected("this point is not in the space")
        return self._build(self.params)

    def time(self) -> None:
        """What the button does: build, check and time this point in workers, as a search would."""
        note = None
        self._button.disabled = True
        self._timings.value = self._history(m.paragraph(m.faint("Building, checking and timing...")))
        try:
            result = self._measure(self.params)
            self.trials += [trial for trial in result.trials if trial.status == "ok"]
            if result.baseline.status == "ok":
                note = m.paragraph(m.faint(f"Untransformed, it takes {m.duration(result.baseline.seconds)}."))
        except Exception as error:
            note = _explained(error)
        finally:
            self._timings.value, self._button.disabled = self._history(note), False

    def _redraw(self) -> None:
        try:
            self._view.value, self._button.disabled = show(self.schedule, self._part.value).html, False
        except Exception as error:  # Jupyter would hide an error in a widget's handler in its log.
            self._view.value, self._button.disabled = str(m.panel(_explained(error))), True

    def _history(self, note: Markup | None) -> str:
        rows = [
            (m.duration(trial.seconds), f"{trial.spread:.1%}", m.literal(shortened(trial.label)))
            for trial in self.trials
        ]
        table = m.table(["time", "spread", "candidate"], rows, right=["time", "spread"]) if rows else None
        return str(m.panel(table, note))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Where widgets cannot run, as on a code host, the first view stands in."""
        listed = keywords(self.params)
        still = m.panel(m.paragraph(m.faint("In a running notebook, controls set these: "), m.literal(listed)))
        bundle = {"text/html": str(still) + self._view.value, "text/plain": f"<Explorer at {listed}>"}
        return {**self.widget._repr_mimebundle_(**options), **bundle}


def _control(widgets: Any, name: str, values: Sequence[Any], first: Mapping[str, Any]) -> Any:
    look = {"description": name, "style": {"description_width": "initial"}}
    start = first.get(name, ABSENT)
    if isinstance(values, range) and len(values) > _MOST_LISTED:
        low, high = sorted((values[0], values[-1]))
        return widgets.BoundedIntText(start, min=low, max=high, step=abs(values.step), **look)
    options = [("default" if value is ABSENT else repr(value), value) for value in values]
    index = next(at for at, value in enumerate(values) if repr(value) == repr(start))
    return widgets.Dropdown(
        options=options, index=index, layout={"width": "auto", "margin": "2px 12px 2px 2px"}, **look
    )


def _explained(error: Exception) -> Markup:
    if isinstance(error, Error):
        return m.trouble(f"Rejected: {error}" if isinstance(error, Rejected) else error)
    return m.tag("pre", "".join(traceback.format_exception(error, limit=-1)), style=f"color:{m.RED}")
