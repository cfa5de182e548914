/* The gateway's log of requests. Any thread may call it. */
#pragma once

#include "client/http/outcome.h"

/* One entry in systemd's journal, with a field for each fact, if standard error goes there. Otherwise one line of
 * KEY=VALUE on standard error. */
void lt_journal_request(const lt_http_outcome *outcome);
