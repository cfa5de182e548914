/* How much of the host's memory this process may use. */
#pragma once

#include <stdint.h>

/* The kernel's estimate of what can be allocated without swapping, which counts the page cache that it can drop. */
uint64_t lt_available_host_memory(void);

/* The RAM, or the lowest MemoryMax= or MemoryHigh= of the process's cgroup and those above it. `root` is "" but in
 * tests, where it goes before /proc and /sys. */
uint64_t lt_host_memory_limit(const char *root);
