"""Run trials on lanes, which are long-lived Ray Train workers that take trials from a queue.

Starting a worker costs seconds of imports, so each lane is started once and then trains many trials.

    the driver (`client`)  <- pipe ->  the host (`host`)  ->  the `queue` actor  <-  the lanes (`worker`)

The host is a child process of the driver, and it is the one that connects to Ray. (Ray's own manual would call it the
"Ray driver".) A separate process keeps Ray's environment variables, signal handlers and log output away from the
caller, which may be a notebook. It also lets Ray shut down when the caller is killed.

The host runs one job after another, so Ray starts once for a sweep. `relay` passes a job's events to the driver, and
ends the trials that `stall_watch` finds stuck. It also ends a job for which `node_watch` sees no worker arrive. A round
of tuning runs under Ray Tune instead (`tune_host`).

Ray is called *embedded* when the host starts a private Ray instead of joining a cluster. That Ray has what `machine`
finds on this machine and, inside a Slurm job, on the job's `other_nodes`.
"""
