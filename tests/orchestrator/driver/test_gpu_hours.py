import pytest

import ordsweep
from orchestrator.driver.gpu_hours import GpuMeter
from orchestrator.lanes.messages import Failed, Finished, Requeued, Started, Tick

HOUR = 3600


def test_each_trial_counts_for_its_share_while_it_runs_and_the_total_outlives_the_driver(home):
    client, now = home.client(), [0.0]
    experiment_id = client.create_experiment("small")

    def play(limit, script):
        def events():
            for hour, event in script:
                now[0] = hour * HOUR
                yield event

        now[0], meter = 0, GpuMeter(client, experiment_id, limit, lambda: now[0])
        passed = list(meter.watch(events(), {"whole": 1, "quarter": 0.25, "on a cpu": 0}))
        assert passed == [event for _, event in script if not isinstance(event, Tick)]
        return meter.hours

    first = [(1, Started("whole")), (1, Started("on a cpu")), (2, Started("quarter")), (3, Requeued("whole", ""))]
    first += [(5, Tick()), (6, Failed("quarter", "", "")), (7, Started("whole")), (8, Finished("whole", None))]
    assert play(None, first) == pytest.approx(2 + 4 * 0.25 + 1)
    with pytest.raises(ordsweep.RunError, match="used its 5 GPU-hours"):
        play(5, [(0, Started("whole")), (0.9, Tick()), (1.1, Tick()), (2, Tick())])
    assert now[0] == 1.1 * HOUR
