"""Made-up volumes, as NIfTI and DICOM files.

An array's axes are slices, rows and columns, which run towards the patient's head, back and left.
"""

import gzip
from pathlib import Path

import nibabel
import numpy as np
from pydicom import Dataset

from tests.dicom_files import dicom_bytes

SPACING = (2.5, 0.75, 0.5)


def noise(seed=0, shape=(5, 6, 7), lowest=0):
    return np.random.default_rng(seed).integers(lowest, 1000, shape).astype(np.int16)


def nifti_image(voxels, spacing=SPACING, kind=nibabel.Nifti1Image):
    return kind(voxels.T, np.diag([-spacing[2], -spacing[1], spacing[0], 1]))


def nifti_bytes(voxels, spacing=SPACING):
    return gzip.compress(nifti_image(voxels, spacing).to_bytes(), 1, mtime=0)


def slice_tags(number, spacing=SPACING):
    return {
        "ImagePositionPatient": [-10, 20, 5 + number * spacing[0]],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": list(spacing[1:]),
    }


def series_bytes(voxels, changes=lambda number: {}, **tags):
    """`changes` gives further tags for each slice."""
    tags = {"SeriesInstanceUID": "1.2.4"} | tags
    return [dicom_bytes(values, **slice_tags(n) | tags | changes(n)) for n, values in enumerate(voxels)]


def frames_bytes(voxels, order=None, intercepts=None, **tags):
    """An enhanced file, which stores the slices in this order, each less its intercept."""
    order = list(range(len(voxels)) if order is None else order)
    intercepts = np.array(intercepts or [0] * len(order), voxels.dtype)

    def item(**tags):
        (holder := Dataset()).update(tags)
        return [holder]

    shared = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=slice_tags(0)["ImageOrientationPatient"]),
        PixelMeasuresSequence=item(PixelSpacing=slice_tags(0)["PixelSpacing"]),
    )
    own = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=slice_tags(number)["ImagePositionPatient"]),
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=int(intercept)),
        )[0]
        for number, intercept in zip(order, intercepts, strict=True)
    ]
    stored = voxels[order] - intercepts[:, None, None]
    return dicom_bytes(stored, SharedFunctionalGroupsSequence=shared, PerFrameFunctionalGroupsSequence=own, **tags)


def write_volume(path, voxels, **tags):
    """Write NIfTI, a file of many frames, or a folder of slices, as the path's extension says."""
    path = Path(path)
    if path.name.endswith((".nii.gz", ".dcm")):
        files = {path: frames_bytes(voxels, **tags) if path.suffix == ".dcm" else nifti_bytes(voxels)}
    else:
        files = {path / f"IM{9 - number}": content for number, content in enumerate(series_bytes(voxels, **tags))}
    for file, content in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return path
