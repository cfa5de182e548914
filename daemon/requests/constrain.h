/* The constraint that a request puts on its reply: a schema, a regex, a list of texts, tool calls, or a least length.
 */
#pragma once

#include "daemon/requests/request.h"

/* Whether the request is likely to need a grammar, judged without parsing its tools. */
bool lt_may_need_grammar(const Lt__Generate *given);

/* Gives the request and its task their constraint, if they need one. A later choice copies that of the `first`, which
 * is NULL for the first itself. */
int lt_constrain(lt_request *request, const lt_request *first, lt_task *task, lt_reply_start start, const lt_chat *chat,
                 const lt_served *served);
