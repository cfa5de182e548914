/* HTTP itself, through libmicrohttpd: connections, the routes, and bodies in and out. */
#pragma once

#include "client/http/gateway.h"

struct MHD_Daemon;

/* Serves on threads of its own. NULL if it cannot. The socket stays the caller's. */
struct MHD_Daemon *lt_http_start(lt_gateway *gateway, int listener);

/* Takes no more connections. Those that wait stay in the socket's queue. */
void lt_http_quiesce(struct MHD_Daemon *server);

/* After lt_http_quiesce: cuts every connection, and returns once the threads have ended. */
void lt_http_stop(struct MHD_Daemon *server);
