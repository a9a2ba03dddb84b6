"""Miniature copies of the folder layouts of the two datasets in Barbero-Gómez et al. (2022). The images are noise."""

import zipfile
from pathlib import Path

from tests.support import write_image

# This maps each spelling of an age in Adience's published folds to its class, or to None if no class contains it.
AGES = {
    **{"(0, 2)": 0, "2": 0, "(4, 6)": 1, "(8, 12)": 2, "13": 2, "(15, 20)": 3, "(25, 32)": 4, "(27, 32)": 4, "29": 4},
    **{"(38, 42)": 5, "(38, 43)": 5, "42": 5, "(48, 53)": 6, "(60, 100)": 7},
    **dict.fromkeys(["(38, 48)", "(8, 23)", "(25, 23)", "None", "3", "35", "57"]),
}
ADIENCE_HEADER = "user_id original_image face_id age gender x y dx dy tilt_ang fiducial_yaw_angle fiducial_score"


def write_kaggle(folder):
    """Write Kaggle's retinopathy layout with 40 patients, of whom the first 20 are in the training files."""
    rows = {"train": ["image,level"], "test": ["image,level,Usage"]}
    for patient in range(40):
        part = "train" if patient < 20 else "test"
        for eye in ("left", "right"):
            write_image(folder / part / f"{patient}_{eye}.jpeg", size=(60, 40))
            rows[part].append(f"{patient}_{eye},{patient % 5}" + (",Public" if part == "test" else ""))
    write_image(folder / "sample/10_left.jpeg", seed=0)
    with zipfile.ZipFile(folder / "trainLabels.csv.zip", "w") as archive:
        archive.writestr("trainLabels.csv", "\n".join(rows["train"]))
    (folder / "retinopathy_solution.csv").write_bytes("\r\n".join(rows["test"]).encode())
    (folder / "sampleSubmission.csv").write_text("image,level\n20_left,0\n20_right,0\n")
    return folder


def write_adience(folder, release="aligned"):
    """Write Adience's five folds. Each has one user, with a face for every spelling of an age, all from one photo."""
    prefix = {"aligned": "landmark_aligned_face", "faces": "coarse_tilt_aligned_face"}[release]
    for fold in range(5):
        rows, user = [ADIENCE_HEADER.split()], f"3060184{fold}@N02"
        for face, age in enumerate(AGES):
            write_image(
                Path(folder, release, user, f"{prefix}.{face}.1042_1f5_o.jpg"), seed=[fold, face], size=(40, 40)
            )
            rows.append([user, "1042_1f5_o.jpg", str(face), age, "" if face % 2 else "f", *["0"] * 7])
        (folder / f"fold_{fold}_data.txt").write_text("\n".join(map("\t".join, rows)) + "\n")
    return folder
