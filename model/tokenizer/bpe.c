#include "model/tokenizer/bpe.h"

#include "base/integer.h"

#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

enum { WINDOW_BYTES = 512 };

/* A node in the linked list of a piece's tokens, stored at the offset of its first byte. */
typedef struct lt_symbol {
    int32_t id;
    uint32_t previous, next;
    uint32_t rank; /* of the merge with the next symbol; 0 if there is none */
    int32_t merged;
} lt_symbol;

static lt_merge *merge_slot(const lt_bpe *bpe, int32_t left, int32_t right) {
    size_t at = (((uint64_t)left << 32 | (uint32_t)right) * 0x9E3779B97F4A7C15u) >> 36;
    for (;; at++) {
        lt_merge *slot = &bpe->merges[at & bpe->merge_mask];
        if (slot->rank == 0 || (slot->left == left && slot->right == right))
            return slot;
    }
}

static int32_t *vocabulary_slot(const lt_bpe *bpe, lt_string text) {
    for (size_t at = XXH3_64bits(text.data, text.size);; at++) {
        int32_t *slot = &bpe->token_ids[at & bpe->token_mask];
        if (*slot < 0 || lt_string_equal(lt_vocabulary_text(bpe->vocabulary, *slot), text))
            return slot;
    }
}

static size_t table_size(size_t entries) {
    size_t size = 2;
    while (size < 2 * entries)
        size *= 2;
    return size;
}

/* A merge is written "a b" or ["a", "b"]. */
static bool read_merge_pair(const json_t *entry, lt_string *left, lt_string *right) {
    if (json_is_array(entry)) {
        *left = lt_json_text(json_array_get(entry, 0));
        *right = lt_json_text(json_array_get(entry, 1));
    } else {
        lt_string text = lt_json_text(entry);
        const char *space = memchr(text.data, ' ', text.size);
        if (!space)
            return false;
        *left = lt_string_slice(text, 0, space - text.data);
        *right = lt_string_slice(text, left->size + 1, text.size);
    }
    return left->size > 0 && right->size > 0;
}

static int32_t vocabulary_id(const json_t *entries, lt_string spelling) {
    return lt_json_index(json_object_getn(entries, spelling.data, spelling.size), INT32_MAX);
}

static int add_merge(lt_bpe *bpe, const json_t *model, size_t index, lt_buffer *joined, lt_error *error) {
    const json_t *entries = json_object_get(model, "vocab");
    lt_string left, right;
    if (!read_merge_pair(json_array_get(json_object_get(model, "merges"), index), &left, &right))
        return lt_fail(error, -EINVAL, "merge %zu is not a pair of tokens", index);
    joined->size = 0;
    if (lt_buffer_append(joined, left) < 0 || lt_buffer_append(joined, right) < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    lt_merge merge = {vocabulary_id(entries, left), vocabulary_id(entries, right),
                      vocabulary_id(entries, lt_buffer_view(joined)), (uint32_t)index + 1};
    const lt_token *tokens = bpe->vocabulary->tokens;
    if (merge.left < 0 || merge.right < 0 || merge.merged < 0 ||
        tokens[merge.left].size + tokens[merge.right].size != tokens[merge.merged].size)
        return lt_fail(error, -EINVAL, "merge %zu names a token that is not in the vocabulary", index);
    if (!tokens[merge.merged].marker)
        *merge_slot(bpe, merge.left, merge.right) = merge;
    return 0;
}

static int refuse_option(const json_t *model, const char *key, lt_error *error) {
    const json_t *value = json_object_get(model, key);
    bool is_set = json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) > 0;
    return is_set ? lt_fail(error, -ENOTSUP, "model.%s is not supported", key) : 0;
}

static int check_model(const json_t *model, lt_error *error) {
    if (refuse_option(model, "dropout", error) < 0 || refuse_option(model, "continuing_subword_prefix", error) < 0 ||
        refuse_option(model, "end_of_word_suffix", error) < 0)
        return -ENOTSUP;
    return json_is_array(json_object_get(model, "merges")) ? 0 : lt_fail(error, -EINVAL, "model.merges is missing");
}

/* These options apply only to a byte without a token. UTF-8 never has C0, C1, or F5 and above. */
static int check_fallbacks(const lt_bpe *bpe, const json_t *model, lt_error *error) {
    for (int byte = 0; byte < 0xF5; byte++)
        if (bpe->byte_tokens[byte] < 0 && byte != 0xC0 && byte != 0xC1)
            return refuse_option(model, "unk_token", error) < 0 ? -ENOTSUP
                                                                : refuse_option(model, "byte_fallback", error);
    return 0;
}

