#include "model/grammar/dfa.h"

#include <stdlib.h>

#include "base/integer.h"

bool lt_dfa_accepts(const lt_dfa *dfa, lt_string text) {
    int32_t state = 0;
    for (size_t at = 0; at < text.size && state != LT_DEAD;)
        state = lt_dfa_edge_for(dfa, state, lt_next_character(text, &at))->target;
    return state != LT_DEAD && dfa->states[state].shortest == 0;
}

/* ---- Analysis ---- */

/* Replaces each distance that is not 0 with the fewest edges from its state to one whose distance is. */
static void measure_distances(lt_builder *builder, const lt_dfa *dfa, int32_t *distances) {
    /* For each state, a linked list of the edges into it. Indices count from 1. */
    int32_t *incoming = lt_builder_scratch(builder, dfa->state_count, sizeof *incoming);
    struct {
        int32_t source, next;
    } *links = lt_builder_scratch(builder, dfa->edge_count + 1, sizeof *links);
    int32_t *queue = lt_builder_scratch(builder, dfa->state_count, sizeof *queue), queued = 0, link_count = 0;
    for (int32_t state = 0; state < dfa->state_count; state++) {
        const lt_dfa_edge *edge = dfa->edges + dfa->states[state].first_edge;
        for (int32_t first = 0; first <= LT_LAST_CODE_POINT; first = edge++->last + 1) {
            if (edge->target == LT_DEAD)
                continue;
            links[++link_count].source = state;
            links[link_count].next = incoming[edge->target];
            incoming[edge->target] = link_count;
        }
        if (distances[state] == 0)
            queue[queued++] = state;
    }
    for (int32_t i = 0; i < queued; i++) {
        for (int32_t link = incoming[queue[i]]; link; link = links[link].next) {
            if (distances[links[link].source] != LT_UNBOUNDED)
                continue;
            distances[links[link].source] = distances[queue[i]] + 1;
            queue[queued++] = links[link].source;
        }
    }
}

/* Cuts the edges to states that can never accept, and fills in what the states say of themselves. `distances` comes
 * with 0 for each accepting state and LT_UNBOUNDED for the others. */
static void analyse(lt_builder *builder, lt_dfa *dfa, int32_t *distances) {
    measure_distances(builder, dfa, distances);
    for (int32_t i = 0; i < dfa->edge_count; i++)
        if (dfa->edges[i].target != LT_DEAD && distances[dfa->edges[i].target] == LT_UNBOUNDED)
            dfa->edges[i].target = LT_DEAD;
    for (int32_t i = 0; i < dfa->state_count; i++) {
        lt_dfa_state *state = &dfa->states[i];
        const lt_dfa_edge *edge = dfa->edges + state->first_edge;
        state->shortest = distances[i];
        state->is_total = state->shortest == 0 && state->edge_count == 1 && edge->target == i;
    }
}

/* Takes the states in topological order. Those that are left lie on a cycle or after one. */
const int32_t *lt_dfa_depths(lt_builder *builder, const lt_dfa *dfa) {
    const int32_t **known = lt_builder_memo(builder, "depths", &dfa, sizeof(void *));
    if (*known)
        return *known;
    lt_builder_spend(builder, dfa->edge_count);
    int32_t *depths = lt_builder_scratch(builder, dfa->state_count, sizeof *depths);
    int32_t *unvisited = lt_builder_scratch(builder, dfa->state_count, sizeof *unvisited); /* edges into each state */
    int32_t *queue = lt_builder_scratch(builder, dfa->state_count, sizeof *queue);
    for (int32_t i = 0; i < dfa->edge_count; i++)
        if (dfa->edges[i].target != LT_DEAD)
            unvisited[dfa->edges[i].target]++;
    for (int32_t i = 0, queued = unvisited[0] == 0; i < queued; i++) {
        const lt_dfa_state *state = &dfa->states[queue[i]];
        for (int32_t j = 0; j < state->edge_count; j++) {
            int32_t target = dfa->edges[state->first_edge + j].target;
            if (target == LT_DEAD)
                continue;
            depths[target] = LT_MAX(depths[target], depths[queue[i]] + 1);
            if (--unvisited[target] == 0)
                queue[queued++] = target;
        }
    }
    for (int32_t i = 0; i < dfa->state_count; i++)
        depths[i] = unvisited[i] > 0 ? LT_UNBOUNDED : depths[i];
    return *known = depths;
}

int32_t lt_dfa_longest(lt_builder *builder, const lt_dfa *dfa) {
    const int32_t *depths = lt_dfa_depths(builder, dfa);
    int32_t longest = 0;
    for (int32_t i = 0; i < dfa->state_count; i++)
        longest = LT_MAX(longest, depths[i]);
    return longest;
}

/* ---- Construction ---- */

