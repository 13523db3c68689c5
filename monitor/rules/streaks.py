"""Counting the steps on which a condition holds."""

from dataclasses import dataclass


@dataclass(slots=True)
class Streak:
    """Steps on which a condition held, with few enough clean ones between them to count as one episode."""

    onset_step: int
    onset_row: int
    last_step: int
    hits: int = 1
    in_a_row: int = 1
    clean: int = 0

    def hit(self, step: int) -> None:
        if step != self.last_step or self.clean:
            # A clean sample earlier in this same step does not break the row.
            unbroken = self.clean <= (step == self.last_step)
            self.hits, self.in_a_row = self.hits + 1, self.in_a_row + 1 if unbroken else 1
        self.last_step, self.clean = step, 0

    def miss(self, step: int) -> None:
        if step != self.last_step:
            self.last_step, self.clean = step, self.clean + 1