static void index_tokens(lt_bpe *bpe, json_t *entries) {
    memset(bpe->byte_tokens, -1, sizeof bpe->byte_tokens);
    for (void *entry = json_object_iter(entries); entry; entry = json_object_iter_next(entries, entry)) {
        int32_t id = lt_json_index(json_object_iter_value(entry), INT32_MAX);
        lt_string text = lt_vocabulary_text(bpe->vocabulary, id);
        if (text.size == 0 || bpe->vocabulary->tokens[id].marker)
            continue;
        uint8_t first = (uint8_t)text.data[0];
        bpe->longest_from[first] = LT_MAX(bpe->longest_from[first], (uint32_t)text.size);
        if (text.size == 1)
            bpe->byte_tokens[first] = id;
        if (bpe->token_ids)
            *vocabulary_slot(bpe, text) = id;
    }
}

int lt_bpe_load(lt_bpe *bpe, const lt_vocabulary *vocabulary, const json_t *model, lt_error *error) {
    int status = check_model(model, error);
    if (status < 0)
        return status;
    size_t merge_count = json_array_size(json_object_get(model, "merges"));
    bpe->vocabulary = vocabulary;
    bpe->merge_mask = table_size(merge_count) - 1;
    if (!(bpe->merges = calloc(bpe->merge_mask + 1, sizeof *bpe->merges)))
        return lt_fail(error, -ENOMEM, "out of memory");
    if (json_is_true(json_object_get(model, "ignore_merges"))) {
        size_t slots = table_size((size_t)vocabulary->count);
        if (!(bpe->token_ids = malloc(slots * sizeof *bpe->token_ids)))
            return lt_fail(error, -ENOMEM, "out of memory");
        memset(bpe->token_ids, -1, slots * sizeof *bpe->token_ids);
        bpe->token_mask = slots - 1;
    }
    index_tokens(bpe, json_object_get(model, "vocab"));
    status = check_fallbacks(bpe, model, error);
    lt_buffer joined = {0};
    for (size_t i = 0; i < merge_count && status == 0; i++)
        status = add_merge(bpe, model, i, &joined, error);
    free(joined.bytes);
    return status;
}

void lt_bpe_release(lt_bpe *bpe) {
    free(bpe->merges);
    free(bpe->token_ids);
}

void lt_bpe_scratch_release(lt_bpe_scratch *scratch) {
    free(scratch->symbols);
    free(scratch->queue);
    free(scratch->encodable.bytes);
}

static int reserve_symbols(lt_bpe_scratch *scratch, size_t count) {
    if (count <= scratch->capacity)
        return 0;
    free(scratch->symbols);
    free(scratch->queue);
    size_t capacity = 2 * count;
    scratch->symbols = calloc(capacity, sizeof *scratch->symbols);
    /* Every merge takes one pair from the queue and adds at most two. */
    scratch->queue = calloc(2 * capacity, sizeof *scratch->queue);
    scratch->capacity = scratch->symbols && scratch->queue && count < UINT32_MAX ? capacity : 0;
    return scratch->capacity ? 0 : -ENOMEM;
}

/* The queue is a binary heap of rank << 32 | offset: the lowest rank comes first, and the leftmost of those. */
static void queue_push(lt_bpe_scratch *scratch, uint64_t key) {
    size_t at = scratch->queued++;
    for (; at > 0 && scratch->queue[(at - 1) / 2] > key; at = (at - 1) / 2)
        scratch->queue[at] = scratch->queue[(at - 1) / 2];
    scratch->queue[at] = key;
}

static uint64_t queue_pop(lt_bpe_scratch *scratch) {
    uint64_t *queue = scratch->queue;
    size_t count = --scratch->queued, at = 0;
    uint64_t first = queue[0], last = queue[count];
    for (size_t child = 1; child < count; at = child, child = 2 * child + 1) {
        child += queue[child + 1] < queue[child];
        if (queue[child] >= last)
            break;
        queue[at] = queue[child];
    }
    queue[at] = last;
    return first;
}