const lt_dfa *lt_dfa_explore(lt_builder *builder, const lt_dfa_rules *rules, const int32_t *start, int32_t size) {
    lt_interned found = {0};
    lt_ints next = {0}, distances = {0};
    LT_VECTOR(lt_dfa_state) states = {0};
    LT_VECTOR(lt_dfa_edge) edges = {0};
    lt_intern(builder, &found, start, size * sizeof *start);
    do {
        lt_string key = found.keys.items[states.count];
        const int32_t *state = (const int32_t *)key.data;
        int32_t state_size = (int32_t)(key.size / sizeof *state), first_edge = edges.count;
        for (int32_t character = 0, last; character <= LT_LAST_CODE_POINT; character = last + 1) {
            int32_t target = LT_DEAD;
            last = LT_LAST_CODE_POINT;
            next.count = 0;
            lt_builder_spend(builder, 2 + state_size);
            if (rules->step(rules->context, state, state_size, character, &last, &next))
                target = lt_intern(builder, &found, next.items, next.count * sizeof *next.items);
            /* Surrogates are no characters, so none gets an edge of its own. */
            if (last + 1 >= LT_FIRST_SURROGATE && last < LT_LAST_SURROGATE)
                last = LT_LAST_SURROGATE;
            edges.count -= edges.count > first_edge && edges.items[edges.count - 1].target == target;
            LT_APPEND(builder, edges, (lt_dfa_edge){last, target});
        }
        LT_APPEND(builder, states, (lt_dfa_state){.first_edge = first_edge, .edge_count = edges.count - first_edge});
        LT_APPEND(builder, distances, rules->accepts(rules->context, state, state_size) ? 0 : LT_UNBOUNDED);
    } while (states.count < found.keys.count);
    lt_dfa *dfa = lt_builder_scratch(builder, 1, sizeof *dfa);
    *dfa = (lt_dfa){states.items, edges.items, states.count, edges.count};
    analyse(builder, dfa, distances.items);
    return dfa;
}

/* A state is the range of sorted strings that begin with what has been read, and how many bytes that is. */
typedef struct trie {
    lt_builder *builder;
    const lt_string *strings;
} trie;

enum { FIRST_STRING, END_STRING, BYTES_READ };

static bool trie_accepts(void *context, const int32_t *state, int32_t size) {
    (void)size;
    const trie *t = context;
    return state[FIRST_STRING] < state[END_STRING] && t->strings[state[FIRST_STRING]].size == (size_t)state[BYTES_READ];
}

