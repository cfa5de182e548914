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

enum { MAX_LINE_BYTES = 4096 };

static lt_tenant tenant_of(const char *key, size_t size) {
    unsigned char sum[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)key, size, sum);
    lt_tenant tenant;
    for (size_t i = 0; i < sizeof tenant.name / 2; i++)
        snprintf(tenant.name + 2 * i, 3, "%02x", sum[i]);
    return tenant;
}

static int add_line(lt_keys *keys, const lt_line *line) {
    if (line->too_long)
        return -EMSGSIZE;
    char text[MAX_LINE_BYTES + 1];
    snprintf(text, sizeof text, "%.*s", (int)line->size, line->text);
    const char *key = text + strspn(text, " \t");
    if (*key == '#' || !*key)
        return 0;
    lt_tenant *tenants = reallocarray(keys->tenants, keys->count + 1, sizeof *tenants);
    if (!tenants)
        return -ENOMEM;
    keys->tenants = tenants;
    tenants[keys->count++] = tenant_of(key, strcspn(key, " \t"));
    return 0;
}

int lt_keys_read(const char *path, lt_keys *keys, lt_error *error) {
    lt_lines lines = {.fd = open(path, O_RDONLY | O_CLOEXEC), .max_line_bytes = MAX_LINE_BYTES};
    if (lines.fd < 0)
        return lt_fail(error, -EIO, "cannot read %s: %s", path, strerror(errno));
    int result = 0;
    while (!lines.ended && result == 0) {
        result = lt_lines_read(&lines);
        for (lt_line line; result == 0 && lt_lines_next(&lines, &line);)
            result = add_line(keys, &line);
    }
    lt_lines_free(&lines);
    close(lines.fd);
    if (result < 0)
        return lt_fail(error, result, "cannot read %s: %s", path, strerror(-result));
    return keys->count > 0 ? 0 : lt_fail(error, -EINVAL, "%s holds no key", path);
}

void lt_keys_release(lt_keys *keys) {
    free(keys->tenants);
    *keys = (lt_keys){0};
}

bool lt_keys_admit(const lt_keys *keys, const char *authorization, lt_tenant *tenant) {
    static const char scheme[] = "Bearer ";
    *tenant = (lt_tenant){0};
    if (keys->count == 0)
        return true;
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
