#include "model/tokenizer/vocabulary.h"

#include "base/integer.h"

#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_TOKENS = 1 << 22, ALPHABET_END = 256 + 68 };

/* Byte-level vocabularies spell a printable Latin-1 byte as itself and the others as U+0100 onwards. */
static void make_byte_decoder(int16_t byte_of[ALPHABET_END]) {
    for (int byte = 0, next = 256; byte < 256; byte++) {
        bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
        byte_of[byte] = (int16_t)(printable ? byte : -1);
        if (!printable)
            byte_of[next++] = (int16_t)byte;
    }
}

/* Writes at most spelling.size bytes. A spelling outside the alphabet stands for itself. */
static size_t decode_byte_level(const int16_t *byte_of, lt_string spelling, char *bytes) {
    size_t size = 0;
    for (size_t at = 0; at < spelling.size;) {
        int32_t letter;
        at += utf8proc_iterate((const uint8_t *)spelling.data + at, (utf8proc_ssize_t)(spelling.size - at), &letter);
        if (!byte_of || letter < 0 || letter >= ALPHABET_END || byte_of[letter] < 0) {
            memcpy(bytes, spelling.data, spelling.size);
            return spelling.size;
        }
        bytes[size++] = (char)byte_of[letter];
    }
    return size;
}

static int set_text(lt_vocabulary *vocabulary, int32_t id, const int16_t *byte_of, lt_string spelling) {
    lt_buffer *bytes = &vocabulary->bytes;
    if (bytes->size + spelling.size > UINT32_MAX || lt_buffer_reserve(bytes, spelling.size) < 0)
        return -ENOMEM;
    size_t size = decode_byte_level(byte_of, spelling, bytes->bytes + bytes->size);
    vocabulary->tokens[id] = (lt_token){.offset = (uint32_t)bytes->size, .size = (uint32_t)size};
    vocabulary->longest_bytes = LT_MAX(vocabulary->longest_bytes, size);
    bytes->size += size;
    return 0;
}

static int count_ids(lt_vocabulary *vocabulary, json_t *entries, lt_error *error) {
    const char *spelling;
    size_t index;
    json_t *value;
    json_object_foreach(entries, spelling, value) {
        int32_t id = lt_json_index(value, MAX_TOKENS);
        if (id < 0)
            return lt_fail(error, -EINVAL, "the id of \"%s\" is not a number below %d", spelling, MAX_TOKENS);
        vocabulary->count = LT_MAX(vocabulary->count, id + 1);
    }
    json_array_foreach(vocabulary->added, index, value) {
        int32_t id = lt_json_index(json_object_get(value, "id"), MAX_TOKENS);
        if (id < 0 || lt_json_text(json_object_get(value, "content")).size == 0)
            return lt_fail(error, -EINVAL, "added token %zu needs content and an id below %d", index, MAX_TOKENS);
        vocabulary->count = LT_MAX(vocabulary->count, id + 1);
    }
    return 0;
}

