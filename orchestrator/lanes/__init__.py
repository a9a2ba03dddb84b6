"""Run jobs on lanes, which are long-lived Ray Train workers that take one job after another from a queue.

    the driver (`client`)  <- pipe ->  the `host`  ->  the `queue` actor  <-  each `lane`, with its `worker`

Starting a worker costs seconds of imports, so a lane outlives its `jobs`, and the round that they belong to. The lanes
of one node share a Ray Train run (`pools`). In a round of tuning, Ray Tune feeds the queue (`searches`).
A lane takes a *group* of jobs at a time: trials that can be trained together, or else a single job.

The host is a child process of the driver, and it is the one that connects to Ray. (Ray's own manual would call it the
"Ray driver".) A separate process keeps Ray's environment variables, signal handlers and log output away from the
caller, which may be a notebook. It also lets Ray shut down when the caller is killed.

Ray is called *embedded* when the host starts a private Ray instead of joining a cluster. That Ray has what `machine`
finds on this machine and, inside a Slurm job, on the job's `other_nodes`.
"""
