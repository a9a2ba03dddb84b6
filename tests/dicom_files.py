"""Made-up DICOM files."""

import io
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid


def dicom_bytes(values, photometric="MONOCHROME2", compression=None, **tags):
    file = Dataset()
    file.SOPClassUID, file.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    file.set_pixel_data(values, photometric, tags.pop("BitsStored", 8 * values.itemsize), generate_instance_uid=False)
    for name, value in tags.items():
        setattr(file, name, value)
    if compression:
        file.compress(compression, generate_instance_uid=False)
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


def write_dicom(path, brightness=0, **tags):
    """Noise that depends on the file's path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(str(path).encode())).integers(0, 1000, (12, 12))
    path.write_bytes(dicom_bytes((noise + brightness).astype(np.uint16), **tags))
    return path
