#include "client/http/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool lt_problem_set(lt_problem *problem, unsigned status, const char *code, const char *format, ...) {
    *problem = (lt_problem){.status = status};
    snprintf(problem->code, sizeof problem->code, "%s", code);
    va_list args;
    va_start(args, format);
    vsnprintf(problem->message, sizeof problem->message, format, args);
    va_end(args);
    return false;
}

static unsigned status_for(int number) {
    switch (-number) {
    case EINVAL:
    case ENOTSUP:
    case E2BIG:
        return 400;
    case EMSGSIZE:
        return 413;
    case EBUSY:
        return 429;
    case ECONNREFUSED:
    case ECONNRESET:
    case EAGAIN:
    case ETIMEDOUT:
    case ENOMEM:
        return 503;
    default:
        return 500;
    }
}

bool lt_problem_from(lt_problem *problem, const latent_error *error) {
    /* Agent frameworks shorten their history when they see OpenAI's name for this. */
    const char *code = error->number == -E2BIG ? "context_length_exceeded" : error->code;
    return lt_problem_set(problem, status_for(error->number), code, "%s", error->message);
}

bool lt_problem_no_memory(lt_problem *problem) {
    return lt_problem_set(problem, 503, "out_of_memory", "the gateway is out of memory");
}

void lt_problem_write(lt_buffer *out, const lt_problem *problem) {
    const char *type = problem->status == 429   ? "rate_limit_error"
                       : problem->status >= 500 ? "server_error"
                                                : "invalid_request_error";
    lt_buffer_put(out, "{\"error\":{\"message\":");
    lt_buffer_quote(out, problem->message, strlen(problem->message));
    lt_buffer_print(out, ",\"type\":\"%s\",\"code\":\"%s\",\"param\":", type, problem->code);
    if (problem->param[0])
        lt_buffer_quote(out, problem->param, strlen(problem->param));
    else
        lt_buffer_put(out, "null");
    lt_buffer_put(out, "}}");
}
