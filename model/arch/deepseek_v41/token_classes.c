/* Engram hashes classes of tokens, which no checkpoint stores: tokens share a class if their texts differ only in case,
 * accents, compatibility forms or the white space around them. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "model/arch/deepseek_v41/deepseek_v41.h"
#include "model/tokenizer/unicode.h"
#include "model/tokenizer/vocabulary.h"

static bool is_white_space(int32_t point) {
    utf8proc_category_t category = utf8proc_category(point);
    return (point >= '\t' && point <= '\r') || point == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

/* Lowers the case, makes one space of each run of blanks, and trims unless that space is all. Returns the new count. */
static size_t fold(int32_t *points, size_t count) {
    size_t end = 0, start = 0;
    for (size_t i = 0; i < count; i++) {
        bool is_blank = points[i] == ' ' || points[i] == '\t' || points[i] == '\r' || points[i] == '\n';
        if (!is_blank || end == 0 || points[end - 1] != ' ')
            points[end++] = is_blank ? ' ' : utf8proc_tolower(points[i]);
    }
    if (end == 1 && points[0] == ' ')
        return 1;
    while (end > 0 && is_white_space(points[end - 1]))
        end--;
    while (start < end && is_white_space(points[start]))
        start++;
    memmove(points, points + start, sizeof *points * (end - start));
    return end - start;
}

/* A token that is not whole characters goes by its spelling in the vocabulary. `scratch` has room for any token. */
static lt_string key_of(lt_string text, const char *spelling, int32_t *scratch, size_t room) {
    if (lt_utf8_valid_prefix(text) < text.size || memmem(text.data, text.size, LT_REPLACEMENT_CHARACTER, 3))
        return spelling ? (lt_string){spelling, strlen(spelling)} : text;
    utf8proc_ssize_t count =
        utf8proc_decompose((const uint8_t *)text.data, (utf8proc_ssize_t)text.size, scratch, (utf8proc_ssize_t)room - 1,
                           UTF8PROC_COMPAT | UTF8PROC_DECOMPOSE | UTF8PROC_STRIPMARK);
    count = count > 0 ? (utf8proc_ssize_t)fold(scratch, (size_t)count) : 0;
    return count ? (lt_string){(const char *)scratch, (size_t)utf8proc_reencode(scratch, count, 0)} : text;
}

static int32_t classify(const lt_vocabulary *vocabulary, json_t *entries, int32_t vocab, int32_t *class_of) {
    enum { LONGEST_DECOMPOSITION = 18 };
    size_t room = LONGEST_DECOMPOSITION * vocabulary->longest_bytes + 1;
    const char **spellings = (const char **)calloc((size_t)vocabulary->count + 1, sizeof *spellings);
    int32_t *scratch = calloc(room, sizeof *scratch);
    json_t *classes = json_object();
    bool has_memory = spellings && scratch && classes;
    for (void *at = json_object_iter(entries); at && has_memory; at = json_object_iter_next(entries, at))
        spellings[lt_json_index(json_object_iter_value(at), vocabulary->count)] = json_object_iter_key(at);
    for (int32_t id = 0; id < LT_MIN(vocabulary->count, vocab) && has_memory; id++) {
        lt_string key = key_of(lt_vocabulary_text(vocabulary, id), spellings[id], scratch, room);
        const char *bytes = key.size ? key.data : "";
        const json_t *known = json_object_getn(classes, bytes, key.size);
        class_of[id] = (int32_t)(known ? json_integer_value(known) : (json_int_t)json_object_size(classes));
        has_memory = known || json_object_setn_new_nocheck(classes, bytes, key.size, json_integer(class_of[id])) == 0;
    }
    int32_t count = has_memory ? (int32_t)json_object_size(classes) : -ENOMEM;
    json_decref(classes);
    free(scratch);
    free((void *)spellings);
    return count;
}

int32_t lt_classify_tokens(const char *model_dir, int32_t vocab, int32_t *class_of, lt_error *error) {
    json_t *file = NULL;
    lt_vocabulary vocabulary = {0};
    memset(class_of, 0, sizeof *class_of * vocab);
    int32_t result = lt_folder_read_json(model_dir, "tokenizer.json", &file, error);
    if (!result)
        result = lt_vocabulary_load(&vocabulary, file, error);
    if (!result && (result = classify(&vocabulary, lt_key(lt_key(file, "model"), "vocab"), vocab, class_of)) < 0)
        result = lt_fail(error, -ENOMEM, "out of memory");
    lt_vocabulary_release(&vocabulary);
    json_decref(file);
    return result;
}
