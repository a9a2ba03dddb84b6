"""Turn a volume into the slices that a network sees, in one orientation and on one scale.

A scan is first turned so that its axes run towards the patient's head, back and left. These are DICOM's axes z, y and
x, so every vector here has its components in that order. It is then sliced across one of them.

This file is copied into every model of volumes, so it must import nothing from ordsweep, and cannot be split. Its
parameter `preprocessing` is the module preprocessing.py. It imports nibabel or pydicom only for their files.
"""

import gzip
import hashlib
import io
import logging
import math
from collections.abc import Iterable, Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np

MAX_VOXELS = 300_000_000
MAX_SIDE = 4096
MAX_NIFTI_HEADER_BYTES = 2**25
MAX_TILT_DEGREES = 1
MAX_SLICE_OFFSET = 0.2  # how far a slice may lie from its place on an even grid, as a share of the grid's step
PLANES = ("axial", "coronal", "sagittal")  # These lie across z, y and x.
THICK = 3  # Slices are thick if they lie more than this many of their pixels apart.
MAX_RESCALING = 100  # Voxels that are so much larger or smaller than `spacing` have the wrong unit.
GZIP_MARK, NIFTI_1_MARK, NIFTI_2_MARK, NPY_MARK = b"\x1f\x8b", b"n+1\0", b"n+2\0", b"\x93NUMPY"
MILLIMETRES_IN_UNIT = {1: 1000, 3: 0.001}  # by NIfTI's codes for metres and microns
CT_WINDOW = (0.0, 2000.0)  # from air to bone, in Hounsfield units
AIR_AND_LUNG = (-1100, -500)  # in Hounsfield units
OUTLIERS = 0.001  # This share of a volume's voxels has no say in its default window.
MOST_VALUES_IN_MASK, FEWEST_VALUES_IN_SCAN, FEWEST_VOXELS_IN_MASK = 32, 128, 1000
VOXELS_SAMPLED = 1_000_000
MODALITIES_BESIDE_SCANS = {"SEG", "RTSTRUCT", "RTPLAN", "RTDOSE", "SR", "PR", "KO", "REG"}
# The frames of a file may be counted by a vector of slices, of their places or of pages, and by nothing else.
TAGS_THAT_COUNT_SLICES = {0x00540080, 0x00182005, 0x00182001}
FRAME_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
)


class Volume(NamedTuple):
    images: np.ndarray  # depth x height x width x 3 of uint8
    picture: str  # a hash of the oriented voxels, which is the same for copies in any format
    share_cut: float  # the share of the volume that did not fit into the size
    effects: set[Any]  # as `preprocessing.Effects`
    is_blank: bool  # whether it shows a single value, which padding would hide


class Scan(NamedTuple):
    """A volume at its own resolution."""

    voxels: np.ndarray  # slices x rows x columns, in physical units such as Hounsfield's
    spacing: np.ndarray | None  # the millimetres along each of those axes, if the file says
    is_oriented: bool = True  # whether the axes are z, y and x, and not just those of the file
    is_inverted: bool = False  # whether the lowest value is shown as white
    has_grey_levels: bool = False  # whether the values are ready to be shown, from 0 to 255


class _Refusal(Exception):
    """Unlike a library's error, this quotes no tag, so it can be shown. It is worded to follow the file's name."""


