"""The environment of a process that trains on a CPU. glibc reads it at the start, and other systems ignore it."""

# By default each large tensor goes back to the system, and every page of the next one is faulted in again.
ALLOCATOR_SETTINGS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",  # Ray trains in a thread, whose own arena would not keep large blocks
}
