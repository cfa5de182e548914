/* Whether NVIDIA's Fabric Manager is ready. The driver may repeat its first answer for the life of a process, and
 * cuBLAS keeps it loaded, so a fresh process asks: this very program, started again. */
#pragma once

#include <stdbool.h>

/* Whether opening this GPU still gives error 802. */
bool lt_fabric_is_pending(int device_index);

/* If this process was started by that call, does its job and exits. */
void lt_run_fabric_probe(int argc, char **argv);