def prepare_volume(content: bytes | list[bytes] | np.ndarray, settings: Any, preprocessing: Any) -> Volume:
    """Prepare a NIfTI file, a DICOM file of many frames, the files of a DICOM series, or a 3D array or its .npy file.

    Raise `preprocessing.UnreadableImage` for anything else.
    """
    scan = read_scan(content, preprocessing)
    try:
        sliced = _in_plane(scan, settings.plane)
        steps = _steps(sliced, settings)
    except _Refusal as error:
        raise preprocessing.UnreadableImage(str(error)) from None
    effects = set()
    if not isinstance(content, np.ndarray):
        effects = _mask_or_scan(scan.voxels)
        if isinstance(content, list) or preprocessing.is_dicom(content):
            effects.add("dicom")
    if settings.window:
        black, white = _ends_of(settings.window)
    elif scan.has_grey_levels:
        black, white = 0, 255
    else:
        black, white = _default_range(scan.voxels, settings.own_range, effects)

    size = settings.depth, settings.height, settings.width
    grey = _resample(sliced.voxels, (white, black) if scan.is_inverted else (black, white), size, steps)
    share_kept = np.minimum(steps * size / sliced.voxels.shape, 1).prod()
    images = np.repeat(grey[..., None], 3, axis=3)
    is_blank = not np.ptp(grey) or all((values == scan.voxels[0, 0, 0]).all() for values in scan.voxels)
    return Volume(images, _hash_voxels(scan.voxels), round(float(1 - share_kept), 3), effects, is_blank)


def read_scan(content: bytes | list[bytes] | np.ndarray, preprocessing: Any) -> Scan:
    """Return the oriented voxels, or raise `preprocessing.UnreadableImage`."""
    try:
        if isinstance(content, bytes) and content.startswith(NPY_MARK):
            content = _read_npy(content)
        if isinstance(content, np.ndarray):
            _check_shape(content.shape)
            voxels = _stack(content, content.shape)
            return Scan(voxels, None, is_oriented=False, has_grey_levels=content.dtype == np.uint8)
        if isinstance(content, list) or preprocessing.is_dicom(content):
            return _read_dicom(content if isinstance(content, list) else [content], preprocessing)
        return _read_nifti(content)
    except (_Refusal, preprocessing.UnreadableImage) as error:
        problem = str(error)
    except ModuleNotFoundError as error:
        problem = f"can be read only with a package that is missing: pip install {error.name}"
    except Exception as error:  # Only the kind of error is passed on, because its message may quote a tag.
        problem = f"is damaged, cut short, or compressed in a way that is not supported ({type(error).__name__})"
    raise preprocessing.UnreadableImage(problem)


def _check_shape(shape: tuple[int, ...]) -> None:
    sides = " x ".join(map(str, shape))
    if len(shape) > 3:
        raise _Refusal(f"has a fourth dimension, such as time ({sides}). Save the volume to grade on its own.")
    if len(shape) < 3 or min(shape) < 1:
        raise _Refusal(f"is not a volume: its shape is {sides}")
    if max(shape) > MAX_SIDE or math.prod(shape) > MAX_VOXELS:
        raise _Refusal(f"has {sides} voxels; the limit is {MAX_VOXELS:,}, and {MAX_SIDE:,} along each side")


