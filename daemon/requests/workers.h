/* Threads that prepare requests, so that tokenizing a long prompt holds up nobody's tokens. For the I/O thread. */
#pragma once

#include "daemon/requests/request.h"

typedef struct lt_workers lt_workers;

/* A worker wakes `server` when it has finished a request. */
int lt_workers_start(const lt_served *served, lt_server *server, lt_workers **workers, lt_error *error);

/* Waits for the requests being prepared and forgets the rest; it frees none. Accepts NULL. */
void lt_workers_free(lt_workers *workers);

/* Each request comes back from lt_workers_take: prepared, unless it was closed first. */
void lt_workers_give(lt_workers *workers, lt_request *request);
lt_request *lt_workers_take(lt_workers *workers);
