"""Look up the images' groups in a home's packed datasets, for runs of release 0.1.0, which do not hold them."""

import json
from functools import cache

from analysis.results.sweep_parts import FindGroups
from orchestrator.store.home import Home
from trainables.data.dataset import DESCRIPTION_FILE
from trainables.data.samples import Samples
from trainables.data.units import name_units


def groups_in(home: Home) -> FindGroups:
    @cache
    def find_groups(fingerprint: str) -> dict[str, str] | None:
        try:
            description = json.loads((home.datasets / fingerprint / DESCRIPTION_FILE).read_bytes())
        except (OSError, ValueError):
            return None
        samples = Samples.from_json(description["samples"])
        return dict(zip(samples.ids, name_units(samples), strict=True))

    return find_groups