def _stack(slices: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Gather slices as int16 if that holds them exactly, and otherwise as float32, with NaN for what is not finite.

    The type thus follows from the values and not from the file, and a CT scan takes two bytes a voxel.
    """
    voxels: np.ndarray = np.zeros(shape, np.int16)
    with np.errstate(invalid="ignore", over="ignore"):
        for position, values in enumerate(slices):
            if values.dtype.kind not in "biuf":
                raise _Refusal("holds colours or complex numbers, and a volume must be grey")
            if voxels.dtype == np.int16:
                voxels[position] = values
                if np.array_equal(voxels[position], values):
                    continue
                voxels = voxels.astype(np.float32)
            floats = values.astype(np.float32) + 0  # The sum turns -0 into 0.
            voxels[position] = np.where(np.isfinite(floats), floats, np.nan)
    return voxels


def _orient(voxels: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Swap and flip an array's axes to those nearest to z, y and x. Return a view of it, and its spacing.

    Row i of `axes` is the step through the patient, in millimetres, along the array's axis i.
    """
    spacing = np.linalg.norm(axes, axis=1)
    if not (np.isfinite(spacing).all() and spacing.min() > 0):
        raise _Refusal("gives its voxels a size that is zero or not a number")
    directions = axes / spacing[:, None]
    tilt = np.degrees(np.arcsin(min(1, np.abs(directions @ directions.T - np.eye(3)).max())))
    if tilt > MAX_TILT_DEGREES:
        raise _Refusal(
            f"has slices that are stacked at a slant of {tilt:.0f} degrees, as from a tilted gantry. "
            "Resample it onto a straight grid, as dcm2niix does."
        )

    def nearness(choice: tuple[tuple[int, ...], tuple[int, ...]]) -> tuple[float, ...]:
        """At 45 degrees the directions themselves break the tie, so that the order in the file never does."""
        order, signs = choice
        turned = (directions[list(order)] * np.array(signs)[:, None]).round(4)
        return round(turned.trace(), 4), *turned.flat

    order, signs = max(product(permutations(range(3)), product((1, -1), repeat=3)), key=nearness)
    return voxels.transpose(order)[:: signs[0], :: signs[1], :: signs[2]], spacing[list(order)]


def _in_plane(scan: Scan, plane: str | None) -> Scan:
    """Return a view of the scan whose slices lie in this plane. Unless they are axial, the head is at their top."""
    if not scan.is_oriented or scan.spacing is None:
        if plane:
            raise _Refusal("does not say how it lies in the patient, so `plane` cannot apply to it")
        return scan
    is_thick = (scan.spacing.max() / np.median(scan.spacing)).round(2) > THICK
    own = PLANES[scan.spacing.argmax() if is_thick else 0]
    plane = own if plane == "own" else plane or "axial"
    if is_thick and plane != own:
        raise _Refusal(
            f"has thick {own} slices, which would be smeared in the {plane} plane. A study takes such scans with "
            f"`plane: {own}`, or with `plane: own` if their planes differ."
        )
    if plane == "axial":
        return scan
    order = [1, 0, 2] if plane == "coronal" else [2, 0, 1]
    return scan._replace(voxels=scan.voxels.transpose(order)[:, ::-1], spacing=scan.spacing[order])


def _read_npy(content: bytes) -> np.ndarray:
    """Return a view of the content. NumPy's own loader would first allocate whatever the header declares."""
    stream, npy = io.BytesIO(content), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(stream)
    _check_shape(shape)
    if shape[2] in (3, 4):
        raise _Refusal("seems to hold a picture's colours. Save a volume as depth x height x width.")
    values = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def _read_nifti(content: bytes) -> Scan:
    """Read a slice at a time. nibabel's own loader would unpack whatever a header declares, and scale it to float64."""
    stream = gzip.GzipFile(fileobj=io.BytesIO(content)) if content[:2] == GZIP_MARK else io.BytesIO(content)
    header = _nifti_header(stream.read(540))
    shape = tuple(map(int, header.get_data_shape()))
    _check_shape(shape[:3] if set(shape[3:]) == {1} else shape)
    shape = shape[2], shape[1], shape[0]  # In the file, the first axis changes fastest.
    axes = _nifti_axes(header)
    dtype, (slope, intercept) = header.get_data_dtype(), header.get_slope_inter()
    if (offset := header.get_data_offset()) > MAX_NIFTI_HEADER_BYTES:
        raise _Refusal(f"has a header that is larger than the limit of {MAX_NIFTI_HEADER_BYTES // 2**20} MB")
    stream.seek(offset or header.single_vox_offset)

    def slices() -> Iterator[np.ndarray]:
        for _ in range(shape[0]):
            stored = np.frombuffer(stream.read(shape[1] * shape[2] * dtype.itemsize), dtype).reshape(shape[1:])
            yield stored if slope is None or (slope, intercept) == (1, 0) else stored * np.float64(slope) + intercept
        stream.read(1)  # Only at its end does gzip compare its checksum.

    return Scan(*_orient(_stack(slices(), shape), axes))


def _nifti_header(start: bytes) -> Any:
    if start[344:348] != NIFTI_1_MARK and start[4:8] != NIFTI_2_MARK:
        raise _Refusal("is not a volume in a known format (NIfTI in one file, DICOM)" if start else "is empty")
    import nibabel

    kind = nibabel.Nifti2Header if start[4:8] == NIFTI_2_MARK else nibabel.Nifti1Header
    header = kind(start[: kind.sizeof_hdr], check=False)
    has_spacing = header["pixdim"][1:4].all()
    header.check_fix(logging.Logger("nibabel", logging.CRITICAL + 1))  # Its messages quote the header.
    if not header["sform_code"] and not (header["qform_code"] and has_spacing):
        raise _Refusal("does not say how it lies in the patient. Save it with an affine (sform or qform).")
    return header


def _nifti_axes(header: Any) -> np.ndarray:
    affine = header.get_best_affine()[:3, :3]
    if header["qform_code"] and np.linalg.det(header.get_qform()) * np.linalg.det(affine) < 0:
        raise _Refusal("has an sform and a qform that are mirror images, so left and right are in doubt. Correct one.")
    towards_left_back_head = affine * np.array([[-1], [-1], [1]])
    return towards_left_back_head[::-1, ::-1].T * MILLIMETRES_IN_UNIT.get(int(header["xyzt_units"]) % 8, 1)


class _Frame(NamedTuple):
    file: int  # its file's position in the series
    number: int  # its position in that file
    tags: Any  # those that apply to it


def _read_dicom(files: list[bytes], preprocessing: Any) -> Scan:
    frames: list[_Frame] = []
    for position, content in enumerate(files):
        header = preprocessing.open_dicom(content, stop_before_pixels=True)
        if header.get("Modality") in MODALITIES_BESIDE_SCANS or "LOCALIZER" in (header.get("ImageType") or ()):
            continue
        n_frames = int(header.get("NumberOfFrames") or 1)
        _check_shape((len(frames) + n_frames, header.Rows, header.Columns))
        _check_kind_of_frames(header, n_frames)
        frames += [_Frame(position, number, _tags_of_frame(header, number)) for number in range(n_frames)]
    if not frames:
        raise _Refusal("holds no DICOM slices, apart from any localisers or segmentations")
    if len(frames) == 1:
        raise _Refusal("is a single DICOM slice. Give the whole series.")
    _check_one_series([frame.tags for frame in frames])
    first = frames[0].tags
    shape = len(frames), first.Rows, first.Columns
    is_inverted = first.PhotometricInterpretation == "MONOCHROME1" or first.get("PresentationLUTShape") == "INVERSE"
    if len(files) == 1 and not first.get("ImageOrientationPatient"):  # Nothing says more than the order of its frames.
        spacing = np.array([first.get("SpacingBetweenSlices") or 0, *(first.get("PixelSpacing") or (0, 0))], float)
        voxels = _stack(_decode(frames, files, preprocessing), shape)
        has_spacing = np.isfinite(spacing).all() and spacing.min() > 0
        return Scan(voxels, spacing if has_spacing else None, is_oriented=False, is_inverted=is_inverted)
    order, axes = _dicom_grid([frame.tags for frame in frames])
    voxels = _stack(_decode([frames[position] for position in order], files, preprocessing), shape)
    return Scan(*_orient(voxels, axes), is_inverted=is_inverted)


def _check_kind_of_frames(header: Any, n_frames: int) -> None:
    if not header.PhotometricInterpretation.startswith("MONOCHROME"):
        raise _Refusal("holds colours, and a volume must be grey")
    counted_by = np.ravel(header.get("FrameIncrementPointer") or []).tolist()
    if n_frames > 1 and not TAGS_THAT_COUNT_SLICES.issuperset(counted_by):
        raise _Refusal("has frames that are not slices, such as the moments of a film")


def _tags_of_frame(header: Any, number: int) -> Any:
    """An "enhanced" file keeps the tags of its frames in nested sequences."""
    import pydicom

    own = [header.PerFrameFunctionalGroupsSequence[number]] if header.get("PerFrameFunctionalGroupsSequence") else []
    if not (shared := list(header.get("SharedFunctionalGroupsSequence", []))) and not own:
        return header
    tags = pydicom.Dataset(dict(header.items()))
    tags.file_meta = header.file_meta
    for groups, name in product(shared + own, FRAME_GROUPS):
        for nested in groups.get(name, []):
            tags.update(nested)
    return tags


def _check_one_series(frames: list[Any]) -> None:
    advice = "Give each series a folder of its own, without its localisers."
    for name, what, tolerance in (
        ("ImageOrientationPatient", "orientations", 0.01),
        ("Rows", "sizes", 0),
        ("Columns", "sizes", 0),
        ("PixelSpacing", "pixel spacings", 0.001),
    ):
        values = [np.array(tags.get(name), float) for tags in frames if tags.get(name)]
        if values and np.ptp(values, axis=0).max() > tolerance:
            raise _Refusal(f"has slices of several {what}. {advice}")
    n_series, n_patients, n_polarities = (
        len({str(tags.get(name)) for tags in frames})
        for name in ("SeriesInstanceUID", "PatientID", "PhotometricInterpretation")
    )
    # Some anonymisers give every file a series of its own.
    if n_series not in (1, len(frames)) or n_patients > 1 or n_polarities > 1:
        raise _Refusal(f"has slices of several series. {advice}")


def _dicom_grid(frames: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the slices in space, whatever their files' names and numbers, and `axes` as for `_orient`."""
    for name in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
        if not all(tags.get(name) for tags in frames):
            raise _Refusal(f"has slices without the tag {name}, so they cannot be stacked")
    along_row, along_column = np.array(frames[0].ImageOrientationPatient, float).reshape(2, 3)[:, ::-1]
    positions = np.array([tags.ImagePositionPatient for tags in frames], float)[:, ::-1]
    heights = positions @ np.cross(along_row, along_column)
    order = np.argsort(heights)
    gaps = np.diff(heights[order])
    if gaps.min() < 0.001:
        raise _Refusal(
            "has several slices in one place: copies of a file, or a fourth dimension such as time or echoes. "
            "Keep one slice for each place."
        )
    step = (positions[order[-1]] - positions[order[0]]) / len(gaps)
    on_grid = positions[order[0]] + np.arange(len(frames))[:, None] * step
    if np.linalg.norm(positions[order] - on_grid, axis=1).max() > MAX_SLICE_OFFSET * np.linalg.norm(step):
        raise _Refusal(f"lacks a slice, or its slices are unevenly spaced, most of all after slice {gaps.argmax() + 1}")
    between_rows, between_columns = map(float, frames[0].PixelSpacing)
    return order, np.array([step, along_column * between_rows, along_row * between_columns])


def _decode(frames: list[_Frame], files: list[bytes], preprocessing: Any) -> Iterator[np.ndarray]:
    """Yield each frame's physical values. Each has a rescaling of its own, as PET scans need."""
    open_position, file = None, None
    for position, number, tags in frames:
        if position != open_position:
            open_position, file = position, preprocessing.open_dicom(files[position], as_volume=True)
        yield preprocessing.frame_values(file, number, tags)


def _hash_voxels(voxels: np.ndarray) -> str:
    hashed = hashlib.sha256(repr(voxels.shape).encode())
    for values in voxels:
        hashed.update(values.tobytes())
    return hashed.hexdigest()[:32]


def _mask_or_scan(voxels: np.ndarray) -> set[str]:
    """Tell the two apart by their number of different values. A blank or tiny volume is neither."""
    seen: np.ndarray = np.empty(0, voxels.dtype)
    for values in voxels:
        if len(seen := np.union1d(seen, values)) >= FEWEST_VALUES_IN_SCAN:
            return {"scan"}
    return {"mask"} if 1 < len(seen) <= MOST_VALUES_IN_MASK and voxels.size >= FEWEST_VOXELS_IN_MASK else set()


def _ends_of(window: tuple[float, float]) -> tuple[float, float]:
    centre, width = window
    return centre - width / 2, centre + width / 2


def _default_range(voxels: np.ndarray, own_range: bool, effects: set[Any]) -> tuple[float, float]:
    """Return the values to show as black and white: the same for every CT scan, and otherwise the volume's own.

    Hounsfield units mean the same in every scan, and MRI's units do not. NIfTI does not record which it holds, and a
    series must give what its NIfTI copy gives, so only the values decide.
    """
    stride = math.ceil((voxels.size / VOXELS_SAMPLED) ** (1 / 3))
    sample = voxels[::stride, ::stride, ::stride]
    if not (sample := sample[np.isfinite(sample)]).size:
        return 0, 1
    if not own_range and np.mean((AIR_AND_LUNG[0] <= sample) & (sample <= AIR_AND_LUNG[1])) > OUTLIERS:
        effects.add("ct_window")
        return _ends_of(CT_WINDOW)
    black, white = np.quantile(sample.astype(float), [OUTLIERS, 1 - OUTLIERS]).tolist()
    if black == white:  # Nearly all of it is background.
        black, white = float(np.nanmin(voxels)), float(np.nanmax(voxels))
    effects.add("own_range")
    return black, white if white > black else black + 1 + abs(black)


def _steps(scan: Scan, settings: Any) -> np.ndarray:
    """Return how many of the scan's voxels one prepared voxel spans, along each axis."""
    if settings.spacing:
        if scan.spacing is None:
            raise _Refusal("does not say how large its voxels are, so `spacing` cannot apply to it")
        steps = _rounded(settings.spacing / scan.spacing)
        if steps.min() > MAX_RESCALING or steps.max() < 1 / MAX_RESCALING:
            raise _Refusal(f"has voxels that differ from `spacing` over {MAX_RESCALING}-fold. Check the unit of both.")
        return steps
    filling = np.array(scan.voxels.shape) / (settings.depth, settings.height, settings.width)
    if settings.resize == "stretch":
        return filling
    pixel_sides = filling[1:] * (1 if scan.spacing is None else scan.spacing[1:])
    widening = _rounded((pixel_sides.max() if settings.resize == "pad" else pixel_sides.min()) / pixel_sides)
    return filling * (1, *widening)


def _rounded(ratios: np.ndarray) -> np.ndarray:
    """NIfTI and DICOM store a spacing with different last digits, which should not change a grey level."""
    return 2 ** np.log2(ratios).round(4)


def _weights(n_voxels: int, n_prepared: int, step: float) -> np.ndarray:
    """Return the n_prepared x n_voxels matrix that resamples an axis about its centre.

    The filter is a triangle, widened when it shrinks so that nothing is skipped. What lies outside counts as 0.
    """
    centres = n_voxels / 2 + (np.arange(n_prepared) + 0.5 - n_prepared / 2) * step
    share_inside = ((centres + step / 2).clip(0, n_voxels) - (centres - step / 2).clip(0, n_voxels)) / step
    weights = np.maximum(0, 1 - np.abs(np.arange(n_voxels) + 0.5 - centres[:, None]) / max(step, 1))
    return (weights * (share_inside / np.maximum(weights.sum(axis=1), 1e-9))[:, None]).astype(np.float32)


def _resample(voxels: np.ndarray, shown: tuple[float, float], size: tuple[int, ...], steps: np.ndarray) -> np.ndarray:
    """Return grey levels of this size. The window comes first, so that metal or padding does not bleed outwards."""
    black, white = shown
    sign, width = math.copysign(1, white - black), abs(white - black)
    of_slices, of_rows, of_columns = map(_weights, voxels.shape, size, steps)
    grey = np.empty(size, np.uint8)
    for position, weights in enumerate(of_slices):
        blend = np.zeros(voxels.shape[1:], np.float32)
        for source in np.flatnonzero(weights):
            from_black = sign * (voxels[source].astype(np.float32, order="C") - np.float32(black))
            blend += weights[source] * np.minimum(np.fmax(from_black, 0), width)  # fmax makes NaN black.
        grey[position] = np.rint(of_rows @ blend @ of_columns.T * (255 / width)).clip(0, 255)
    return grey