/* The first of the state's strings whose next character is not below `character`. */
static int32_t lower_bound(const trie *t, const int32_t *state, int32_t character) {
    int32_t low = state[FIRST_STRING], high = state[END_STRING];
    while (low < high) {
        int32_t middle = (low + high) / 2;
        size_t at = state[BYTES_READ];
        if (at == t->strings[middle].size || lt_next_character(t->strings[middle], &at) < character)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool trie_step(void *context, const int32_t *state, int32_t size, int32_t character, int32_t *last,
                      lt_ints *next) {
    (void)size;
    const trie *t = context;
    int32_t first = lower_bound(t, state, character);
    if (first == state[END_STRING])
        return false;
    size_t at = state[BYTES_READ];
    int32_t wanted = lt_next_character(t->strings[first], &at);
    *last = LT_MAX(wanted - 1, character);
    LT_APPEND(t->builder, *next, first);
    LT_APPEND(t->builder, *next, lower_bound(t, state, character + 1));
    LT_APPEND(t->builder, *next, (int32_t)at);
    return wanted == character;
}

static int by_bytes(const void *left, const void *right) {
    const lt_string *a = left, *b = right;
    int order = a->size && b->size ? memcmp(a->data, b->data, LT_MIN(a->size, b->size)) : 0;
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

const lt_dfa *lt_dfa_of_strings(lt_builder *builder, lt_string *strings, int32_t count) {
    if (count > 1)
        qsort(strings, count, sizeof *strings, by_bytes);
    const lt_dfa_rules rules = {trie_accepts, trie_step, &(trie){builder, strings}};
    return lt_dfa_explore(builder, &rules, (const int32_t[]){0, count, 0}, 3);
}

/* A state is the number of characters read. */
typedef struct lengths {
    lt_builder *builder;
    int32_t min, max;
} lengths;

static bool length_accepts(void *context, const int32_t *state, int32_t size) {
    (void)size;
    const lengths *l = context;
    return *state >= l->min && *state <= l->max;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
static bool length_step(void *context, const int32_t *state, int32_t size, int32_t character, int32_t *last,
                        lt_ints *next) {
    (void)size, (void)character, (void)last;
    const lengths *l = context;
    LT_APPEND(l->builder, *next, *state + (l->max != LT_UNBOUNDED || *state < l->min));
    return *state < l->max;
}

const lt_dfa *lt_dfa_of_length(lt_builder *builder, int32_t min, int32_t max) {
    lengths l = {builder, min, max};
    const lt_dfa **known = lt_builder_memo(builder, "length", &l, sizeof l);
    if (!*known)
        *known = lt_dfa_explore(builder, &(lt_dfa_rules){length_accepts, length_step, &l}, (const int32_t[]){0}, 1);
    return *known;
}

/* A state is one of each operand's, or LT_DEAD for an operand that has rejected. */
typedef struct product {
    lt_builder *builder;
    const lt_dfa *operands[2];
    int64_t operation; /* an lt_set_operation, wide enough to leave no padding in this memo key */
} product;

static bool product_accepts(void *context, const int32_t *state, int32_t size) {
    (void)size;
    const product *p = context;
    bool a = state[0] != LT_DEAD && p->operands[0]->states[state[0]].shortest == 0;
    bool b = state[1] != LT_DEAD && p->operands[1]->states[state[1]].shortest == 0;
    return lt_is_in_result(a, (lt_set_operation)p->operation, b);
}

static bool product_step(void *context, const int32_t *state, int32_t size, int32_t character, int32_t *last,
                         lt_ints *next) {
    (void)size;
    const product *p = context;
    bool lives[2];
    for (int i = 0; i < 2; i++) {
        lt_dfa_edge edge = {LT_LAST_CODE_POINT, LT_DEAD};
        if (state[i] != LT_DEAD)
            edge = *lt_dfa_edge_for(p->operands[i], state[i], character);
        *last = LT_MIN(*last, edge.last);
        lives[i] = edge.target != LT_DEAD;
        LT_APPEND(p->builder, *next, edge.target);
    }
    return p->operation == LT_UNION ? lives[0] || lives[1] : lives[0] && (lives[1] || p->operation == LT_DIFFERENCE);
}

const lt_dfa *lt_dfa_combine(lt_builder *builder, const lt_dfa *a, lt_set_operation operation, const lt_dfa *b) {
    a = a ? a : lt_dfa_of_length(builder, 0, LT_UNBOUNDED);
    b = b ? b : lt_dfa_of_length(builder, 0, LT_UNBOUNDED);
    if (operation == LT_INTERSECTION && (a->states[0].is_total || b->states[0].is_total))
        return a->states[0].is_total ? b : a;
    product p = {builder, {a, b}, operation};
    const lt_dfa **known = lt_builder_memo(builder, "product", &p, sizeof p);
    if (!*known)
        *known =
            lt_dfa_explore(builder, &(lt_dfa_rules){product_accepts, product_step, &p}, (const int32_t[]){0, 0}, 2);
    return *known;
}

/* ---- Minimization ---- */

/* A state is the first of a class of equivalent states. */
typedef struct quotient {
    lt_builder *builder;
    const lt_dfa *dfa;
    int32_t *first_of_class; /* for each state */
} quotient;

static bool quotient_accepts(void *context, const int32_t *state, int32_t size) {
    (void)size;
    return ((const quotient *)context)->dfa->states[*state].shortest == 0;
}

static bool quotient_step(void *context, const int32_t *state, int32_t size, int32_t character, int32_t *last,
                          lt_ints *next) {
    (void)size;
    const quotient *q = context;
    const lt_dfa_edge *edge = lt_dfa_edge_for(q->dfa, *state, character);
    *last = edge->last;
    if (edge->target != LT_DEAD)
        LT_APPEND(q->builder, *next, q->first_of_class[edge->target]);
    return edge->target != LT_DEAD;
}

/* One round of Moore's algorithm: splits the classes whose states lead to different ones. Returns their number. */
static int32_t refine(quotient *q) {
    lt_interned signatures = {0};
    lt_ints signature = {0};
    int32_t *firsts = lt_builder_scratch(q->builder, q->dfa->state_count, sizeof *firsts), classes = 0;
    int32_t *refined = lt_builder_scratch(q->builder, q->dfa->state_count, sizeof *refined);
    for (int32_t i = 0; i < q->dfa->state_count; i++) {
        const lt_dfa_state *state = &q->dfa->states[i];
        signature.count = 0;
        LT_APPEND(q->builder, signature, state->shortest);
        for (int32_t j = 0; j < state->edge_count; j++) {
            const lt_dfa_edge *edge = &q->dfa->edges[state->first_edge + j];
            int32_t class = edge->target == LT_DEAD ? LT_DEAD : q->first_of_class[edge->target];
            signature.count -= j > 0 && signature.items[signature.count - 1] == class ? 2 : 0;
            LT_APPEND(q->builder, signature, edge->last);
            LT_APPEND(q->builder, signature, class);
        }
        int32_t class = lt_intern(q->builder, &signatures, signature.items, signature.count * sizeof(int32_t));
        if (class == classes)
            firsts[classes++] = i;
        refined[i] = firsts[class];
    }
    q->first_of_class = refined;
    return classes;
}

const lt_dfa *lt_dfa_minimize(lt_builder *builder, const lt_dfa *dfa) {
    enum { MAX_EDGE_VISITS = 500000 };
    const lt_dfa **known = lt_builder_memo(builder, "minimal", &dfa, sizeof(void *));
    if (*known)
        return *known;
    quotient q = {builder, dfa, lt_builder_scratch(builder, dfa->state_count, sizeof(int32_t))};
    for (int32_t visits = 0, classes = 0, before = -1; classes != before; before = classes, classes = refine(&q))
        if ((visits += dfa->edge_count) > MAX_EDGE_VISITS)
            return *known = dfa;
    return *known = lt_dfa_explore(builder, &(lt_dfa_rules){quotient_accepts, quotient_step, &q}, &(int32_t){0}, 1);
}
