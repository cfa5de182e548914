#include "hub/digest.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { GIT_DIGITS = 40, READ_BYTES = 1 << 18 };

void lt_digest_start(EVP_MD_CTX *sum, const char *digest, int64_t size_bytes) {
    bool git_blob = strlen(digest) == GIT_DIGITS;
    EVP_DigestInit_ex(sum, git_blob ? EVP_sha1() : EVP_sha256(), NULL);
    if (git_blob) {
        char header[32];
        int length = snprintf(header, sizeof header, "blob %" PRId64, size_bytes);
        EVP_DigestUpdate(sum, header, (size_t)length + 1);
    }
}

int64_t lt_digest_read(const lt_hub *hub, EVP_MD_CTX *sum, int fd, _Atomic int64_t *counter) {
    char bytes[READ_BYTES];
    for (int64_t total = 0; !hub->cancelled;) {
        ssize_t size = read(fd, bytes, sizeof bytes);
        if (size <= 0)
            return size < 0 ? -1 : total;
        EVP_DigestUpdate(sum, bytes, (size_t)size);
        total += size;
        *counter += size;
    }
    return -1;
}

void lt_digest_finish(EVP_MD_CTX *sum, char hex[LT_DIGEST_BYTES]) {
    unsigned char bytes[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    EVP_DigestFinal_ex(sum, bytes, &size);
    hex[0] = '\0';
    for (size_t i = 0; i < size; i++)
        snprintf(hex + 2 * i, 3, "%02x", bytes[i]);
}

bool lt_digest_matches(const lt_hub *hub, const char *path, int64_t size_bytes, const char *digest,
                       _Atomic int64_t *counter) {
    struct stat facts;
    if (!digest[0] || stat(path, &facts) < 0 || !S_ISREG(facts.st_mode) || facts.st_size != size_bytes)
        return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    char hex[LT_DIGEST_BYTES] = "";
    EVP_MD_CTX *sum = EVP_MD_CTX_new();
    if (sum) {
        lt_digest_start(sum, digest, size_bytes);
        if (lt_digest_read(hub, sum, fd, counter) == size_bytes)
            lt_digest_finish(sum, hex);
    }
    EVP_MD_CTX_free(sum);
    close(fd);
    return strcmp(hex, digest) == 0;
}
