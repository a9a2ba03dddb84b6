"""The dataset formats, by the name that a sweep file gives as `format:`. `source.py` explains how to add one."""

from trainables.data.formats.class_folders import ClassFolders
from trainables.data.formats.label_table import LabelTable
from trainables.data.formats.npz import Npz
from trainables.data.formats.public_datasets import Adience, KaggleRetinopathy
from trainables.data.formats.synthetic import Synthetic
from trainables.data.source import Source

FORMATS: dict[str, type[Source]] = {
    "table": LabelTable,
    "folder": ClassFolders,
    "npz": Npz,
    "kaggle_dr": KaggleRetinopathy,
    "adience": Adience,
    "synthetic": Synthetic,
}
