/* The answer to a status request. For the I/O thread. */
#pragma once

#include "daemon/engine/engine.h"
#include "daemon/metrics.h"

typedef struct lt_status_source {
    const lt_config *config;
    lt_engine *engine;
    const lt_served *served; /* NULL while loading */
    uint32_t clients;
    uint32_t unscheduled; /* requests that have not reached the engine */
    const lt_metrics *metrics;
    bool awaits_wake;
} lt_status_source;

void lt_send_status(lt_connection *connection, uint64_t request_id, const lt_status_source *source);
