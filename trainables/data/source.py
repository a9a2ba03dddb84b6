"""What every dataset format has in common: its settings in the sweep file, and the listing that it reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field

from trainables.data.preprocessing import Preprocessing
from trainables.data.samples import Samples
from trainables.settings import Settings

MOST_CLASSES = 256
LONGEST_SIDE = 2048

Side = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
Size = Annotated[
    tuple[Side, Side], BeforeValidator(lambda size: size if isinstance(size, list | tuple) else (size, size))
]


@dataclass(frozen=True)
class Listing:
    """A source's labels, and the means to read its images later."""

    samples: Samples
    classes: list[str]
    read_images: Callable[[], Iterator[tuple[str, np.ndarray]]]  # digest and pixels, in the order of `samples`
    stamp: str  # cheap to get, and different whenever the images may have changed
    own_size: tuple[int, int]
    warnings: list[str] = field(default_factory=list)


class Source(Settings):
    """One entry under `datasets:`."""

    description: ClassVar[str]
    size: Size | None = None  # height, width

    def read(self, folder: Path) -> Listing:
        """Read the labels. Relative paths start at `folder`."""
        raise NotImplementedError

    def preprocessing(self, listing: Listing) -> Preprocessing:
        return Preprocessing(*(self.size or listing.own_size))
