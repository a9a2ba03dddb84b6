"""Open the files of a source, case by case. A file is a picture, a volume, or the features of a slide's tiles."""

import hashlib
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from analysis.errors import InputError, problem_at, problem_of, quoted, raise_if_problems
from trainables.data import preprocessing, volumes
from trainables.data.feature_files import OtherFeatures, open_features, require_like
from trainables.data.preprocessing import Effects, Preprocessing, UnknownDepth, UnreadableImage, decode, fit
from trainables.data.samples import Hashes, Samples
from trainables.data.source import Content, Dropped, FoundImages, ImageToRead

ROWS_HASHED_AT_ONCE = 64
EXTRA_THREADS_FOR_REMOTE_IMAGES = 16
LARGE_FILES_AT_ONCE = 4  # A volume or a slide's features may take a gigabyte while it is being read.


class OpenedFile(NamedTuple):
    hashes: Hashes
    images: np.ndarray | None  # n x `Preprocessing.image_shape`; None with `model_code`
    content: Any  # what to hand to the model; only with `model_code`
    effects: Effects
    share_cut: float = 0.0  # how much of a volume `spacing` cut away
    extractor: str | None = None  # as in `Preprocessing`


class Unreadable(NamedTuple):
    where: str
    reason: str
    highest: int | None = None  # the highest value of a whole 16-bit file, if all that it lacks is the setting `bits`


ModelCode = Mapping[str, Any] | None
FindOpened = Callable[[str], OpenedFile | None]  # It is given a digest, and spares the decoding of a known file.


def open_cases(
    samples: Samples,
    images: FoundImages,
    settings: Preprocessing,
    model_code: ModelCode = None,
    find: FindOpened | None = None,
) -> Iterator[Iterator[OpenedFile | Unreadable]]:
    """Yield the files of each case in turn. Go through all of one case's files before asking for the next case.

    `model_code` is for a caller that hands the files to a model, which prepares them with these modules of its own.
    """
    files = open_files(images, settings, model_code, find)
    first_with_effect: dict[str, str] = {}
    first_with_extractor: dict[str, str] = {}

    def files_of(case: str, count: int) -> Iterator[OpenedFile | Unreadable]:
        for file in islice(files, count):
            if isinstance(file, OpenedFile):
                for effect in file.effects:
                    first_with_effect.setdefault(effect, quoted(case))
                if file.extractor:
                    first_with_extractor.setdefault(file.extractor, quoted(case))
                _require_one_kind(first_with_effect, list(first_with_extractor.values()))
            yield file

    return map(files_of, samples.ids, map(len, samples.files) if samples.files else repeat(1))


def _require_one_kind(case_with: dict[str, str], case_of_each_extractor: list[str]) -> None:
    """Refuse files whose numbers mean different things, although each alone can be read."""
    if len(case_of_each_extractor) > 1:
        cases = " and ".join(dict.fromkeys(case_of_each_extractor))
        raise InputError(f"the files of {cases} name different extractors. All files must come from one network.")
    if "mask" in case_with and "scan" in case_with:
        raise InputError(
            f"some volumes are scans, and others hold only a few values, as masks do: look at {case_with['scan']} and "
            f"{case_with['mask']}. Leave the masks out, as with `exclude: ['*_mask*']`."
        )
    if "ct_window" in case_with and "own_range" in case_with:
        raise InputError(
            f"some volumes look like CT, since they hold air, and others do not: compare {case_with['ct_window']} with "
            f"{case_with['own_range']}. Set `window: [centre, width]` to put all on one scale, such as "
            "`window: [40, 400]`."
        )


