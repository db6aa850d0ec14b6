"""Telling a run that has diverged from one that skips an update now and then."""

from oribi.errors import RunFailed
from oribi.runtime.learning.metrics import COUNT, FINITE
from oribi.runtime.learning.state import LearnerState

MOST_SKIPPED_IN_A_ROW = 20


class Health:
    """An update can be finite and still ruin the weights, which only the next one shows.

    So weights count as healthy once a finite gradient has been taken at them.
    """

    def __init__(self, skipped: int = 0) -> None:
        self.skipped = skipped
        self._skipped_in_a_row = 0
        self._healthy: LearnerState | None = None

    @property
    def in_doubt(self) -> bool:
        """Whether the latest update was not finite."""
        return self._skipped_in_a_row > 0

    def add(self, updates: list[dict[str, float]], tested: LearnerState) -> None:
        """Takes the metrics of one batch's updates, the first of which took its gradient at `tested`."""
        if updates[0][FINITE] and updates[0][COUNT]:
            self._healthy = tested
        for update in updates:
            if not update[FINITE]:
                self.skipped += 1
                self._skipped_in_a_row += 1
            elif update[COUNT]:
                self._skipped_in_a_row = 0
        if self._skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise RunFailed(
                f"{MOST_SKIPPED_IN_A_ROW} updates in a row were not finite. The run keeps its last healthy weights, "
                "and can resume with a lower learning_rate. If that does not help, set normalize_rewards, or look "
                "for NaN in the network with jit=False."
            )

    def worth_keeping(self, state: LearnerState) -> LearnerState:
        """The state as it is or, while it is in doubt, with the last healthy weights."""
        if not self.in_doubt or self._healthy is None:
            return state
        return state._replace(params=self._healthy.params, agent=self._healthy.agent)
