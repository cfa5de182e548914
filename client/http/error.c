#include "client/http/error.h"

#include "client/lib/request_keys.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

bool lt_http_fail(lt_http_error *error, unsigned status, const char *code, const char *format, ...) {
    *error = (lt_http_error){.status = status};
    snprintf(error->code, sizeof error->code, "%s", code);
    va_list args;
    va_start(args, format);
    vsnprintf(error->message, sizeof error->message, format, args);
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

bool lt_http_fail_from_daemon(lt_http_error *error, const latent_error *cause) {
    return lt_http_fail(error, status_for(cause->number), cause->code, "%s", cause->message);
}

bool lt_http_fail_no_memory(lt_http_error *error) {
    return lt_http_fail(error, 503, "out_of_memory", "the gateway is out of memory");
}

void lt_http_error_find_param(lt_http_error *error, const char *own_keys) {
    char key[sizeof error->param];
    snprintf(key, sizeof key, "%.*s", (int)strspn(error->message, "abcdefghijklmnopqrstuvwxyz_"), error->message);
    bool is_own = own_keys && lt_is_listed(own_keys, key);
    if (error->status == 400 && (is_own || lt_is_request_key(key))) /* the daemon knows a prompt's ids as `tokens` */
        snprintf(error->param, sizeof error->param, "%s", !is_own && !strcmp(key, "tokens") ? "prompt" : key);
}

bool lt_http_check_parsed(lt_http_error *error, int status, const lt_error *cause) {
    if (status == -ENOMEM)
        return lt_http_fail_no_memory(error);
    const char *code = status == -ENOTSUP ? "unsupported" : status == -EMSGSIZE ? "too_large" : "invalid_request";
    return status >= 0 || lt_http_fail(error, status_for(status), code, "%s", cause->message);
}
