"""What `common.views` calls."""

from markupsafe import Markup

from loopwright.common.errors import InputError
from loopwright.display import choices, results, schedules
from loopwright.display.live import progress_bar as progress_bar
from loopwright.search.dispatch.dispatcher import Dispatcher
from loopwright.search.result import Result
from loopwright.transforms.schedule import Schedule


def html(thing: object) -> Markup:
    if isinstance(thing, Result):
        return results.overview(thing)
    if isinstance(thing, Dispatcher):
        return choices.overview(thing)
    if isinstance(thing, Schedule):
        return Markup(schedules.show(thing).html)
    raise InputError(f"a {type(thing).__name__} has no view. A Result, a Schedule and a Dispatcher each have one.")
