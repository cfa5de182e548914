#include "client/lib/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/integer.h"

static const struct {
    int number;
    Lt__ErrorCode wire; /* 0 for failures that the library finds itself */
    const char *code;
} CODES[] = {
    {-EIO, LT__ERROR_CODE__INTERNAL, "internal"},
    {-EINVAL, LT__ERROR_CODE__INVALID_REQUEST, "invalid_request"},
    {-ENOTSUP, LT__ERROR_CODE__UNSUPPORTED, "unsupported"},
    {-E2BIG, LT__ERROR_CODE__CONTEXT_EXCEEDED, "context_exceeded"},
    {-EMSGSIZE, LT__ERROR_CODE__TOO_LARGE, "too_large"},
    {-EBUSY, LT__ERROR_CODE__OVERLOADED, "overloaded"},
    {-EAGAIN, LT__ERROR_CODE__UNAVAILABLE, "unavailable"},
    {-ENOBUFS, LT__ERROR_CODE__STALLED, "stalled"},
    {-ERANGE, LT__ERROR_CODE__NON_FINITE, "non_finite"},
    {-ECONNREFUSED, 0, "no_daemon"},
    {-EACCES, LT__ERROR_CODE__FORBIDDEN, "permission_denied"},
    {-EPROTONOSUPPORT, 0, "version_mismatch"},
    {-ETIMEDOUT, 0, "timeout"},
    {-ECONNRESET, 0, "disconnected"},
    {-EPROTO, 0, "protocol"},
    {-ENOMEM, 0, "out_of_memory"},
    {-EINTR, 0, "interrupted"},
};

void lt_client_error_set(latent_error *error, int number, const char *format, ...) {
    if (!error)
        return;
    const char *code = "system";
    for (size_t i = 0; i < LT_COUNT(CODES); i++)
        if (CODES[i].number == number)
            code = CODES[i].code;
    error->number = number;
    snprintf(error->code, sizeof error->code, "%s", code);
    va_list args;
    va_start(args, format);
    vsnprintf(error->message, sizeof error->message, format, args);
    va_end(args);
}

int lt_client_error_copy(latent_error *error, const latent_error *cause) {
    if (error && cause->number)
        *error = *cause;
    return cause->number;
}

void lt_client_error_from_wire(latent_error *error, const Lt__Error *wire) {
    int number = -EIO; /* for a newer daemon's codes too */
    for (size_t i = 0; i < LT_COUNT(CODES); i++)
        if (CODES[i].wire && CODES[i].wire == wire->code)
            number = CODES[i].number;
    lt_client_error_set(error, number, "%s", wire->message);
}
