from orchestrator.driver.progress import TimeLeft


def test_the_time_left_is_estimated_for_each_architecture_separately():
    left = TimeLeft({f"{name}{n}": ("d", name) for n in range(3) for name in ("quick", "slow")}, n_lanes=2)
    assert left.seconds(now=0) is None
    left.end("quick0", 10)
    left.end("slow0", 100)
    left.end("quick1", 10)
    left.start("slow1", now=100)
    assert left.seconds(now=130) == (10 + 100 + 100 - 30) / 2
