"""The path that this module had in 0.1.0. Plugins may import it, and stored weights run their plugin again."""

import warnings

from trainables.methods.base import *  # noqa: F403

warnings.warn(f"{__name__} has moved. Import from `ordsweep` instead.", DeprecationWarning, stacklevel=2)
