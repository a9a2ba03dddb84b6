"""The interface between a dataset format and the rest of ordsweep.

A *source* is one entry under `datasets:` in a sweep file. Its labels are checked before any image is needed:

1. `Source.read_rows` returns a `Row` for each file, with its grade as text. This is all that a format has to do.
2. `reading.read_source` puts the grades on a scale, checks the rows, joins them into cases, and returns a `Listing`.
3. `Listing.find_images` locates the images without opening them, and returns `FoundImages`.
4. `packing.pack` opens and preprocesses each image, and saves the packed dataset.

To add a format, subclass `Source` in `formats/`, or `FileSource`, which has an example. Give it a `description`, a
field `format: Literal["its_name"]` and a field for each further key, and add it to `FORMATS` in `formats/builtin.py`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, PrivateAttr, SerializeAsAny, model_validator

from analysis.errors import InputError, abbreviate_list
from analysis.tables.patients import plain_spelling
from analysis.tables.scale import Grading, Scale
from trainables.data.files.path_resolver import PathResolver
from trainables.data.preprocessing import MAX_CASE_BYTES, Fundus, Plane, Preprocessing, Resize
from trainables.data.ratings import Raters, Rating, Ratings
from trainables.data.samples import Samples
from trainables.settings import Fingerprint, Settings

MAX_IMAGES = 2_000_000  # the files of one source
# A whole case is in memory when it is trained on or graded.
MAX_IMAGES_IN_CASE = 200_000
MAX_SIDE = 2048
MAX_REASONS = 12
DEFAULT_SIZE = (128, 128)
PREPROCESSING_KEYS = ("size", "resize", "fundus", "bits", "window", "spacing", "plane", "features")

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
# A size is (height, width). A single number stands for a square.
_SQUARE = BeforeValidator(lambda size: size if isinstance(size, list | tuple) else (size, size))
Size = Annotated[tuple[Side, Side], _SQUARE]
Millimetres = Annotated[float, Field(gt=0)]
FileKind = Literal["picture", "volume", "features"]
Content = bytes | np.ndarray | list[bytes]  # a file's bytes, an array of pixels or voxels, or a DICOM series' files


def why_too_large(n_images: int, settings: Preprocessing) -> str | None:
    """Say, in words that follow a case's name, how a case of this many images is past the limits."""
    n_bytes = n_images * settings.image_bytes
    if n_images <= MAX_IMAGES_IN_CASE and n_bytes <= MAX_CASE_BYTES:
        return None
    return (
        f"has {n_images:,} images, which take {n_bytes / 2**30:.1f} GiB. The limit for one case is "
        f"{MAX_IMAGES_IN_CASE:,} images and {MAX_CASE_BYTES // 2**30} GiB."
    )


class Dropped(NamedTuple):
    """A row or a file that cannot be part of the dataset, and the reason why."""

    where: str  # its location for messages, such as "labels.csv, row 7"
    reason: str


def by_file(dropped: list[Dropped], samples: Samples) -> list[Dropped]:
    """Put the files of each of these cases in its place, so that all of a source's exclusions count the same thing."""
    if not samples.files:
        return dropped
    files_of = dict(zip(samples.ids, samples.files, strict=True))
    return [Dropped(file, re.sub("^it ", "its case ", reason)) for case, reason in dropped for file in files_of[case]]


def count_reasons(dropped: list[Dropped]) -> dict[str, int]:
    """Count the rows for each reason, the most common first. The rarest are added up, since some name one file each."""
    counts = Counter(reason for _, reason in dropped).most_common()
    others = sum(count for _, count in counts[MAX_REASONS:])
    return dict(counts[:MAX_REASONS]) | ({"other reasons, which `ordsweep data` lists": others} if others else {})


class ImageToRead(NamedTuple):
    """One file that has been located but not yet opened.

    `read()` returns the image's digest and its content, or raises `UnreadableImage`. The digest is a text that
    identifies the content: it goes into the fingerprint, and images with equal digests must have equal pixels.
    """

    where: str  # the location of its row for messages, such as "labels.csv, row 7"
    name: str  # the name of its file, for messages
    read: Callable[[], tuple[str, Content]]


@dataclass(frozen=True)
class FoundImages:
    """The images of a listing, located but not yet opened.

    `iterate()` yields one item for each file of the listing's samples, case after case. It yields `Dropped` for the
    images in `missing`.

    `stamp` decides whether an earlier packed dataset can be reused. It must be quick to compute, and must change
    whenever any image may have changed.
    """

    iterate: Callable[[], Iterator[ImageToRead | Dropped]]
    stamp: str
    missing: list[Dropped] = field(default_factory=list)  # absent or empty files, which `skip_unreadable` can drop
    problems: list[str] = field(default_factory=list)  # errors that stop the packing, such as an ambiguous file name
    total_bytes: int = 0  # the size of all the image files together
    remote: bool = False  # whether the images are read over a network


