/* Memory and limits for compiling one request's grammar. Every function that takes a builder may give up with
 * lt_builder_fail, which jumps out to the nearest lt_builder_try. All memory is in one arena, so nothing leaks. */
#pragma once

#include <jansson.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>

#include "base/arena.h"
#include "base/error.h"

#define LT_VECTOR(type)                                                                                                \
    struct {                                                                                                           \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                                          \
        int32_t count, capacity;                                                                                       \
    }

/* Appends to an LT_VECTOR, in scratch memory. The value must not itself append to that vector. */
#define LT_APPEND(builder, vector, ...)                                                                                \
    do {                                                                                                               \
        if ((vector).count == (vector).capacity)                                                                       \
            (vector).items = lt_builder_grow(builder, (vector).items, &(vector).capacity,                              \
                                             sizeof *(vector).items); /* NOLINT(bugprone-sizeof-expression) */         \
        (vector).items[(vector).count] = __VA_ARGS__;                                                                  \
        (vector).count++;                                                                                              \
    } while (0)

typedef LT_VECTOR(int32_t) lt_ints;

/* Numbers distinct keys from 0, in the order of their first use. Starts zeroed. */
typedef struct lt_interned {
    LT_VECTOR(lt_string) keys;
    int32_t *buckets, bucket_count;
} lt_interned;

/* Starts zeroed, but for `error`. */
typedef struct lt_builder {
    lt_arena scratch;
    char *spare; /* the unused end of the arena's latest block */
    size_t spare_bytes;
    json_t *owned;      /* JSON values that last as long as the arena */
    lt_interned memo;   /* see lt_builder_memo */
    int64_t work;       /* in steps of roughly 10 ns */
    bool ignores_limit; /* while building what is small whatever the request says */

    lt_error *error;
    int status;
    jmp_buf *escape;
} lt_builder;

/* Runs `work`, and returns 0 or the status that it failed with. Calls may nest. */
int lt_builder_try(lt_builder *builder, void (*work)(lt_builder *builder, void *context), void *context);
_Noreturn void lt_builder_escape(lt_builder *builder, int status);
#define lt_builder_fail(builder, status, ...) lt_builder_escape(builder, lt_fail((builder)->error, status, __VA_ARGS__))

/* Releases all that was built. */
void lt_builder_finish(lt_builder *builder);

/* Counts work. Fails once the request has used too much time or memory. */
void lt_builder_spend(lt_builder *builder, int64_t steps);

/* Zeroed memory. */
void *lt_builder_scratch(lt_builder *builder, size_t count, size_t item_bytes);
/* For LT_APPEND: a copy of `items` with twice the capacity. */
void *lt_builder_grow(lt_builder *builder, const void *items, int32_t *capacity, size_t item_bytes);

const char *lt_builder_print(lt_builder *builder, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *lt_builder_vprint(lt_builder *builder, const char *format, va_list arguments);

/* Takes over a new reference. NULL counts as a lack of memory. */
json_t *lt_builder_own(lt_builder *builder, json_t *value);

/* A pointer's worth of memory that starts as NULL and is the same for each call with this kind and key. It is where a
 * function keeps what it has made from the key. */
void *lt_builder_memo(lt_builder *builder, const char *kind, const void *key, size_t bytes);

/* The key is copied, to memory that is aligned for integers and pointers. */
int32_t lt_intern(lt_builder *builder, lt_interned *table, const void *key, size_t bytes);
