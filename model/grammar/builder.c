#include "model/grammar/builder.h"

#include <errno.h>
#include <stdalign.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/integer.h"

enum { MAX_WORK = 200000000, MAX_SCRATCH_BYTES = 128 << 20, BLOCK_BYTES = 64 << 10 };

int lt_builder_try(lt_builder *builder, void (*work)(lt_builder *builder, void *context), void *context) {
    jmp_buf escape, *outer = builder->escape;
    builder->escape = &escape;
    if (setjmp(escape) == 0) {
        work(builder, context);
        builder->status = 0;
    }
    builder->escape = outer;
    return builder->status;
}

void lt_builder_escape(lt_builder *builder, int status) {
    builder->status = status;
    longjmp(*builder->escape, 1);
}

void lt_builder_finish(lt_builder *builder) {
    lt_arena_release(&builder->scratch);
    json_decref(builder->owned);
}

void lt_builder_spend(lt_builder *builder, int64_t steps) {
    builder->work += steps;
    if (!builder->ignores_limit && (builder->work > MAX_WORK || builder->scratch.bytes > MAX_SCRATCH_BYTES))
        lt_builder_fail(builder, -EINVAL, "it takes too much time or memory to compile");
}

static void *allocate(lt_builder *builder, size_t bytes) {
    lt_builder_spend(builder, 4 + (int64_t)bytes / 64);
    void *memory = lt_arena_new(&builder->scratch, bytes, 1);
    if (!memory)
        lt_builder_fail(builder, -ENOMEM, "out of memory");
    return memory;
}

void *lt_builder_scratch(lt_builder *builder, size_t count, size_t item_bytes) {
    size_t bytes = LT_ROUND_UP(LT_MAX(count * item_bytes, 1), alignof(max_align_t));
    if (bytes > BLOCK_BYTES / 8)
        return allocate(builder, bytes);
    if (bytes > builder->spare_bytes) {
        builder->spare = allocate(builder, BLOCK_BYTES);
        builder->spare_bytes = BLOCK_BYTES;
    }
    builder->spare_bytes -= bytes;
    return builder->spare + builder->spare_bytes;
}

void *lt_builder_grow(lt_builder *builder, const void *items, int32_t *capacity, size_t item_bytes) {
    int32_t larger = LT_MAX(2 * *capacity, 4);
    void *grown = lt_builder_scratch(builder, larger, item_bytes);
    if (items)
        memcpy(grown, items, *capacity * item_bytes);
    *capacity = larger;
    return grown;
}

const char *lt_builder_vprint(lt_builder *builder, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, again) + 1;
    va_end(again);
    char *text = lt_builder_scratch(builder, bytes, 1);
    vsnprintf(text, bytes, format, arguments);
    return text;
}

const char *lt_builder_print(lt_builder *builder, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = lt_builder_vprint(builder, format, arguments);
    va_end(arguments);
    return text;
}

json_t *lt_builder_own(lt_builder *builder, json_t *value) {
    builder->owned = builder->owned ? builder->owned : json_array();
    if (json_array_append_new(builder->owned, value) < 0)
        lt_builder_fail(builder, -ENOMEM, "out of memory");
    lt_builder_spend(builder, 1000); /* so that the limit on work bounds Jansson's memory too */
    return value;
}

/* The bucket that holds 1 + the key's number, or the empty one where it belongs. */
static int32_t *find_bucket(lt_builder *builder, const lt_interned *table, lt_string key) {
    for (uint64_t at = XXH3_64bits(key.data, key.size);; at++, builder->work++) {
        int32_t *bucket = &table->buckets[at & (table->bucket_count - 1)];
        if (*bucket == 0 || lt_string_equal(table->keys.items[*bucket - 1], key))
            return bucket;
    }
}

int32_t lt_intern(lt_builder *builder, lt_interned *table, const void *key, size_t bytes) {
    lt_builder_spend(builder, 3 + (int64_t)bytes / 32);
    if (2 * table->keys.count >= table->bucket_count) {
        int32_t count = LT_MAX(4 * table->bucket_count, 16);
        table->buckets = lt_builder_scratch(builder, count, sizeof *table->buckets);
        table->bucket_count = count;
        for (int32_t i = 0; i < table->keys.count; i++)
            *find_bucket(builder, table, table->keys.items[i]) = i + 1;
    }
    int32_t *bucket = find_bucket(builder, table, (lt_string){key, bytes});
    if (*bucket == 0) {
        /* With room before it for lt_builder_memo. */
        char *copy = (char *)lt_builder_scratch(builder, sizeof(void *) + bytes, 1) + sizeof(void *);
        if (bytes > 0)
            memcpy(copy, key, bytes);
        LT_APPEND(builder, table->keys, (lt_string){copy, bytes});
        *bucket = table->keys.count;
    }
    return *bucket - 1;
}

static void *slot_of(lt_builder *builder, lt_interned *table, const void *key, size_t bytes) {
    int32_t number = lt_intern(builder, table, key, bytes);
    return (char *)table->keys.items[number].data - sizeof(void *);
}

void *lt_builder_memo(lt_builder *builder, const char *kind, const void *key, size_t bytes) {
    lt_interned **table = slot_of(builder, &builder->memo, kind, strlen(kind));
    if (!*table)
        *table = lt_builder_scratch(builder, 1, sizeof **table);
    return slot_of(builder, *table, key, bytes);
}
