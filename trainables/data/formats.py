"""The one table that names dataset formats."""

from trainables.data.npz import Npz
from trainables.data.source import Source
from trainables.data.synthetic import Synthetic

FORMATS: dict[str, type[Source]] = {"npz": Npz, "synthetic": Synthetic}
