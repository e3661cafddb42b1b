"""Short epochs in a row, with no wait between them, where nothing needs the state at their ends."""

import numpy as np

from fnn.train.feeding import stretches, tallies
from fnn.train.feeding.cursor import Cursor
from fnn.train.feeding.feed import Feed
from fnn.train.loop.divergence import Watch
from fnn.train.loop.plan import Job, Plan
from fnn.train.loop.resumption.current import Current
from fnn.train.reporting import history as histories
from fnn.train.reporting.rates import rate_columns


class Sprinter:
    """It dispatches what the loop would, so the state and the rows get the same bits."""

    def __init__(self, job: Job, plan: Plan, current: Current, feed: Feed, saved: bool) -> None:
        self._plan, self._current, self._feed = plan, current, feed
        watched = saved or job.validation or plan.callbacks or plan.row_every
        self._possible = not (watched or job.donate or rate_columns(current.state))

    def sprint(self, watch: Watch) -> int:
        """Take whole passes if that can be done now, and return how many."""
        current, position = self._current, self._current.position
        if not self._possible or position.cursor.batch:
            return 0
        epochs, steps = self._plan.epochs - position.whole_epochs, self._plan.steps_left(position)
        if (count := self._feed.quick_passes(current.state, epochs, steps)) < 2:
            return 0
        carry, passes = self._feed.dispatch_passes(current.spare_state(), count)
        rows: list[dict[str, float]] = []
        step, running = position.step, position.totals
        for epoch, (names, totals, parts) in enumerate(passes, position.epoch):
            self._possible &= bool(np.isfinite(totals).all())
            step, running = step + len(totals), stretches.add(running, names, totals)
            metrics = stretches.means(stretches.add({}, names, totals))
            metrics |= tallies.values(tallies.add({}, parts))
            rows.append({"epoch": epoch, "step": step, **metrics})
        self._possible = self._possible and watch.is_sound(carry)
        if not self._possible:  # the loop takes these steps again, and looks at each
            return 0
        cursor = Cursor(position.cursor.epoch + count)
        self._feed.start(cursor)
        after = position.replace(step=step, cursor=cursor, totals=running)
        histories.append(position.history, *rows)
        current.commit(carry, after)
        return count