class Row(NamedTuple):
    """What a source says about one image.

    Set `group` in every row or in none, and likewise `case`, `part` and `fold`. An empty `group` or `case` is an error,
    and so is an empty `fold` outside the official test part.

    The image's id is made from `image`, unless `id` is set. Set it if the path differs between copies of the dataset,
    because the ids decide the splits and the fingerprint.
    """

    where: str  # its location for messages, such as "labels.csv, row 7"; different in every row
    image: str  # a path inside the folder of images, perhaps without its extension
    grade: str  # as the source writes it
    group: str | None = None  # the patient or person
    part: str | None = None  # its part in the official split, which should be one of PARTS
    id: str | None = None
    fold: str | None = None  # the name of its fold, if the dataset has its own
    folder: str = ""  # the path of the folder that holds the image, if the dataset has several
    template: str = ""  # how a table's columns make `image`, such as "{id}*". If it has a *, that is a wildcard.
    attributes: tuple[str, ...] = ()  # the values of `Rows.attributes`
    variables: tuple[str, ...] = ()  # the cells of `Source.variables`, in which a number has a decimal point
    problem: str | None = None  # what is wrong with the row, if the format has already noticed something
    why_ungraded: str | None = None  # why `grade` is empty, if the format can say more than that
    case: str | None = None  # the name of the case that it is part of, if several files may share one grade
    table: str = ""  # the path of its table, if the dataset lists several
    ratings: tuple[Rating, ...] = ()  # what single raters said, if there are `Rows.raters`

    @property
    def all_grades(self) -> list[str]:
        return [self.grade, *(rating.grade for rating in self.ratings)]


@dataclass(frozen=True)
class Rows:
    """What a format has read, before anything is checked."""

    rows: list[Row]
    find_images: Callable[[list[Row]], FoundImages]  # It is given the rows that are kept, in the order of the samples.
    origin: str  # where the grades are, for messages
    default_size: tuple[int, ...] = DEFAULT_SIZE  # Three numbers mean that the files are volumes.
    keeps_order: bool = False  # Otherwise the rows are sorted by id, so that their order affects nothing.
    dropped: list[Dropped] = field(default_factory=list)  # the files that make no row
    attributes: Sequence[str] = ()
    keys_for_parts: str | None = None  # the keys that would keep the parts which the data names, but the rows lack
    error_if_ungrouped: str | None = None  # The data seems to name patients, so it is refused unless it gets groups.
    raters: Raters | None = None


class OtherClasses(InputError):
    """Some grades are not on the scale that they were to be put on."""

    def __init__(self, grades: list[str], classes: list[str]) -> None:
        super().__init__(
            f"there is no class {abbreviate_list(map(repr, grades))}. The classes are {abbreviate_list(classes, 40)}."
        )
        self.grades = grades


@dataclass(frozen=True)
class Listing:
    """A source's labels, and a function that locates its images later.

    An error in a single row goes into `problems` instead of being raised. The user then sees the errors of all rows and
    all images in one message.
    """

    samples: Samples
    scale: Scale
    find_images: Callable[[], FoundImages]
    default_size: tuple[int, ...]  # what to use if the sweep file gives no `size`
    dropped: list[Dropped]  # rows that are left out without an error
    problems: list[str]
    # Further facts about each image, such as its patient's sex, by their name and then by the image's id. They are not
    # in `samples`, so that they stay out of the fingerprint.
    attributes: dict[str, dict[str, str]]
    keys_for_parts: str | None  # as in `Rows`
    # If patients were read from DICOM tags, this gives the tag's value for each group. It must never be shown or saved.
    # A value that all files share is here too, although it makes no groups.
    secret_names: dict[str, str] = field(default_factory=dict, repr=False)
    names_cases: bool = False  # whether the samples' ids are the names of cases, and not of files
    feature_width: int | None = None  # the number of features for each tile, if the files hold features
    extractor: str | None = None  # that of the first file. A packed dataset has that of any file.
    excluded_numbers: list[int] = field(default_factory=list)  # all that the source excludes, as `exclude_numbers`
    variables: dict[str, dict[str, str]] = field(default_factory=dict)  # `Source.variables`, laid out like `attributes`
    ratings: Ratings | None = None  # Like the attributes, these stay out of the fingerprint.

    @property
    def classes(self) -> list[str]:
        return self.scale.classes

    @property
    def case_names(self) -> list[str]:
        return self.samples.ids if self.names_cases else []

    def with_classes(self, classes: list[str]) -> "Listing":
        """Return the listing with the rank that each image's class has among these, or raise `OtherClasses`."""
        scale = Scale.named(classes)
        ranks = scale.ranks(self.classes)
        in_use = np.union1d(self.samples.labels, self.ratings.of(self.samples.ids) if self.ratings else [])
        if others := [name for rank, name in enumerate(self.classes) if ranks[rank] < 0 and rank in in_use]:
            raise OtherClasses(others, classes)
        samples = replace(self.samples, labels=ranks[self.samples.labels], n_classes=len(classes))
        return replace(self, samples=samples, scale=scale, ratings=self.ratings and self.ratings.renumbered(ranks))

    def spellings(self) -> dict[str, tuple[str, ...]]:
        """Return the plain spelling of each group's real name, by which another source's patients can be compared."""
        return {group: plain_spelling(self.secret_names.get(group, group)) for group in set(self.samples.groups or ())}


