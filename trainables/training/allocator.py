"""Environment variables that make a process which trains on a CPU keep the memory that it frees.

glibc's allocator reads them when the process starts. Other systems ignore them.
"""

# By default, glibc returns each large tensor's memory to the operating system. The next tensor then causes a page fault
# for every page that it uses.
ALLOCATOR_SETTINGS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",  # Ray trains in a thread, and a thread's own arena would not keep large blocks.
}
