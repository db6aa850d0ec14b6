"""Telling a run that has diverged from one that skips an update now and then.

An update can be finite and still ruin the weights, which only the next one shows. So weights count as healthy once a
finite gradient has been taken at them.
"""

import dataclasses

from oribi.errors import RunFailed
from oribi.runtime.learning.metrics import COUNT, FINITE

MOST_SKIPPED_IN_A_ROW = 20


@dataclasses.dataclass
class Health:
    """Counts of the updates that were not finite."""

    skipped: int = 0
    skipped_in_a_row: int = 0

    @property
    def in_doubt(self) -> bool:
        """Whether the latest update was not finite."""
        return self.skipped_in_a_row > 0

    def add(self, update: dict[str, float]) -> None:
        """Takes the metrics of one update."""
        if not update[FINITE]:
            self.skipped += 1
            self.skipped_in_a_row += 1
        elif update[COUNT]:
            self.skipped_in_a_row = 0

    def check(self) -> None:
        """Raises if the run has diverged."""
        if self.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise RunFailed(
                f"{MOST_SKIPPED_IN_A_ROW} updates in a row were not finite. The run keeps its last healthy weights, "
                "and can resume with a lower learning_rate. If that does not help, set normalize_rewards, or look "
                "for NaN in the network with jit=False."
            )