class Source(Settings):
    """One entry under `datasets:` in a sweep file. Each format is a subclass, and takes these keys besides its own."""

    description: ClassVar[str]  # the line that `ordsweep list` shows for the format
    fixed_classes: ClassVar[Sequence[str]] = ()  # the classes, lowest first, of a format whose grades always name them
    # This is (height, width), or (depth, height, width), which means that the files are volumes.
    size: Annotated[tuple[Side, ...], Field(min_length=2, max_length=3), _SQUARE] | None = None
    spacing: tuple[Millimetres, Millimetres, Millimetres] | None = None  # between a volume's slices, rows and columns
    plane: Plane | None = None  # that of a volume's slices
    features: bool = False  # whether the files hold features that another program computed
    case_label: Literal["max"] | None = None  # Without it, the images of a case must have the same grade.
    resize: Resize | None = None  # None pads too, but stays out of the fingerprint if no image needs it
    fundus: Fundus = "none"
    bits: int | None = Field(default=None, ge=8, le=16)
    window: tuple[float, Annotated[float, Field(ge=1)]] | None = None  # the centre and width for DICOM and volumes
    skip_unreadable: bool = False
    duplicates: Literal["keep", "drop"] = "keep"  # what to do with images that have the same pixels
    exclude: list[str] = Field(default_factory=list)
    # This excludes images without naming them. They are counted from 0, in the order of their names.
    exclude_numbers: list[Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    fingerprint: Fingerprint | None = None  # Data with any other is refused.
    column_fingerprints: dict[str, Fingerprint] = Field(default_factory=dict)  # the same for what lies outside it
    how_to_get: str | None = None  # the advice to give somebody who has the sweep file, but not the data
    same_patients: bool | None = None  # for an external set: whether a name means the same patient as in its dataset
    external: dict[str, SerializeAsAny["Source"]] = Field(default_factory=dict)  # test sets; see external.py
    _variables: tuple[str, ...] = PrivateAttr(default=())

    @model_validator(mode="after")
    def _check_kind_of_files(self) -> Self:
        given = [key for key in PREPROCESSING_KEYS if getattr(self, key) not in (None, False, "none")]
        if self.features and (for_pixels := [f"`{key}`" for key in given if key != "features"]):
            raise ValueError(f"features are used as they are. Remove {' and '.join(for_pixels)}")
        if self.file_kind == "volume" and (for_pictures := [f"`{key}`" for key in given if key in ("fundus", "bits")]):
            raise ValueError(f"three numbers in `size` mean volumes. Remove {' and '.join(for_pictures)}")
        if self.file_kind != "volume" and (for_volumes := [key for key in given if key in ("spacing", "plane")]):
            raise ValueError(f"`{for_volumes[0]}` is for volumes, and needs `size: [depth, height, width]`")
        return self

    @property
    def file_kind(self) -> FileKind:
        """The kind of file to look for. Arrays and drawings may also be volumes by their `Rows.default_size`."""
        return "features" if self.features else "volume" if len(self.size or ()) == 3 else "picture"

    @property
    def variables(self) -> tuple[str, ...]:
        """The further columns to read. A sweep file names them in its architectures, and not here."""
        return self._variables

    def with_variables(self, names: Iterable[str]) -> Self:
        source = self.model_copy()
        source._variables = tuple(names)
        return source

    @property
    def grading(self) -> Grading:
        return Grading([[name] for name in self.fixed_classes])

    def read_rows(self, resolver: PathResolver) -> Rows:
        """Read the labels without opening any image, or raise `InputError` if the source as a whole cannot be used.

        Open every path from the sweep file through `resolver`, which handles relative paths, zip archives and S3.
        """
        raise NotImplementedError

    def preprocessing(self, listing: Listing) -> Preprocessing:
        """Return how this source's images are prepared, and how a model that is trained on them prepares others."""
        if self.features:
            return Preprocessing(1, 1, features=listing.feature_width, extractor=listing.extractor)
        *depth, height, width = self.size or listing.default_size
        resize, deep_colour = self.resize or "pad", (self.bits or 16) < 16
        flat = Preprocessing(height, width, resize, self.fundus, self.bits, self.window, deep_colour, exact_levels=True)
        return replace(flat, depth=depth[0], spacing=self.spacing, plane=self.plane) if depth else flat
