#include "model/tokenizer/memo.h"

#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

void lt_memo_release(lt_memo *memo) {
    free(memo->ids);
    free(memo->table);
}

lt_memo_run lt_memo_key(lt_string text) {
    XXH128_hash_t hash = XXH3_128bits(text.data, text.size);
    return (lt_memo_run){.hash = {hash.low64, hash.high64}};
}

lt_memo_run lt_memo_key_with(lt_memo_run key, lt_string more) {
    XXH128_hash_t hash = XXH3_128bits_withSeed(more.data, more.size, key.hash[0]);
    return (lt_memo_run){.hash = {hash.low64, hash.high64 ^ key.hash[1]}};
}

/* The slot that has the key, or the free one where it belongs. */
static lt_memo_run *slot_of(const lt_memo *memo, const lt_memo_run *key) {
    for (size_t i = key->hash[0];; i++) {
        lt_memo_run *slot = &memo->table[i & (memo->slots - 1)];
        if (slot->count == 0 || memcmp(slot->hash, key->hash, sizeof key->hash) == 0)
            return slot;
    }
}

const lt_memo_run *lt_memo_find(const lt_memo *memo, const lt_memo_run *key) {
    const lt_memo_run *slot = memo->table ? slot_of(memo, key) : NULL;
    return slot && slot->count > 0 ? slot : NULL;
}

int lt_memo_renew(lt_memo *memo, const lt_token_list *tokens, const lt_memo_run *runs, size_t count) {
    lt_memo fresh = {.slots = 1, .tokenized_bytes = memo->tokenized_bytes};
    while (fresh.slots <= 2 * count)
        fresh.slots *= 2;
    size_t id_bytes = tokens->count * sizeof *fresh.ids;
    fresh.bytes = id_bytes + fresh.slots * sizeof *fresh.table;
    fresh.ids = malloc(id_bytes + 1);
    fresh.table = calloc(fresh.slots, sizeof *fresh.table);
    if (!fresh.ids || !fresh.table) {
        lt_memo_release(&fresh);
        return -ENOMEM;
    }
    if (id_bytes > 0)
        memcpy(fresh.ids, tokens->ids, id_bytes);
    for (size_t i = 0; i < count; i++)
        *slot_of(&fresh, &runs[i]) = runs[i];
    lt_memo_release(memo);
    *memo = fresh;
    return 0;
}
