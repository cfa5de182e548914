#include "client/http/keys.h"

#include "client/common/lines.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LINE_BYTES = 4096, NAME_DIGEST_BYTES = 16, LEAST_KEY_BYTES = 16, LEAST_RANDOM_RUN = 8 };

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

static lt_tenant tenant_of(const char *key, size_t size) {
    unsigned char sum[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)key, size, sum);
    lt_tenant tenant = {0};
    for (size_t i = 0; i < NAME_DIGEST_BYTES; i++)
        snprintf(tenant.name + 2 * i, 3, "%02x", sum[i]);
    return tenant;
}

/* Whether letters and digits mix in one run, as they do in hex, base64 and UUIDs, and do not in words or dates. */
static bool has_random_run(const char *key) {
    for (size_t run; *(key += strcspn(key, LETTERS DIGITS)); key += run) {
        run = strspn(key, LETTERS DIGITS);
        if (run >= LEAST_RANDOM_RUN && strspn(key, LETTERS) < run && strspn(key, DIGITS) < run)
            return true;
    }
    return false;
}

/* The characters are those of a bearer token (RFC 6750), which leaves out quotes, commas and NAME=KEY. */
static bool looks_like_key(const char *key) {
    const char *padding = key + strspn(key, LETTERS DIGITS "-._~+/");
    return strlen(key) >= LEAST_KEY_BYTES && !padding[strspn(padding, "=")] && has_random_run(key);
}

/* A message never quotes the line, which may be a key after all. */
static int add_line(lt_keys *keys, const lt_line *line, lt_error *error) {
    if (line->too_long)
        return lt_fail(error, -EINVAL, "line %zu is longer than %d bytes", line->number, MAX_LINE_BYTES);
    if (memchr(line->text, '\0', line->size) || memchr(line->text, '\r', line->size))
        return lt_fail(error, -EINVAL,
                       "line %zu has a NUL or a carriage return in it; save the file as UTF-8, with LF or CRLF",
                       line->number);
    char text[MAX_LINE_BYTES + 1];
    snprintf(text, sizeof text, "%.*s", (int)line->size, line->text);
    char *key = text + strspn(text, " \t");
    key[strcspn(key, " \t")] = '\0';
    if (!*key || *key == '#' || *key == ';' || !strncmp(key, "//", 2))
        return 0;
    if (!looks_like_key(key))
        return lt_fail(
            error, -EINVAL,
            "line %zu is neither a comment, which starts with #, nor a key, which is %d or more random letters "
            "and digits with a space before any note; `openssl rand -hex 16` makes one",
            line->number, LEAST_KEY_BYTES);
    lt_tenant *tenants = reallocarray(keys->tenants, keys->count + 1, sizeof *tenants);
    if (!tenants)
        return lt_fail(error, -ENOMEM, "out of memory");
    keys->tenants = tenants;
    tenants[keys->count++] = tenant_of(key, strlen(key));
    return 0;
}

int lt_keys_read(const char *path, lt_keys *keys, lt_error *error) {
    lt_lines lines = {.fd = open(path, O_RDONLY | O_CLOEXEC), .max_line_bytes = MAX_LINE_BYTES};
    if (lines.fd < 0)
        return lt_fail(error, -EIO, "cannot read %s: %s", path, strerror(errno));
    int result = 0;
    while (!lines.ended && result == 0) {
        if ((result = lt_lines_read(&lines)) < 0)
            lt_error_set(error, "%s", strerror(-result));
        for (lt_line line; result == 0 && lt_lines_next(&lines, &line);)
            result = add_line(keys, &line, error);
    }
    lt_lines_free(&lines);
    close(lines.fd);
    if (result < 0)
        return lt_fail(error, result, "cannot read %s: %s", path, error->message);
    return keys->count > 0 ? 0 : lt_fail(error, -EINVAL, "%s holds no key", path);
}

void lt_keys_release(lt_keys *keys) {
    free(keys->tenants);
    *keys = (lt_keys){0};
}

bool lt_keys_admit(const lt_keys *keys, const char *authorization, lt_tenant *tenant) {
    static const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return false;
    const char *key = authorization + strlen(scheme);
    key += strspn(key, " ");
    *tenant = tenant_of(key, strlen(key));
    bool is_known = false;
    for (size_t i = 0; i < keys->count; i++)
        is_known |= CRYPTO_memcmp(tenant, &keys->tenants[i], sizeof *tenant) == 0;
    return is_known;
}
