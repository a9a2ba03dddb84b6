"""Read what a file of weights says about itself. That needs no network, and so no torch."""

import json
import struct

from analysis.errors import require_known_format
from trainables.trial import Trial

# Version 2 records the images' size, and adds files that hold only a frozen trial's head, or a whole ensemble.
# Version 3 has further settings in its trial, and may have variables.
WEIGHTS_FORMAT_VERSION = 3
MEMBERS_KEY = "members"


def metadata_of(content: bytes) -> dict[str, str]:
    """Return the metadata of a safetensors file, which starts with its header's length and then its JSON header."""
    (length,) = struct.unpack_from("<Q", content)
    return json.loads(content[8 : 8 + length])["__metadata__"]


def read_trial(weights: bytes) -> Trial:
    """Return the trial that is recorded in a file of weights. For an ensemble it is that of the first member."""
    metadata = metadata_of(weights)
    require_known_format(int(metadata["format_version"]), WEIGHTS_FORMAT_VERSION, "This file of weights")
    return Trial.model_validate_json(metadata["trial"])


def read_trials(weights: bytes) -> list[Trial]:
    """Return the trial of a model's network, or of each member of its ensemble."""
    first, members = read_trial(weights), json.loads(metadata_of(weights).get(MEMBERS_KEY, "[]"))
    return [first, *(Trial.model_validate_json(member["trial"]) for member in members[1:])]
