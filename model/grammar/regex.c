/* Thompson's construction, then the subset construction. A lookahead is an automaton of its own for the rest of the
 * text, and `$` and `\b` are lookaheads too. Each NFA thread carries the states of those that it still has to satisfy.
 */
#include "model/grammar/regex.h"

#include <stdlib.h>

#include "base/integer.h"

/* What precedes a position, which decides `^` and `\b`. */
typedef enum context { AT_START, AFTER_WORD, AFTER_OTHER, CONTEXTS } context;

enum { NO_ASSERTIONS = 0, FAILED = -1, NO_NODE = -1 };

typedef struct node {
    enum { READ, SPLIT, ASSERT } kind;
    int32_t next, other;         /* `other` is a split's */
    const lt_characters *set;    /* a read's */
    int32_t assertion[CONTEXTS]; /* indices into `lookaheads` */

    /* In x{0,n}, a node subsumes the same node of each later copy of x. They are a family, named by the index of one
     * of them, in which a higher index is an earlier copy. Dropping subsumed threads keeps the DFA linear in n. */
    int32_t family, family_size;
} node;

typedef struct thread {
    int32_t node, assertions; /* the latter numbers a sorted list of (lookahead, state) pairs */
} thread;

typedef struct nfa {
    lt_builder *builder;
    LT_VECTOR(node) nodes; /* node 0 has matched, and reads whatever follows */
    LT_VECTOR(const lt_dfa *) lookaheads;
    lt_interned lookahead_numbers, assertions;
    const lt_characters *word; /* set if the context matters beyond AT_START */

    /* For taking a closure. */
    LT_VECTOR(thread) threads;
    lt_ints same_family;   /* for each thread, 1 + the previous thread whose node is of its family, or 0 */
    int32_t *family_heads; /* likewise for each family, its latest thread */
    lt_ints pairs;
} nfa;

static const lt_characters any_character = {(int32_t[]){0}, 1, 1};

/* ---- The NFA, built from its end ---- */

static int32_t add_node(nfa *n, node fresh) {
    lt_builder_spend(n->builder, 10);
    fresh.family = n->nodes.count;
    LT_APPEND(n->builder, n->nodes, fresh);
    return fresh.family;
}

static int32_t add_split(nfa *n, int32_t next, int32_t other) {
    return add_node(n, (node){SPLIT, .next = next, .other = other});
}

static const lt_dfa *compile(lt_builder *builder, const lt_regex *regex, bool searches, context before);

/* The texts that may follow an assertion. */
static const lt_dfa *allowed_after(nfa *n, const lt_regex *regex, context before) { // NOLINT(misc-no-recursion)
    lt_builder *builder = n->builder;
    if (regex->kind == LT_REGEX_START)
        return before == AT_START ? lt_dfa_of_length(builder, 0, LT_UNBOUNDED) : lt_dfa_of_strings(builder, NULL, 0);
    if (regex->kind == LT_REGEX_END)
        return lt_dfa_of_length(builder, 0, 0);
    bool is_boundary = regex->kind == LT_REGEX_WORD_BOUNDARY;
    const lt_dfa *matching =
        is_boundary ? lt_regex_known(builder, "^\\w") : compile(builder, regex->children.items[0], false, before);
    if (regex->is_negated == (is_boundary && before == AFTER_WORD))
        return matching;
    return lt_dfa_combine(builder, NULL, LT_DIFFERENCE, matching);
}

static int32_t add_assertion(nfa *n, const lt_regex *regex, int32_t next) { // NOLINT(misc-no-recursion)
    node fresh = {ASSERT, .next = next};
    for (context before = AT_START; before < CONTEXTS; before++) {
        const uintptr_t key[] = {(uintptr_t)regex, before};
        const lt_dfa **known = lt_builder_memo(n->builder, "assertion", key, sizeof key);
        if (!*known)
            *known = allowed_after(n, regex, before);
        fresh.assertion[before] = lt_intern(n->builder, &n->lookahead_numbers, known, sizeof(void *));
        if (fresh.assertion[before] == n->lookaheads.count)
            LT_APPEND(n->builder, n->lookaheads, *known);
    }
    return add_node(n, fresh);
}

static int32_t add_regex(nfa *n, const lt_regex *regex, int32_t next);

static int32_t add_repeat(nfa *n, const lt_regex *regex, int32_t next) { // NOLINT(misc-no-recursion)
    const lt_regex *body = regex->children.items[0];
    int32_t start = next, optional = regex->max == LT_UNBOUNDED ? 0 : regex->max - regex->min;
    if (regex->max == LT_UNBOUNDED) {
        start = add_split(n, NO_NODE, next);
        int32_t again = add_regex(n, body, start);
        n->nodes.items[start].next = again;
    }
    int32_t first = n->nodes.count;
    for (int32_t i = 0; i < optional; i++)
        start = add_split(n, add_regex(n, body, start), next);
    for (int32_t i = first; optional > 1 && i < n->nodes.count; i++) {
        node *member = &n->nodes.items[i];
        if (member->family_size < optional) {
            member->family = first + (i - first) % ((n->nodes.count - first) / optional);
            member->family_size = optional;
        }
    }
    for (int32_t i = 0; i < regex->min; i++)
        start = add_regex(n, body, start);
    return start;
}

