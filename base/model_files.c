#include "base/model_files.h"

#include "base/integer.h"
#include "base/paths.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum { MAX_HASHED_BYTES = 64 << 20, BLOCK_BYTES = 64 << 10 };

bool lt_is_weights_file(const char *name) {
    const char *suffix = strrchr(name, '.');
    /* consolidated.safetensors is a second copy of the weights, in another engine's layout. */
    return suffix && !strcmp(suffix, ".safetensors") && name[0] != '.' && strstr(name, "consolidated") != name;
}

bool lt_is_model_file(const char *name) {
    static const char *const names[] = {
        "config.json",           "generation_config.json",  "hf_quant_config.json", "tokenizer.json",
        "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",  "model.safetensors.index.json",
    };
    for (size_t i = 0; i < LT_COUNT(names); i++)
        if (!strcmp(name, names[i]))
            return true;
    return lt_is_weights_file(name);
}

static uint64_t mix_block(uint64_t hash, int fd, off_t offset) {
    char block[BLOCK_BYTES];
    ssize_t size = pread(fd, block, sizeof block, offset);
    return XXH3_64bits_withSeed(block, size > 0 ? (size_t)size : 0, hash);
}

static uint64_t mix_file(uint64_t hash, const char *folder, const char *name) {
    lt_path path = lt_path_in(folder, name);
    struct stat file;
    int fd = stat(path.text, &file) == 0 && S_ISREG(file.st_mode) ? open(path.text, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return hash;
    hash = XXH3_64bits_withSeed(name, strlen(name), hash);
    if (file.st_size <= MAX_HASHED_BYTES) {
        for (off_t offset = 0; offset < file.st_size; offset += BLOCK_BYTES)
            hash = mix_block(hash, fd, offset);
    } else { /* the sample is for container images, whose files may all have one time */
        const int64_t facts[] = {file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec};
        hash = mix_block(XXH3_64bits_withSeed(facts, sizeof facts, hash), fd, file.st_size / 2);
    }
    close(fd);
    return hash;
}

uint64_t lt_model_files_fingerprint(const char *folder) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, versionsort);
    uint64_t hash = 0;
    for (int i = 0; i < count; i++) {
        if (lt_is_model_file(entries[i]->d_name))
            hash = mix_file(hash, folder, entries[i]->d_name);
        free(entries[i]);
    }
    free((void *)entries);
    return hash;
}
