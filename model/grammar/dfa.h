/* Deterministic finite automata over Unicode code points. They describe the strings and numbers that a schema allows.
 * Every edge leads to a state from which an accepting one can be reached, so a match never runs into a dead end. */
#pragma once

#include "model/grammar/characters.h"

enum { LT_DEAD = -1, LT_UNBOUNDED = INT32_MAX };

/* Covers the code points after those of the state's previous edge, up to `last`. */
typedef struct lt_dfa_edge {
    int32_t last, target; /* the target may be LT_DEAD */
} lt_dfa_edge;

typedef struct lt_dfa_state {
    int32_t first_edge, edge_count;
    int32_t shortest; /* the fewest characters that lead to an accepting state; 0 in one */
    bool is_total;    /* it accepts whatever follows */
} lt_dfa_state;

/* State 0 is the start. */
typedef struct lt_dfa {
    lt_dfa_state *states;
    lt_dfa_edge *edges;
    int32_t state_count, edge_count;
} lt_dfa;

static inline bool lt_dfa_is_empty(const lt_dfa *dfa) {
    return dfa->states[0].shortest == LT_UNBOUNDED;
}

static inline const lt_dfa_edge *lt_dfa_edge_for(const lt_dfa *dfa, int32_t state, int32_t character) {
    const lt_dfa_edge *edge = dfa->edges + dfa->states[state].first_edge;
    for (int32_t count = dfa->states[state].edge_count; count > 1; count -= count / 2)
        edge += edge[count / 2 - 1].last < character ? count / 2 : 0;
    return edge;
}

/* `text` is valid UTF-8. */
bool lt_dfa_accepts(const lt_dfa *dfa, lt_string text);

/* For each state, the most characters that can lead to it, which may be LT_UNBOUNDED. */
const int32_t *lt_dfa_depths(lt_builder *builder, const lt_dfa *dfa);
/* The length of its longest string, likewise. */
int32_t lt_dfa_longest(lt_builder *builder, const lt_dfa *dfa);

/* An automaton whose states are lists of integers, for lt_dfa_explore. */
typedef struct lt_dfa_rules {
    bool (*accepts)(void *context, const int32_t *state, int32_t size);
    /* Appends the state after `character` to `next`, or returns false if there is none. Lowers `*last` so that all
     * characters up to it give the same answer. */
    bool (*step)(void *context, const int32_t *state, int32_t size, int32_t character, int32_t *last, lt_ints *next);
    void *context;
} lt_dfa_rules;

/* The states that can be reached from `start`, which has `size` integers. */
const lt_dfa *lt_dfa_explore(lt_builder *builder, const lt_dfa_rules *rules, const int32_t *start, int32_t size);

typedef LT_VECTOR(lt_string) lt_strings;

/* Exactly these strings, which it sorts. */
const lt_dfa *lt_dfa_of_strings(lt_builder *builder, lt_string *strings, int32_t count);
/* All strings of `min` to `max` characters; `max` may be LT_UNBOUNDED. */
const lt_dfa *lt_dfa_of_length(lt_builder *builder, int32_t min, int32_t max);

/* NULL stands for all strings in either operand, but is never the result. */
const lt_dfa *lt_dfa_combine(lt_builder *builder, const lt_dfa *a, lt_set_operation operation, const lt_dfa *b);

/* The equivalent DFA with the fewest states, or `dfa` itself if that would take long to find. */
const lt_dfa *lt_dfa_minimize(lt_builder *builder, const lt_dfa *dfa);