/* Returns the node that matches `regex` and goes on at `next`. */
static int32_t add_regex(nfa *n, const lt_regex *regex, int32_t next) { // NOLINT(misc-no-recursion)
    lt_builder_spend(n->builder, 1);
    int32_t start = next;
    switch (regex->kind) {
    case LT_REGEX_SET:
        return add_node(n, (node){READ, .next = next, .set = &regex->set});
    case LT_REGEX_SEQUENCE:
        for (int32_t i = regex->children.count - 1; i >= 0; i--)
            start = add_regex(n, regex->children.items[i], start);
        return start;
    case LT_REGEX_ALTERNATIVES:
        start = add_regex(n, regex->children.items[0], next);
        for (int32_t i = 1; i < regex->children.count; i++)
            start = add_split(n, add_regex(n, regex->children.items[i], next), start);
        return start;
    case LT_REGEX_REPEAT:
        return add_repeat(n, regex, next);
    default:
        return add_assertion(n, regex, next);
    }
}

static bool has_word_boundary(const lt_regex *regex) { // NOLINT(misc-no-recursion)
    bool has = regex->kind == LT_REGEX_WORD_BOUNDARY;
    for (int32_t i = 0; i < regex->children.count && !has; i++)
        has = has_word_boundary(regex->children.items[i]);
    return has;
}

/* ---- Pending assertions ---- */

static int by_pair(const void *left, const void *right) {
    const int32_t *a = left, *b = right;
    return a[0] != b[0] ? a[0] - b[0] : a[1] - b[1];
}

static lt_ints pairs_of(const nfa *n, int32_t assertions) {
    lt_string key = n->assertions.keys.items[assertions];
    return (lt_ints){.items = (int32_t *)key.data, .count = (int32_t)(key.size / sizeof(int32_t))};
}

/* Adds to `n->pairs`, unless the assertion is settled or is there. False if it has failed. */
static bool add_pair(nfa *n, int32_t lookahead, int32_t state) {
    const lt_dfa *dfa = n->lookaheads.items[lookahead];
    if (state == LT_DEAD || lt_dfa_is_empty(dfa))
        return false;
    bool is_needed = !dfa->states[state].is_total;
    lt_builder_spend(n->builder, n->pairs.count / 8);
    for (int32_t i = 0; i < n->pairs.count; i += 2)
        is_needed &= n->pairs.items[i] != lookahead || n->pairs.items[i + 1] != state;
    if (is_needed) {
        LT_APPEND(n->builder, n->pairs, lookahead);
        LT_APPEND(n->builder, n->pairs, state);
    }
    return true;
}

static int32_t number_pairs(nfa *n) {
    if (n->pairs.count == 0)
        return NO_ASSERTIONS;
    qsort(n->pairs.items, n->pairs.count / 2, 2 * sizeof(int32_t), by_pair);
    return lt_intern(n->builder, &n->assertions, n->pairs.items, n->pairs.count * sizeof(int32_t));
}

static int32_t with_assertion(nfa *n, int32_t assertions, int32_t lookahead) {
    lt_ints old = pairs_of(n, assertions);
    n->pairs.count = 0;
    for (int32_t i = 0; i < old.count; i++)
        LT_APPEND(n->builder, n->pairs, old.items[i]);
    return add_pair(n, lookahead, 0) ? number_pairs(n) : FAILED;
}

static int32_t step_assertions(nfa *n, int32_t assertions, int32_t character, int32_t *last) {
    lt_ints old = pairs_of(n, assertions);
    n->pairs.count = 0;
    for (int32_t i = 0; i < old.count; i += 2) {
        const lt_dfa_edge *edge = lt_dfa_edge_for(n->lookaheads.items[old.items[i]], old.items[i + 1], character);
        *last = LT_MIN(*last, edge->last);
        if (!add_pair(n, old.items[i], edge->target))
            return FAILED;
    }
    return number_pairs(n);
}

/* ---- The DFA, whose states are sorted lists of threads ---- */

/* Whether a thread of the closure is this one, or with `strictly`, another that subsumes it. */
static bool is_covered(nfa *n, thread t, bool strictly) {
    for (int32_t i = n->family_heads[n->nodes.items[t.node].family]; i; i = n->same_family.items[i - 1]) {
        n->builder->work++;
        if (n->threads.items[i - 1].assertions == t.assertions && n->threads.items[i - 1].node >= t.node + strictly)
            return true;
    }
    return false;
}

static void add_thread(nfa *n, thread t) {
    lt_builder_spend(n->builder, 2);
    if (t.assertions == FAILED || is_covered(n, t, false))
        return;
    int32_t *head = &n->family_heads[n->nodes.items[t.node].family];
    LT_APPEND(n->builder, n->same_family, *head);
    LT_APPEND(n->builder, n->threads, t);
    *head = n->threads.count;
}

