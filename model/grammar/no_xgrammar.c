/* Stands in for xgrammar.cc in a build without XGrammar. There is no compiler then, and so no matcher. */
#include "model/grammar/xgrammar.h"

#include <errno.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)

int lt_compiler_new(const lt_string *tokens, int32_t vocab, const int32_t *stops, int32_t stop_count,
                    int64_t cache_bytes, lt_compiler **compiler, lt_error *error) {
    return lt_fail(error, -ENOTSUP, "this latentd was built without XGrammar");
}

void lt_compiler_free(lt_compiler *compiler) {}

int lt_matcher_new(lt_compiler *compiler, lt_string owner, lt_string key, const lt_grammar_source *source,
                   lt_matcher **matcher, lt_error *error) {
    return -ENOTSUP;
}

lt_matcher *lt_matcher_anew(const lt_matcher *matcher) {
    return NULL;
}

void lt_matcher_free(lt_matcher *matcher) {}

lt_string lt_matcher_notes(const lt_matcher *matcher) {
    return (lt_string){0};
}

bool lt_matcher_accept(lt_matcher *matcher, int32_t token) {
    return false;
}

bool lt_matcher_accept_bytes(lt_matcher *matcher, lt_string bytes) {
    return false;
}

bool lt_matcher_take_back(lt_matcher *matcher, int32_t steps) {
    return false;
}

bool lt_matcher_fill(lt_matcher *matcher, uint32_t *mask, int32_t words) {
    return false;
}

bool lt_matcher_is_over_budget(const lt_matcher *matcher) {
    return false;
}

// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)
