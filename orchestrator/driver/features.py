"""Have the workers compute the features that a list of frozen trials needs and that are not stored yet."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from analysis.errors import pluralize
from orchestrator.console import say, warn
from orchestrator.lanes import messages
from orchestrator.store.features import FeatureStore, WantedFeatures
from orchestrator.store.outages import retry_store_call
from trainables.data.files.progress_bar import progress_bar

RunTasks = Callable[[list[messages.Task]], Iterator[messages.Event]]  # It runs them on Ray, and returns their events.


def compute_features(
    wanted: Iterable[tuple[WantedFeatures, messages.ResourceRequest]], store: FeatureStore, run_tasks: RunTasks
) -> dict[str, messages.Failed]:
    """Compute and store the features. Return the failure of each set that could not be computed, by its key."""
    by_key = {each.features.key: (each, request) for each, request in wanted}
    shards = [
        (shard, request)
        for each, request in by_key.values()
        for shard in retry_store_call(partial(store.missing_shards, each))
    ]
    by_id = {shard.id: shard for shard, _ in shards}
    failures: dict[str, messages.Failed] = {}
    if shards:
        n_images = sum(len(shard.rows) for shard in by_id.values())
        events = run_tasks([messages.Task(*each) for each in shards])
        with progress_bar(f"Computing the features of {pluralize(n_images, 'image')}", n_images) as advance:
            for event in events:
                match event:
                    case messages.Notice(text=text):
                        say(text)
                    case messages.Stalled(trial_id=shard_id, text=text):
                        warn(f"computing the features of {by_id[shard_id].features.architecture} {text}")
                    case messages.Requeued(trial_id=shard_id, reason=reason):
                        say(
                            f"The features of {pluralize(len(by_id[shard_id].rows), 'image')} will be computed again: "
                            f"{reason}"
                        )
                    case messages.Failed(trial_id=shard_id, error=error):
                        features = by_id[shard_id].features
                        if failures.setdefault(features.key, event) is event:
                            warn(f"the features of {features.architecture} could not be computed: {error}")
                    case messages.Computed(trial_id=shard_id):
                        advance(len(by_id[shard_id].rows))
    for each, _ in by_key.values():
        retry_store_call(partial(store.finish, each))
    return failures
