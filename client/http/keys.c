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

enum {
    MAX_LINE_BYTES = 4096,
    NAME_DIGEST_BYTES = 16,
    LABEL_DIGEST_DIGITS = 8,
    LEAST_KEY_BYTES = 16,
    LEAST_RANDOM_RUN = 8
};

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

bool lt_may_hold_a_key(const char *text) {
    for (size_t run; *(text += strcspn(text, LETTERS DIGITS)); text += run) {
        run = strspn(text, LETTERS DIGITS);
        if (run >= LEAST_RANDOM_RUN && strspn(text, LETTERS) < run && strspn(text, DIGITS) < run)
            return true;
    }
    return false;
}

/* The characters are those of a bearer token (RFC 6750), which leaves out quotes, commas and NAME=KEY. */
static bool looks_like_key(const char *key) {
    const char *padding = key + strspn(key, LETTERS DIGITS "-._~+/");
    return strlen(key) >= LEAST_KEY_BYTES && !padding[strspn(padding, "=")] && lt_may_hold_a_key(key);
}

/* The note's words, joined by dashes, and the start of the key's digest: the-build-farm-1a2b3c4d. A note that may be
 * a second key is not used. */
static void set_label(lt_tenant *tenant, const char *note) {
    char words[LT_LABEL_BYTES - LABEL_DIGEST_DIGITS] = "";
    note = lt_may_hold_a_key(note) ? "" : note;
    for (size_t run; *(note += strcspn(note, LETTERS DIGITS)); note += run) {
        run = strspn(note, LETTERS DIGITS);
        if (strlen(words) + run + 1 < sizeof words)
            snprintf(words + strlen(words), run + 2, "%.*s-", (int)run, note);
    }
    snprintf(tenant->label, sizeof tenant->label, "%s%.*s", *words ? words : "key-", LABEL_DIGEST_DIGITS, tenant->name);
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
    char *note = text + strspn(text, " \t");
    const char *key = strsep(&note, " \t");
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
    tenants[keys->count] = tenant_of(key, strlen(key));
    set_label(&tenants[keys->count++], note ? note : "");
    return 0;
}

static int read_file(const char *path, lt_keys *keys, lt_error *error) {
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

int lt_keys_read(const char *path, lt_keys *keys, lt_error *error) {
    lt_keys fresh = {0};
    int status = read_file(path, &fresh, error);
    lt_tenant *unused = fresh.tenants;
    if (status == 0) {
        pthread_mutex_lock(&keys->lock);
        unused = keys->tenants;
        keys->tenants = fresh.tenants;
        keys->count = fresh.count;
        pthread_mutex_unlock(&keys->lock);
    }
    free(unused);
    return status;
}

void lt_keys_release(lt_keys *keys) {
    free(keys->tenants);
}

bool lt_keys_admit(lt_keys *keys, const char *key, lt_tenant *tenant) {
    if (!key)
        return false;
    lt_tenant given = tenant_of(key, strlen(key));
    bool is_known = false;
    pthread_mutex_lock(&keys->lock);
    for (size_t i = 0; i < keys->count && !is_known; i++)
        if ((is_known = CRYPTO_memcmp(given.name, keys->tenants[i].name, sizeof given.name) == 0))
            *tenant = keys->tenants[i];
    pthread_mutex_unlock(&keys->lock);
    return is_known;
}