static void queue_pair(const lt_bpe *bpe, lt_bpe_scratch *scratch, uint32_t at, uint32_t end) {
    lt_symbol *symbol = &scratch->symbols[at];
    symbol->rank = 0;
    if (symbol->next == end)
        return;
    const lt_merge *merge = merge_slot(bpe, symbol->id, scratch->symbols[symbol->next].id);
    symbol->rank = merge->rank;
    symbol->merged = merge->merged;
    if (merge->rank)
        queue_push(scratch, (uint64_t)merge->rank << 32 | at);
}

/* Leaves the tokens of non-empty `text` as a list that starts at scratch->symbols[0]. */
static int merge_all(const lt_bpe *bpe, lt_bpe_scratch *scratch, lt_string text) {
    if (reserve_symbols(scratch, text.size) < 0)
        return -ENOMEM;
    lt_symbol *symbols = scratch->symbols;
    uint32_t end = (uint32_t)text.size;
    for (uint32_t at = 0; at < end; at++)
        symbols[at] = (lt_symbol){.id = bpe->byte_tokens[(uint8_t)text.data[at]], .previous = at - 1, .next = at + 1};
    for (uint32_t at = 0; at < end; at++)
        queue_pair(bpe, scratch, at, end);
    while (scratch->queued > 0) {
        uint64_t key = queue_pop(scratch);
        uint32_t at = (uint32_t)key;
        lt_symbol *symbol = &symbols[at];
        if (symbol->rank != key >> 32)
            continue; /* one of the pair has merged with something else since */
        lt_symbol *absorbed = &symbols[symbol->next];
        absorbed->rank = 0;
        symbol->id = symbol->merged;
        symbol->next = absorbed->next;
        if (symbol->next != end)
            symbols[symbol->next].previous = at;
        queue_pair(bpe, scratch, at, end);
        if (at > 0)
            queue_pair(bpe, scratch, symbol->previous, end);
    }
    return 0;
}

/* Merges a long piece one window at a time, in linear time and little memory, with exactly the result of merging it
 * whole. A list of tokens is the encoding of its text if every two neighbours are the encoding of theirs. So each
 * window starts some tokens back, and goes further back until it reproduces the first of them. */
static int merge_in_windows(const lt_bpe *bpe, lt_bpe_scratch *scratch, lt_string piece, lt_token_list *tokens) {
    size_t first_token = tokens->count, window = WINDOW_BYTES;
    for (size_t done = 0; done < piece.size;) {
        size_t start = done, end = LT_MIN(done + window, piece.size);
        for (size_t back = 2;; back *= 2) {
            for (size_t i = 0; i < back && start > 0; i++)
                start -= bpe->vocabulary->tokens[tokens->ids[--tokens->count]].size;
            if (merge_all(bpe, scratch, lt_string_slice(piece, start, end)) < 0)
                return -ENOMEM;
            if (tokens->count == first_token || scratch->symbols[0].id == tokens->ids[tokens->count])
                break;
        }
        for (size_t at = 0; at < end - start; at = scratch->symbols[at].next)
            if (lt_token_list_append(tokens, scratch->symbols[at].id) < 0)
                return -ENOMEM;
        window = LT_MAX(window, 2 * (done - start)); /* going back must stay the smaller part of the work */
        done = end;
    }
    return 0;
}

int lt_bpe_encode(const lt_bpe *bpe, lt_bpe_scratch *scratch, lt_string piece, size_t max_tokens,
                  lt_token_list *tokens) {
    int32_t whole = bpe->token_ids && piece.size <= bpe->vocabulary->longest_bytes ? *vocabulary_slot(bpe, piece) : -1;
    if (whole >= 0)
        return tokens->count < max_tokens ? lt_token_list_append(tokens, whole) : -E2BIG;

    /* Hugging Face's tokenizer leaves out a byte that has no token, and merges across the gap. */
    if (lt_buffer_reserve(&scratch->encodable, piece.size) < 0)
        return -ENOMEM;
    size_t size = 0, longest = 1;
    for (size_t i = 0; i < piece.size; i++) {
        uint8_t byte = (uint8_t)piece.data[i];
        scratch->encodable.bytes[size] = (char)byte;
        size += bpe->byte_tokens[byte] >= 0;
        longest = LT_MAX(longest, bpe->longest_from[byte]);
    }
    if (tokens->count + size / longest > max_tokens)
        return -E2BIG;
    int status = merge_in_windows(bpe, scratch, (lt_string){scratch->encodable.bytes, size}, tokens);
    return status == 0 && tokens->count > max_tokens ? -E2BIG : status;
}