static int add_token(lt_vocabulary *vocabulary, const json_t *entry, lt_error *error) {
    static const char *const unsupported[] = {"lstrip", "rstrip", "single_word"};
    lt_added_token added = {lt_json_text(json_object_get(entry, "content")),
                            lt_json_index(json_object_get(entry, "id"), MAX_TOKENS)};
    for (size_t i = 0; i < LT_COUNT(unsupported); i++)
        if (json_is_true(json_object_get(entry, unsupported[i])))
            return lt_fail(error, -ENOTSUP, "added token %s: %s is not supported", added.text.data, unsupported[i]);
    lt_token *token = &vocabulary->tokens[added.id];
    if (token->is_added && !lt_string_equal(lt_vocabulary_text(vocabulary, added.id), added.text))
        return lt_fail(error, -EINVAL, "added token %s has the id %d, which another has", added.text.data, added.id);
    if (token->size == 0 && set_text(vocabulary, added.id, NULL, added.text) < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    token->is_added = true;
    token->special = json_is_true(json_object_get(entry, "special"));
    /* DeepSeek's role, tool and think tokens are not flagged special; their brackets give them away. */
    token->marker = token->special || strpbrk(added.text.data, "<[") || strstr(added.text.data, "｜");
    lt_added_set *set = token->marker ? &vocabulary->markers : &vocabulary->words;
    set->tokens[set->count++] = added;
    set->first_bytes[(uint8_t)added.text.data[0]] = true;
    return 0;
}

static int compare_added(const void *a, const void *b) {
    lt_string left = ((const lt_added_token *)a)->text, right = ((const lt_added_token *)b)->text;
    int order = memcmp(left.data, right.data, LT_MIN(left.size, right.size));
    return order ? order : (left.size > right.size) - (left.size < right.size);
}

int lt_vocabulary_load(lt_vocabulary *vocabulary, const json_t *file, lt_error *error) {
    json_t *entries = json_object_get(json_object_get(file, "model"), "vocab"), *value;
    if (json_object_size(entries) == 0)
        return lt_fail(error, -EINVAL, "model.vocab is missing");
    vocabulary->added = json_incref(json_object_get(file, "added_tokens"));
    int status = count_ids(vocabulary, entries, error);
    if (status < 0)
        return status;
    size_t added_count = json_array_size(vocabulary->added);
    vocabulary->tokens = calloc((size_t)vocabulary->count + 1, sizeof(lt_token));
    vocabulary->markers.tokens = calloc(added_count + 1, sizeof(lt_added_token));
    vocabulary->words.tokens = calloc(added_count + 1, sizeof(lt_added_token));
    if (!vocabulary->tokens || !vocabulary->markers.tokens || !vocabulary->words.tokens)
        return lt_fail(error, -ENOMEM, "out of memory");

    int16_t byte_of[ALPHABET_END];
    make_byte_decoder(byte_of);
    const char *spelling;
    json_object_foreach(entries, spelling, value) {
        int32_t id = lt_json_index(value, MAX_TOKENS);
        if (vocabulary->tokens[id].size > 0)
            return lt_fail(error, -EINVAL, "model.vocab gives id %d twice", id);
        if (set_text(vocabulary, id, byte_of, lt_string_of(spelling)) < 0)
            return lt_fail(error, -ENOMEM, "out of memory");
    }
    for (size_t i = 0; i < added_count && status == 0; i++)
        status = add_token(vocabulary, json_array_get(vocabulary->added, i), error);
    qsort(vocabulary->markers.tokens, vocabulary->markers.count, sizeof(lt_added_token), compare_added);
    qsort(vocabulary->words.tokens, vocabulary->words.count, sizeof(lt_added_token), compare_added);
    return status;
}

void lt_vocabulary_release(lt_vocabulary *vocabulary) {
    free(vocabulary->tokens);
    free(vocabulary->bytes.bytes);
    free(vocabulary->markers.tokens);
    free(vocabulary->words.tokens);
    json_decref(vocabulary->added);
}

lt_string lt_vocabulary_text(const lt_vocabulary *vocabulary, int32_t id) {
    if (id < 0 || id >= vocabulary->count)
        return lt_string_of("");
    return (lt_string){vocabulary->bytes.bytes + vocabulary->tokens[id].offset, vocabulary->tokens[id].size};
}

int32_t lt_vocabulary_marker(const lt_vocabulary *vocabulary, lt_string text) {
    const lt_added_token key = {.text = text};
    const lt_added_set *set = &vocabulary->markers;
    const lt_added_token *found = bsearch(&key, set->tokens, set->count, sizeof key, compare_added);
    return found ? found->id : -1;
}

/* Among tokens that agree on their first `depth` bytes, the first whose next byte is at least `byte`. */
static size_t first_from(const lt_added_set *set, size_t low, size_t high, size_t depth, int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        lt_string text = set->tokens[middle].text;
        if (text.size <= depth || (uint8_t)text.data[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const lt_added_token *longest_prefix(const lt_added_set *set, lt_string text) {
    const lt_added_token *longest = NULL;
    size_t low = 0, high = set->count;
    for (size_t depth = 0; depth < text.size && low < high; depth++) {
        int byte = (uint8_t)text.data[depth];
        low = first_from(set, low, high, depth, byte);
        high = first_from(set, low, high, depth, byte + 1);
        if (low < high && set->tokens[low].text.size == depth + 1)
            longest = &set->tokens[low];
    }
    return longest;
}

const lt_added_token *lt_added_find(const lt_added_set *set, lt_string text, size_t *offset) {
    for (size_t at = 0; set->count > 0 && at < text.size; at++) {
        if (!set->first_bytes[(uint8_t)text.data[at]])
            continue;
        const lt_added_token *found = longest_prefix(set, lt_string_slice(text, at, text.size));
        if (found) {
            *offset = at;
            return found;
        }
    }
    return NULL;
}
