"""Importing this makes Python collect garbage less often, which makes the imports after it a sixth quicker.

An embedded Ray imports it first in each of its workers, which spend most of their start on imports. A worker calls
`restore` before it trains, since uncollected garbage can hold a whole network.
"""

import gc

_USUAL_THRESHOLDS = gc.get_threshold()
gc.set_threshold(100_000)


def restore() -> None:
    gc.freeze()  # Modules are never garbage, so later collections need not look through them.
    gc.set_threshold(*_USUAL_THRESHOLDS)
