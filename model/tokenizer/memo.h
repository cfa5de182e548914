/* The ids of a conversation's last prompt, by the stretches of text between its markers. A stretch is tokenized alone,
 * so its ids are the same wherever it stands: a format may drop old reasoning, and what follows is still known. */
#pragma once

#include "model/tokenizer/token_list.h"

typedef struct lt_memo_run {
    uint64_t hash[2];    /* of the text */
    size_t start, count; /* of its ids */
} lt_memo_run;

/* Starts zeroed. */
typedef struct lt_memo {
    int32_t *ids;
    lt_memo_run *table; /* open addressing; a free slot has no ids */
    size_t slots, bytes;
    size_t tokenized_bytes; /* of the text that it did not know, over all prompts */
} lt_memo;

void lt_memo_release(lt_memo *memo);

/* A run with only its hash. */
lt_memo_run lt_memo_key(lt_string text);
/* The key of several texts together, which is not that of their concatenation. */
lt_memo_run lt_memo_key_with(lt_memo_run key, lt_string more);
const lt_memo_run *lt_memo_find(const lt_memo *memo, const lt_memo_run *key);

/* Replaces what it knows with a copy of another prompt. Returns 0 or -ENOMEM. */
int lt_memo_renew(lt_memo *memo, const lt_token_list *tokens, const lt_memo_run *runs, size_t count);
