/* A C interface to XGrammar. No call throws. A compiler may be used by any number of threads, a matcher by one at a
 * time. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/slice.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lt_compiler lt_compiler;
typedef struct lt_matcher lt_matcher;

/* `tokens` [vocab] has each token's bytes, empty for one that is never allowed. `stops` are allowed where a grammar is
 * complete. The compiler keeps recent grammars up to `cache_bytes`. -ENOTSUP in a build without XGrammar. */
int lt_compiler_new(const lt_string *tokens, int32_t vocab, const int32_t *stops, int32_t stop_count,
                    int64_t cache_bytes, lt_compiler **compiler, lt_error *error);
void lt_compiler_free(lt_compiler *compiler);

typedef struct lt_grammar_source {
    char *ebnf;
    lt_string notes; /* any bytes, which are kept with the grammar */
} lt_grammar_source;

/* Starts at the grammar that is cached under this owner and key. Without one, it compiles and caches `source`, or if
 * that is NULL fails with -ENOENT. -EINVAL, with the reason, if compiling goes over its budget of time and memory. */
int lt_matcher_new(lt_compiler *compiler, lt_string owner, lt_string key, const lt_grammar_source *source,
                   lt_matcher **matcher, lt_error *error);
/* Another, at the start of the same grammar. It takes little memory until it is used. NULL if memory runs out. */
lt_matcher *lt_matcher_anew(const lt_matcher *matcher);
void lt_matcher_free(lt_matcher *matcher);
/* Aligned for any type. */
lt_string lt_matcher_notes(const lt_matcher *matcher);

/* These return false on any failure. What is not allowed changes nothing, and what is accepted is one step. */
bool lt_matcher_accept(lt_matcher *matcher, int32_t token);
bool lt_matcher_accept_bytes(lt_matcher *matcher, lt_string bytes);
bool lt_matcher_take_back(lt_matcher *matcher, int32_t steps);
/* Writes the next token's mask, as in kernels/sampling.h. Not after a stop token. */
bool lt_matcher_fill(lt_matcher *matcher, uint32_t *mask, int32_t words);
/* Whether a call has gone over its budget. All later ones then fail too. */
bool lt_matcher_is_over_budget(const lt_matcher *matcher);

#ifdef __cplusplus
}
#endif
