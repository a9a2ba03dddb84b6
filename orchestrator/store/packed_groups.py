"""Look up the images' groups in a home's packed datasets, for runs of release 0.1.0, which do not hold them."""

import io
import json
from functools import cache, partial

from analysis.results.sweep_parts import FindGroups
from orchestrator.store.home import Home
from orchestrator.store.outages import retry_store_call
from orchestrator.store.storage import LocalStorage, Storage, dataset_key
from trainables.data.dataset import DESCRIPTION_FILE
from trainables.data.samples import Samples
from trainables.data.units import name_units

# `pull` puts the datasets' descriptions under this folder of the home. Among the packed datasets, a description
# without its images would pass for a damaged dataset.
PULLED_FOLDER = "pulled"


def groups_in(home: Home) -> FindGroups:
    # A head node has its packed datasets only in its storage on S3.
    places: list[Storage] = [LocalStorage(home.folder), LocalStorage(home.folder / PULLED_FOLDER), home.storage]

    @cache
    def find_groups(fingerprint: str) -> dict[str, str] | None:
        for place in places:
            if description := retry_store_call(partial(_read_description, place, fingerprint)):
                samples = Samples.from_json(description["samples"])
                return dict(zip(samples.ids, name_units(samples), strict=True))
        return None

    return find_groups


def _read_description(storage: Storage, fingerprint: str) -> dict | None:
    try:
        found = storage.get(dataset_key(fingerprint, DESCRIPTION_FILE), content := io.BytesIO())
        return json.loads(content.getvalue()) if found else None
    except (OSError, ValueError):
        return None
