"""The one table that names dataset formats."""

from trainables.data.adience import Adience
from trainables.data.class_folders import ClassFolders
from trainables.data.kaggle_dr import KaggleRetinopathy
from trainables.data.label_table import LabelTable
from trainables.data.npz import Npz
from trainables.data.source import Source
from trainables.data.synthetic import Synthetic

FORMATS: dict[str, type[Source]] = {
    "table": LabelTable,
    "folder": ClassFolders,
    "npz": Npz,
    "kaggle_dr": KaggleRetinopathy,
    "adience": Adience,
    "synthetic": Synthetic,
}
