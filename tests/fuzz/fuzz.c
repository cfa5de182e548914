#include "tests/fuzz/fuzz.h"

#include <dirent.h>
#include <fcntl.h>
#include <jansson.h>
#include <limits.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/integer.h"
#include "model/chat/text.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

enum { TENSOR_BYTES = 4 << 20 };

lt_string fuzz_take(lt_string *input, size_t size) {
    lt_string taken = {input->data, LT_MIN(size, input->size)};
    *input = (lt_string){input->data + taken.size, input->size - taken.size};
    return taken;
}

uint8_t fuzz_take_byte(lt_string *input) {
    return input->size ? (uint8_t)*fuzz_take(input, 1).data : 0;
}

bool fuzz_is_utf8(lt_string text) {
    while (text.size) {
        int32_t code;
        ssize_t size = utf8proc_iterate((const uint8_t *)text.data, (ssize_t)text.size, &code);
        if (size < 0)
            return false;
        fuzz_take(&text, (size_t)size);
    }
    return true;
}

/* ---- Files ---- */

static char folder[] = "/tmp/latent-fuzz-XXXXXX";
static DIR *listing;

static void empty_folder(void) {
    fuzz_folder();
    rewinddir(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
}

static void remove_folder(void) {
    empty_folder();
    rmdir(folder);
}

const char *fuzz_folder(void) {
    if (!listing) {
        REQUIRE(mkdtemp(folder));
        listing = opendir(folder);
        REQUIRE(listing && atexit(remove_folder) == 0);
    }
    return folder;
}

static int create(const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", fuzz_folder(), name);
    unlink(path); /* ext4 would write a truncated file to the disk on closing it */
    int fd = creat(path, 0600);
    REQUIRE(fd >= 0);
    return fd;
}

void fuzz_write_file(const char *name, const void *data, size_t size) {
    int fd = create(name);
    REQUIRE(write(fd, data, size) == (ssize_t)size);
    close(fd);
}

static void write_member(const char *name, const json_t *member) {
    char *text = json_dumps(member, JSON_COMPACT | JSON_ENCODE_ANY);
    uint64_t size = strlen(text);
    int fd = create(name);
    if (strcmp(strrchr(name, '.'), ".safetensors") == 0)
        REQUIRE(write(fd, &size, sizeof size) == sizeof size && ftruncate(fd, sizeof size + size + TENSOR_BYTES) == 0);
    REQUIRE(write(fd, text, size) == (ssize_t)size);
    close(fd);
    free(text);
}

void fuzz_write_folder(const uint8_t *data, size_t size, const char *const *names) {
    empty_folder();
    json_t *files = json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL);
    if (!json_is_object(files))
        fuzz_write_file(names[0], data, size);
    for (; *names; names++)
        if (json_object_get(files, *names))
            write_member(*names, json_object_get(files, *names));
    json_decref(files);
}

/* ---- Mutation ---- */

/* A member of an object, or an element of an array. */
typedef struct place {
    json_t *parent, *value;
    const char *key;
    size_t index;
} place;

/* Walks down at random. Unlike an even choice among all values, it does not spend itself on a vocabulary. */
static place pick(json_t *root, unsigned *seed) {
    place at = {.value = root};
    for (size_t count; (count = json_object_size(at.value) + json_array_size(at.value));) {
        at = (place){.parent = at.value, .index = (size_t)rand_r(seed) % count};
        void *member = json_object_iter(at.parent);
        for (size_t i = 0; member && i < at.index; i++)
            member = json_object_iter_next(at.parent, member);
        at.key = json_object_iter_key(member);
        at.value = member ? json_object_iter_value(member) : json_array_get(at.parent, at.index);
        if (at.parent != root && rand_r(seed) % 8 == 0)
            break;
    }
    return at;
}

static json_t *mutated_string(const json_t *value) {
    uint8_t text[512];
    size_t size = LT_MIN(json_string_length(value), sizeof text);
    memcpy(text, json_string_value(value), size);
    return json_stringn((const char *)text, LLVMFuzzerMutate(text, size, sizeof text));
}

/* NULL removes the value. */
static json_t *replacement(json_t *root, const json_t *value, unsigned *seed) {
    static const char *const oddities[] = {"null",  "true",   "false", "0",  "-1", "0.5",
                                           "1e308", "1e-320", "\"\"",  "[]", "{}", "9223372036854775807"};
    switch (rand_r(seed) % 6) {
    case 0:
        return NULL;
    case 1:
        return json_loads(oddities[(size_t)rand_r(seed) % LT_COUNT(oddities)], JSON_DECODE_ANY, NULL);
    case 2:
        return json_deep_copy(pick(root, seed).value);
    case 3: {
        json_int_t power = 1LL << (rand_r(seed) % 2 ? rand_r(seed) % 20 : rand_r(seed) % 63);
        return json_integer(power - rand_r(seed) % 2);
    }
    default:
        if (json_is_string(value))
            return mutated_string(value);
        return json_is_boolean(value) ? json_boolean(json_is_false(value)) : json_integer(rand_r(seed) % 300);
    }
}

size_t fuzz_mutate_json(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    json_t *root = rand_r(&seed) % 8 ? json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL) : NULL;
    place at = pick(root, &seed);
    json_t *fresh = at.parent ? replacement(root, at.value, &seed) : NULL;
    if (at.key)
        fresh ? json_object_set_new(at.parent, at.key, fresh) : json_object_del(at.parent, at.key);
    else if (at.parent)
        fresh ? json_array_set_new(at.parent, at.index, fresh) : json_array_remove(at.parent, at.index);
    size_t fresh_size = at.parent ? json_dumpb(root, (char *)data, max_size, JSON_COMPACT) : 0;
    json_decref(root);
    return fresh_size && fresh_size <= max_size ? fresh_size : LLVMFuzzerMutate(data, size, max_size);
}

/* ---- The model ---- */

lt_text *fuzz_text(unsigned format) {
    static const char *const formats[FUZZ_FORMATS] = {"v3.1", "v2", "v3",      "r1",   "chatml",
                                                      "v3.2", "v4", "v4-0731", "v4.1", "v4.1-1017"};
    static lt_text *texts[LT_COUNT(formats)];
    format %= LT_COUNT(formats);
    const char *model = getenv("LATENT_FUZZ_MODEL");
    REQUIRE(texts[format] || (model && lt_text_open(model, formats[format], &texts[format], NULL) == 0));
    return texts[format];
}
