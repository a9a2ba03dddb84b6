"""The interface between a dataset format and the rest of ordsweep.

A *source* is one entry under `datasets:` in a sweep file. It is read in three steps, so that its labels can be checked
before any image is needed:

1. `Source.read` reads the labels and returns a `Listing`.
2. `Listing.find_images` locates the images without opening them, and returns `FoundImages`.
3. `packing.pack` opens and preprocesses each image, and saves the packed dataset.

To add a format:

1. Subclass `Source` in a new file in `formats/`. Give it a `description`, a field `format: Literal["its_name"]`, and a
   field for each further key that it takes in the sweep file.
2. Write its `read`. If each image is a file, subclass `FileSource`, which does most of the work and has an example.
   If the images are arrays, build the `Listing` yourself, as `formats/synthetic.py` does.
3. Add the class to `FORMATS` in `formats/builtin.py`, and describe it in `docs/datasets.md`.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, SerializeAsAny

from analysis.tables.patients import plain_spelling
from trainables.data.files.path_resolver import PathResolver
from trainables.data.preprocessing import Fundus, Preprocessing, Resize
from trainables.data.samples import Samples
from trainables.settings import Settings

MAX_IMAGES = 2_000_000
MAX_SIDE = 2048
MAX_REASONS = 12
DEFAULT_SIZE = (128, 128)
PREPROCESSING_KEYS = ("size", "resize", "fundus", "bits", "window")

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
# A size is (height, width). A single number stands for a square.
Size = Annotated[
    tuple[Side, Side], BeforeValidator(lambda size: size if isinstance(size, list | tuple) else (size, size))
]


class Dropped(NamedTuple):
    """A row or a file that cannot be part of the dataset, and the reason why."""

    where: str  # its location for messages, such as "labels.csv, row 7"
    reason: str


def count_reasons(dropped: list[Dropped]) -> dict[str, int]:
    """Count the rows for each reason, the most common first. The rarest are added up, since some name one file each."""
    counts = Counter(reason for _, reason in dropped).most_common()
    others = sum(count for _, count in counts[MAX_REASONS:])
    return dict(counts[:MAX_REASONS]) | ({"other reasons, which `ordsweep data` lists": others} if others else {})


class ImageToRead(NamedTuple):
    """One image that has been located but not yet opened.

    `read()` returns the image's digest and its content, or raises `UnreadableImage`. The content is the bytes of an
    image file, or an array of uint8 pixels. The digest is a text that identifies the content: it goes into the
    fingerprint, and images with equal digests must have equal pixels.
    """

    where: str  # the location of its row for messages, such as "labels.csv, row 7"
    name: str  # the name of its file, for messages
    read: Callable[[], tuple[str, bytes | np.ndarray]]

    @classmethod
    def in_memory(cls, name: str, digest: str, pixels: np.ndarray) -> "ImageToRead":
        """Wrap an image whose pixels are already loaded."""
        return cls(name, name, lambda: (digest, pixels))


@dataclass(frozen=True)
class FoundImages:
    """The images of a listing, located but not yet opened.

    `iterate()` yields one item for each of the listing's samples, in the same order. It yields `Dropped` for the images
    in `missing`.

    `stamp` decides whether an earlier packed dataset can be reused. It must be quick to compute, and must change
    whenever any image may have changed.
    """

    iterate: Callable[[], Iterator[ImageToRead | Dropped]]
    stamp: str
    missing: list[Dropped] = field(default_factory=list)  # absent or empty files, which `skip_unreadable` can drop
    problems: list[str] = field(default_factory=list)  # errors that stop the packing, such as an ambiguous file name
    total_bytes: int = 0  # the size of all the image files together
    remote: bool = False  # whether the images are read over a network


@dataclass(frozen=True)
class Listing:
    """A source's labels, and a function that locates its images later.

    An error in a single row goes into `problems` instead of being raised. The user then sees the errors of all rows and
    all images in one message.
    """

    samples: Samples
    classes: list[str]  # the names of the classes, lowest first
    find_images: Callable[[], FoundImages]
    default_size: tuple[int, int] = DEFAULT_SIZE  # the height and width to use if the sweep file gives no `size`
    dropped: list[Dropped] = field(default_factory=list)  # rows that are left out without an error
    problems: list[str] = field(default_factory=list)
    # Further facts about each image, such as its patient's sex, by their name and then by the image's id. They are not
    # in `samples`, so that they stay out of the fingerprint.
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)
    # If patients were read from DICOM tags, this gives the tag's value for each group. It must never be shown or saved.
    # A value that all files share is here too, although it makes no groups.
    secret_names: dict[str, str] = field(default_factory=dict, repr=False)
    keys_for_parts: str | None = None  # the keys that would keep the parts which the data names, but `samples` lacks

    def spellings(self) -> dict[str, tuple[str, ...]]:
        """Return the plain spelling of each group's real name, by which another source's patients can be compared."""
        return {group: plain_spelling(self.secret_names.get(group, group)) for group in set(self.samples.groups or ())}


class Source(Settings):
    """One entry under `datasets:` in a sweep file. Each format is a subclass, and takes these keys besides its own."""

    description: ClassVar[str]  # the line that `ordsweep list` shows for the format
    size: Size | None = None  # height, width
    resize: Resize | None = None  # None pads too, but stays out of the fingerprint if no image needs it
    fundus: Fundus = "none"
    bits: int | None = Field(default=None, ge=8, le=16)
    window: tuple[float, Annotated[float, Field(ge=1)]] | None = None  # the centre and width for DICOM files
    skip_unreadable: bool = False
    duplicates: Literal["keep", "drop"] = "keep"  # what to do with images that have the same pixels
    how_to_get: str | None = None  # the advice to give somebody who has the sweep file, but not the data
    same_patients: bool | None = None  # for an external set: whether a name means the same patient as in its dataset
    external: dict[str, SerializeAsAny["Source"]] = Field(default_factory=dict)  # test sets; see external.py

    def read(self, resolver: PathResolver) -> Listing:
        """Read the labels without opening any image, or raise `InputError` if the source as a whole cannot be used.

        Open every path from the sweep file through `resolver`, which handles relative paths, zip archives and S3.
        """
        raise NotImplementedError

    def preprocessing(self, listing: Listing) -> Preprocessing:
        """Return how this source's images are prepared, and how a model that is trained on them prepares others."""
        height, width = self.size or listing.default_size
        resize, deep_colour = self.resize or "pad", (self.bits or 16) < 16
        return Preprocessing(height, width, resize, self.fundus, self.bits, self.window, deep_colour, exact_levels=True)
