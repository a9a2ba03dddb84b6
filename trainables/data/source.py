"""What every dataset format has in common: its settings in the sweep file, and the listing that it reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from trainables.data.files.path_resolver import PathResolver
from trainables.data.preprocessing import Fundus, Preprocessing, Resize
from trainables.data.samples import Samples
from trainables.settings import Settings

MOST_IMAGES = 2_000_000
LONGEST_SIDE = 2048
DEFAULT_SIZE = (128, 128)

Side = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
Size = Annotated[
    tuple[Side, Side], BeforeValidator(lambda size: size if isinstance(size, list | tuple) else (size, size))
]


class Dropped(NamedTuple):
    where: str
    reason: str


class ImageToRead(NamedTuple):
    where: str  # how to name its row to the user
    name: str
    read: Callable[[], tuple[str, bytes | np.ndarray]]  # its digest and content; may raise UnreadableImage

    @classmethod
    def in_memory(cls, name: str, digest: str, pixels: np.ndarray) -> "ImageToRead":
        return cls(name, name, lambda: (digest, pixels))


@dataclass(frozen=True)
class Images:
    """A listing's images, found but not yet opened."""

    each: Callable[[], Iterator[ImageToRead | Dropped]]  # in the order of the samples
    stamp: str  # cheap to get, and different whenever any of them may have changed
    missing: list[Dropped] = field(default_factory=list)  # already known to be unreadable
    problems: list[str] = field(default_factory=list)
    total_bytes: int = 0
    remote: bool = False


@dataclass(frozen=True)
class Listing:
    """A source's labels, and the means to find its images later."""

    samples: Samples
    classes: list[str]
    find_images: Callable[[], Images]
    own_size: tuple[int, int] = DEFAULT_SIZE
    dropped: list[Dropped] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of single rows; kept to be listed with those of the images


class Source(Settings):
    """One entry under `datasets:`."""

    description: ClassVar[str]
    size: Size | None = None  # height, width
    resize: Resize = "crop"
    fundus: Fundus = "none"
    bits: int = Field(default=16, ge=8, le=16)
    skip_unreadable: bool = False

    def read(self, resolver: PathResolver) -> Listing:
        """Read the labels, and open no image."""
        raise NotImplementedError

    def preprocessing(self, listing: Listing) -> Preprocessing:
        return Preprocessing(*(self.size or listing.own_size), self.resize, self.fundus, self.bits)
