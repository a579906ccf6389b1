"""What `autotuned` logs, since its user gets no result to look at."""

import logging
from collections.abc import Sequence

from loopwright.search.measurer import Measurer
from loopwright.search.task import Task
from loopwright.search.trial import Trial

LOG = logging.getLogger("loopwright")


def log_winner(task: Task, winner: Trial, measurer: Measurer, notes: Sequence[str]) -> None:
    """What the checks could not reach is a warning, which shows even where logging was never set up."""
    if not task.is_for_call:
        return
    origin = "with no search" if task.is_first_plan else "as the winner"
    LOG.info("%s: %s takes %.3g ms, %s.", task.name, winner.label, 1e3 * winner.seconds, origin)
    LOG.info("%s: It was checked against %s.", task.name, measurer.checked_against)
    unreached = measurer.notes
    for note in dict.fromkeys([*unreached, *notes]):
        LOG.log(logging.WARNING if note in unreached else logging.INFO, "%s: %s", task.name, note)
