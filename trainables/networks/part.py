"""The images of a batch that one of a trial's workers handles."""

from typing import NamedTuple


class Part(NamedTuple):
    """The items from `start` up to `stop`, out of `total`."""

    start: int
    stop: int
    total: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.total
