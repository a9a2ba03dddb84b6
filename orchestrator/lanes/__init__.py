"""Lanes: long-lived Ray Train workers that pull trials from a queue.

Starting a Train run costs tens of seconds, so each lane is started once and trains many trials.

    driver (`client`)  <- pipe ->  Ray's driver (`host`)  ->  `queue` actor  <-  lanes (`worker`)

Ray lives in a process of its own. That keeps its environment variables, signal handlers and log output out of the
caller, which may be a notebook, and lets it shut down when the caller is killed.
"""
