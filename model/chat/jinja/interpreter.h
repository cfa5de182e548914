/* The interpreter's state, for the files of this folder. It evaluates while it parses, with no syntax tree: a branch
 * that is not taken is parsed with `skipping` raised, and a loop moves the cursor back. The first failure sticks.
 *
 * Values are Jansson's, with NULL for Jinja's undefined. All are borrowed, since `pool` owns them until the end. */
#pragma once

#include "model/chat/jinja/jinja.h"
#include "model/checkpoint/files.h"

#include <errno.h>

typedef enum lt_jinja_jump { LT_JINJA_NO_JUMP, LT_JINJA_BREAK, LT_JINJA_CONTINUE } lt_jinja_jump;

typedef struct lt_jinja {
    const char *source, *at;
    lt_buffer *output;
    json_t *pool;
    json_t *scopes; /* objects, the globals first */
    json_t *macros; /* by name, the offset of each one's parameters in the source */
    int skipping, depth;
    lt_jinja_jump jump;
    int64_t budget; /* of tokens read and bytes made */
    int status;
    lt_error *error;
} lt_jinja;

typedef struct lt_jinja_arguments {
    json_t *positional, *named; /* an array and an object, with null for undefined */
} lt_jinja_arguments;

static inline bool lt_jinja_runs(const lt_jinja *j) {
    return j->status == 0 && j->skipping == 0 && j->jump == LT_JINJA_NO_JUMP;
}

static inline bool lt_jinja_is(lt_string text, const char *word) {
    return lt_string_equal(text, lt_string_of(word));
}

/* ---- values.c ---- */

/* Records the first failure. Returns NULL. */
json_t *lt_jinja_fail(lt_jinja *j, int status, const char *what, lt_string detail);

/* Both return false, having failed, when the bound is reached. Lower `depth` after the second in either case. */
bool lt_jinja_spend(lt_jinja *j, size_t cost);
bool lt_jinja_descend(lt_jinja *j);

/* Puts a new value in the pool. NULL after a failure. */
json_t *lt_jinja_keep(lt_jinja *j, json_t *value);
json_t *lt_jinja_string(lt_jinja *j, lt_string text);
json_t *lt_jinja_integer(lt_jinja *j, json_int_t number);
json_t *lt_jinja_buffer(lt_jinja *j, lt_buffer *text); /* releases the buffer */
void lt_jinja_append(lt_jinja *j, json_t *array, json_t *value);

bool lt_jinja_is_true(const json_t *value);
bool lt_jinja_equal(lt_jinja *j, const json_t *a, const json_t *b);
bool lt_jinja_contains(lt_jinja *j, json_t *container, const json_t *value);
/* Negative, zero or positive, for two integers or two strings. */
int lt_jinja_compare(lt_jinja *j, const json_t *a, const json_t *b);
/* What {{ value }} writes, and what tojson gives. */
lt_string lt_jinja_text(lt_jinja *j, const json_t *value);
json_t *lt_jinja_json(lt_jinja *j, const json_t *value);
/* A new array of what a loop over the value visits. */
json_t *lt_jinja_items(lt_jinja *j, json_t *value);
json_t *lt_jinja_index(lt_jinja *j, json_t *container, const json_t *key);
/* `bounds` are the start, the end and the step. */
json_t *lt_jinja_slice(lt_jinja *j, json_t *sequence, json_t *const bounds[3]);
/* `symbol` is one of + - * % ~, or / for floor division. */
json_t *lt_jinja_arithmetic(lt_jinja *j, char symbol, json_t *a, json_t *b);

/* ---- builtins.c. Filters and methods are looked up alike. ---- */

json_t *lt_jinja_filter(lt_jinja *j, lt_string name, json_t *subject, const lt_jinja_arguments *arguments);
json_t *lt_jinja_function(lt_jinja *j, lt_string name, const lt_jinja_arguments *arguments);
bool lt_jinja_test(lt_jinja *j, lt_string name, json_t *subject, json_t *argument);

/* ---- expressions.c. These skip white space first. ---- */

bool lt_jinja_accept(lt_jinja *j, const char *token);
void lt_jinja_expect(lt_jinja *j, const char *token);
lt_string lt_jinja_name(lt_jinja *j);

typedef json_t *lt_jinja_rule(lt_jinja *j);
lt_jinja_rule lt_jinja_expression, lt_jinja_disjunction; /* the second ends before an `if` */

/* Parses by the rule, and evaluates only if `runs`. */
json_t *lt_jinja_parse(lt_jinja *j, lt_jinja_rule *rule, bool runs);

/* ---- statements.c ---- */

json_t *lt_jinja_look_up(const lt_jinja *j, lt_string name);
json_t *lt_jinja_call_macro(lt_jinja *j, size_t offset, const lt_jinja_arguments *arguments);