/* Follows the threads to the nodes that read, writes those as a state, and leaves no thread. */
static void close_threads(nfa *n, context before, lt_ints *state) {
    for (int32_t i = 0; i < n->threads.count; i++) {
        thread t = n->threads.items[i];
        const node *at = &n->nodes.items[t.node];
        if (at->kind == SPLIT) {
            add_thread(n, (thread){at->next, t.assertions});
            add_thread(n, (thread){at->other, t.assertions});
        } else if (at->kind == ASSERT) {
            add_thread(n, (thread){at->next, with_assertion(n, t.assertions, at->assertion[before])});
        }
    }
    bool has_matched = is_covered(n, (thread){0, NO_ASSERTIONS}, false);
    for (int32_t i = 0; i < n->threads.count; i++) {
        thread t = n->threads.items[i];
        if (has_matched ? t.node == 0 && t.assertions == NO_ASSERTIONS
                        : n->nodes.items[t.node].kind == READ && !is_covered(n, t, true)) {
            LT_APPEND(n->builder, *state, t.node);
            LT_APPEND(n->builder, *state, t.assertions);
        }
    }
    for (; n->threads.count > 0; n->threads.count--)
        n->family_heads[n->nodes.items[n->threads.items[n->threads.count - 1].node].family] = 0;
    n->same_family.count = 0;
    if (state->count > 2)
        qsort(state->items, state->count / 2, 2 * sizeof(int32_t), by_pair);
}

static bool step(void *self, const int32_t *state, int32_t size, int32_t character, int32_t *last, lt_ints *next) {
    nfa *n = self;
    for (int32_t i = 0; i < size; i += 2) {
        const node *at = &n->nodes.items[state[i]];
        if (lt_characters_have(at->set, character, last))
            add_thread(n, (thread){at->next, step_assertions(n, state[i + 1], character, last)});
    }
    close_threads(n, n->word && lt_characters_have(n->word, character, last) ? AFTER_WORD : AFTER_OTHER, next);
    return next->count > 0;
}

static bool accepts(void *self, const int32_t *state, int32_t size) {
    const nfa *n = self;
    for (int32_t i = 0; i < size && state[i] == 0; i += 2) {
        lt_ints pairs = pairs_of(n, state[i + 1]);
        bool all_hold = true;
        for (int32_t j = 0; j < pairs.count; j += 2)
            all_hold &= n->lookaheads.items[pairs.items[j]]->states[pairs.items[j + 1]].shortest == 0;
        if (all_hold)
            return true;
    }
    return false;
}

/* The texts that start with a match, or with `searches`, that have one anywhere. */
static const lt_dfa *compile(lt_builder *builder, const lt_regex *regex, bool searches,
                             context before) { // NOLINT(misc-no-recursion)
    nfa n = {.builder = builder};
    lt_intern(builder, &n.assertions, "", 0);
    int32_t start = add_regex(&n, regex, add_node(&n, (node){READ, .next = 0, .set = &any_character}));
    if (searches) {
        int32_t skip = add_node(&n, (node){READ, .set = &any_character});
        start = add_split(&n, start, skip);
        n.nodes.items[skip].next = start;
    }
    if (has_word_boundary(regex))
        n.word = &lt_regex_parse(builder, lt_string_of("\\w"), 0, NULL)->children.items[0]->children.items[0]->set;
    n.family_heads = lt_builder_scratch(builder, n.nodes.count, sizeof *n.family_heads);
    lt_ints state = {0};
    add_thread(&n, (thread){start, NO_ASSERTIONS});
    close_threads(&n, before, &state);
    return lt_dfa_explore(builder, &(lt_dfa_rules){accepts, step, &n}, state.items, state.count);
}

const lt_dfa *lt_regex_search(lt_builder *builder, lt_string pattern, // NOLINT(misc-no-recursion)
                              const char **unsupported) {
    const lt_dfa **known = lt_builder_memo(builder, "pattern", pattern.data, pattern.size);
    const lt_regex *regex = *known ? NULL : lt_regex_parse(builder, pattern, 0, unsupported);
    if (regex)
        *known = lt_dfa_minimize(builder, compile(builder, regex, true, AT_START));
    return *known;
}

const lt_dfa *lt_regex_known(lt_builder *builder, const char *pattern) { // NOLINT(misc-no-recursion)
    return lt_regex_search(builder, lt_string_of(pattern), NULL);
}

const lt_dfa *lt_regex_match(lt_builder *builder, lt_string pattern, const char **unsupported) {
    const lt_regex *regex = lt_regex_parse(builder, pattern, 0, unsupported);
    return regex ? lt_regex_whole(builder, regex) : NULL;
}

const lt_dfa *lt_regex_whole(lt_builder *builder, const lt_regex *regex) {
    lt_regex *whole = lt_builder_scratch(builder, 2, sizeof *whole);
    whole[0].kind = LT_REGEX_SEQUENCE;
    whole[1].kind = LT_REGEX_END;
    LT_APPEND(builder, whole->children, regex);
    LT_APPEND(builder, whole->children, &whole[1]);
    return lt_dfa_minimize(builder, compile(builder, whole, false, AT_START));
}