def open_files(
    images: FoundImages, settings: Preprocessing, model_code: ModelCode = None, find: FindOpened | None = None
) -> Iterator[OpenedFile | Unreadable]:
    """Yield each file in order, with only a few in memory at a time.

    Threads are enough to use all cores, because Pillow, NumPy and hashlib release the GIL.
    """

    def open_one(image: ImageToRead | Dropped) -> OpenedFile | Unreadable:
        if isinstance(image, Dropped):
            return Unreadable(*image)
        name = "the image" if image.name == image.where else image.name
        try:
            digest, content = image.read()
            return (find and find(digest)) or open_file(digest, content, settings, model_code)
        except UnreadableImage as error:
            highest = error.highest if isinstance(error, UnknownDepth) else None
            return Unreadable(image.where, problem_of("unreadable", f"{name} {error}"), highest)
        except OtherFeatures as error:
            raise InputError(f"{image.where}: {name} {error}. All files must come from one network.") from None

    threads = min(32, (os.cpu_count() or 1) + (EXTRA_THREADS_FOR_REMOTE_IMAGES if images.remote else 0))
    read_ahead = 4 * threads
    if settings.depth or settings.features:
        threads = read_ahead = min(threads, LARGE_FILES_AT_ONCE)
    pending: deque[Future] = deque()
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `decode` has its own limit on pixels.
        for image in images.iterate():
            pending.append(pool.submit(open_one, image))
            if len(pending) > read_ahead:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def open_file(digest: str, content: Content, settings: Preprocessing, model_code: ModelCode = None) -> OpenedFile:
    """Prepare and hash the images of one file, or raise `UnreadableImage` or `OtherFeatures`."""
    if settings.features:
        opened = _open_features(digest, content, settings)
    elif settings.depth:
        opened = _open_volume(digest, content, settings, model_code)
    else:
        opened = _open_picture(digest, content, settings, prepares=model_code is None)
    return opened._replace(content=None) if model_code is None else opened._replace(images=None)


def first_features(images: FoundImages, problems: list[str]) -> tuple[int, str | None]:
    """Return the width and the extractor of the first file that can be read, with which packing compares the others.

    If there is none, raise an `InputError` that says why, after the other `problems`.
    """
    problems = [*problems, *images.problems]
    for image in images.iterate():
        if isinstance(image, Dropped):
            problems.append(problem_at(*image))
            continue
        try:
            content = image.read()[1]
            assert not isinstance(content, list)
            rows, extractor = open_features(content)
            return rows.shape[1], extractor
        except ValueError as error:
            problems.append(problem_at(image.where, problem_of("unreadable", f"{image.name} {error}")))
    raise_if_problems(problems, advice="No file of features could be read.")
    raise AssertionError("A listing has at least one file.")


def _open_picture(digest: str, content: Content, settings: Preprocessing, prepares: bool) -> OpenedFile:
    assert not isinstance(content, list)
    effects: Effects = set()
    decoded = decode(content, settings, effects, whole=not prepares)
    whole = decode(content, settings, set(), whole=True) if "reduced" in effects else decoded
    images = fit(decoded, settings, effects)[None] if prepares else None
    return OpenedFile(Hashes.of_file(digest, _hash_pixels(whole)), images, content, effects)


def _hash_pixels(image: Image.Image) -> str | None:
    """Hash an image that was decoded at its full size, unless it is of a single colour."""
    if image.getcolors(maxcolors=1):
        return None
    hashed = hashlib.sha256(repr(image.size).encode())
    for top in range(0, image.height, ROWS_HASHED_AT_ONCE):
        hashed.update(image.crop((0, top, image.width, min(top + ROWS_HASHED_AT_ONCE, image.height))).tobytes())
    return hashed.hexdigest()[:32]


def _open_volume(digest: str, content: Content, settings: Preprocessing, model_code: ModelCode) -> OpenedFile:
    """A large volume takes seconds to read, so a model's code prepares it here, once for the hash and the grade."""
    code = model_code or {"volumes": volumes, "preprocessing": preprocessing}
    try:
        volume = code["volumes"].prepare_volume(content, settings, code["preprocessing"])
    except code["preprocessing"].UnreadableImage as error:
        raise UnreadableImage(str(error)) from None
    hashes = Hashes.of_file(digest, None if volume.is_blank else volume.picture)
    return OpenedFile(hashes, volume.images, volume, volume.effects, volume.share_cut)


def _open_features(digest: str, content: Content, settings: Preprocessing) -> OpenedFile:
    assert not isinstance(content, list)
    try:
        rows, extractor = require_like(open_features(content), settings)
    except OtherFeatures:
        raise  # The file is whole, so `skip_unreadable` must not drop it.
    except ValueError as error:
        raise UnreadableImage(str(error)) from None
    # The same tiles in another order, or in another kind of file, are a copy.
    picture = hashlib.sha256(b"".join(sorted(hashlib.sha256(row).digest() for row in rows))).hexdigest()[:32]
    return OpenedFile(Hashes.of_file(digest, picture if np.ptp(rows) else None), rows, rows, set(), extractor=extractor)
