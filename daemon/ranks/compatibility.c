/* Builds and compares the text that hosts must agree on. A model is identified by a hash of its content, since each
 * host has its own copy under a path of its own. */
#include "daemon/ranks/compatibility.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/version.h"
#include "daemon/log.h"
#include "daemon/ranks/message.h"
#include "model/checkpoint/safetensors.h"
#include "model/step.h"

enum { MIN_SECRET_BYTES = 16, MAX_SECRET_BYTES = 4096, SAMPLED_TENSORS = 512, SAMPLE_BYTES = 4096 };

static int read_key(const lt_config *config, uint8_t key[LT_KEY_BYTES], lt_error *error) {
    const char *path = config->secret_file;
    FILE *file = fopen(path, "re");
    if (!file)
        return lt_fail(error, -ENOENT, "cannot open the secret %s: %m", path);
    struct stat status;
    if (fstat(fileno(file), &status) == 0 && status.st_mode & S_IROTH)
        lt_log(LOG_WARNING, "every user of this host may read the secret %s", path);
    uint8_t secret[MAX_SECRET_BYTES + 1];
    size_t read = fread(secret, 1, sizeof secret, file), bytes = read;
    fclose(file);
    while (bytes > 0 && isspace(secret[bytes - 1]))
        bytes--;
    SHA256(secret, bytes, key);
    OPENSSL_cleanse(secret, sizeof secret);
    if (bytes < MIN_SECRET_BYTES || read > MAX_SECRET_BYTES)
        return lt_fail(error, -EINVAL, "the secret in %s must have %d to %d bytes; `openssl rand -hex 32` makes one",
                       path, MIN_SECRET_BYTES, MAX_SECRET_BYTES);
    return 0;
}

/* A file that is absent counts as empty. */
static uint64_t mix_file(uint64_t hash, const char *folder, const char *name) {
    char path[PATH_MAX + NAME_MAX], block[SAMPLE_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return hash;
    for (size_t bytes; (bytes = fread(block, 1, sizeof block, file)) > 0;)
        hash = XXH3_64bits_withSeed(block, bytes, hash);
    fclose(file);
    return hash;
}

/* Every tensor's name and size, and the first bytes of a few hundred, which tell two trainings apart. */
static int hash_weights(const char *folder, uint64_t *hash, lt_error *error) {
    lt_checkpoint checkpoint = {0};
    int status = lt_checkpoint_open(folder, &checkpoint, error);
    for (size_t i = 0; status == 0 && i < checkpoint.count; i++) {
        const lt_stored *tensor = &checkpoint.tensors[i];
        char sample[SAMPLE_BYTES];
        size_t bytes = i % (1 + checkpoint.count / SAMPLED_TENSORS) ? 0 : LT_MIN(tensor->bytes, sizeof sample);
        status = bytes ? lt_stored_read(tensor, 0, bytes, sample, error) : 0;
        *hash = XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), *hash + tensor->bytes);
        if (bytes && status == 0)
            *hash = XXH3_64bits_withSeed(sample, bytes, *hash);
    }
    lt_checkpoint_close(&checkpoint);
    return status;
}

int lt_compatibility_read(const lt_config *config, lt_compatibility *compatibility, lt_error *error) {
    *compatibility = (lt_compatibility){0};
    uint64_t weights = 0;
    int status = read_key(config, compatibility->key, error);
    if (status < 0 || (!config->synthetic_weights && (status = hash_weights(config->model, &weights, error)) < 0))
        return status;
    FILE *text = fmemopen(compatibility->text, sizeof compatibility->text - 1, "w");
    if (!text)
        return lt_fail(error, -ENOMEM, "out of memory");
    fprintf(text, "latentd's version=" LT_VERSION "\nthe format of steps=%zu.%zu.%zu.%zu\n", sizeof(lt_step_sequence),
            sizeof(lt_sampling), sizeof(lt_sampled), sizeof(lt_step_shape));
    lt_config_print_shared(config, text);
    fprintf(text, "the hash of the model's config=%016" PRIx64 "\nthe hash of the model's weights=%016" PRIx64 "\n",
            mix_file(mix_file(0, config->model, "config.json"), config->model, "hf_quant_config.json"), weights);
    fclose(text);
    return 0;
}

int lt_compatibility_compare(const char *coordinator, const char *joiner, lt_error *error) {
    while (*coordinator || *joiner) {
        int name = (int)strcspn(coordinator, "="), ours = (int)strcspn(coordinator, "\n");
        int theirs = (int)strcspn(joiner, "\n");
        if (name >= ours || strncmp(coordinator, joiner, name + 1) != 0)
            return lt_fail(error, -EPROTO, "the two hosts run different builds of latentd");
        if (ours != theirs || strncmp(coordinator, joiner, ours) != 0)
            return lt_fail(error, -EINVAL, "%.*s is %.*s on the coordinator, but %.*s on the joining host", name,
                           coordinator, ours - name - 1, coordinator + name + 1, theirs - name - 1, joiner + name + 1);
        coordinator += ours + (coordinator[ours] != '\0');
        joiner += theirs + (joiner[theirs] != '\0');
    }
    return 0;
}
