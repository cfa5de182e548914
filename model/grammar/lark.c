/* Masks are quickest where tokens seldom run past the end of a rule, so each part of a grammar that is regular becomes
 * one DFA, and only what is recursive keeps its rules. */
// NOLINTBEGIN(misc-no-recursion)
#include "model/grammar/lark.h"

#include <errno.h>

#include "model/grammar/regex.h"

/* In nodes, with names replaced by their definitions. */
enum { MAX_DEPTH = 1000, MAX_REGULAR_SIZE = 4000 };

typedef struct extent {
    int32_t size;
    bool has_assertion;
} extent;

static bool is_regular(extent e) {
    return e.size <= MAX_REGULAR_SIZE;
}

/* A node counts as too large while it is being measured, so all that lead to a cycle are too. */
static extent measure(lt_builder *builder, const lt_regex *node, int depth) {
    extent **known = lt_builder_memo(builder, "extent", &node, sizeof(void *));
    if (*known)
        return **known;
    if (depth > MAX_DEPTH)
        lt_builder_fail(builder, -EINVAL, "the Lark grammar's rules are nested too deep");
    *known = lt_builder_scratch(builder, 1, sizeof **known);
    (*known)->size = MAX_REGULAR_SIZE + 1;
    extent whole = {1, node->kind >= LT_REGEX_START};
    for (int32_t i = 0; i < node->children.count; i++) {
        extent part = measure(builder, node->children.items[i], depth + 1);
        whole =
            (extent){LT_MIN(whole.size + part.size, MAX_REGULAR_SIZE + 1), whole.has_assertion || part.has_assertion};
    }
    return **known = whole;
}

const lt_lark *lt_lark_read(lt_builder *builder, lt_string text) {
    const lt_lark **known = lt_builder_memo(builder, "lark", text.data, text.size);
    if (*known)
        return *known;
    lt_lark *lark = lt_builder_scratch(builder, 1, sizeof *lark);
    lark->start = lt_lark_parse(builder, text);
    extent whole = measure(builder, lark->start, 0);
    if (is_regular(whole))
        lark->dfa = lt_regex_whole(builder, lark->start);
    else if (whole.has_assertion)
        lt_builder_fail(builder, -ENOTSUP,
                        "an anchor or a lookahead in a recursive or large Lark grammar is not supported");
    return *known = lark;
}

/* ---- Rules ---- */

typedef struct writer {
    lt_ebnf *grammar;
    lt_spelling spelling; /* of the parts, which have no end */
} writer;

static lt_rule regular_rule(const writer *w, const lt_regex *node) {
    return lt_string_rule(w->grammar, lt_regex_whole(w->grammar->builder, node), LT_ANY_COUNT, w->spelling);
}

static lt_rule rule_of(const writer *w, const lt_regex *node);

/* The rules of a node's children, in which each run of regular ones is a single DFA. */
static lt_ints child_rules(const writer *w, const lt_regex *node) {
    lt_builder *builder = w->grammar->builder;
    lt_ints rules = {0};
    for (int32_t first = 0, end; first < node->children.count; first = end) {
        int32_t size = measure(builder, node->children.items[first], 0).size;
        for (end = first + 1; end < node->children.count; end++)
            if ((size += measure(builder, node->children.items[end], 0).size) > MAX_REGULAR_SIZE)
                break;
        const lt_regex run = {node->kind, .children = {node->children.items + first, end - first, end - first}};
        LT_APPEND(builder, rules, end - first > 1 ? regular_rule(w, &run) : rule_of(w, run.children.items[0]));
    }
    return rules;
}

static lt_rule rule_of(const writer *w, const lt_regex *node) {
    lt_ebnf *grammar = w->grammar;
    const intptr_t key[] = {(intptr_t)node, w->spelling.has_escapes, w->spelling.avoids_markup};
    lt_rule *known = lt_builder_memo(grammar->builder, "lark rule", key, sizeof key);
    if (*known)
        return *known;
    if (is_regular(measure(grammar->builder, node, 0)))
        return *known = regular_rule(w, node);
    lt_rule rule = *known = lt_rule_new(grammar);
    if (node->kind == LT_REGEX_REPEAT) {
        lt_rule body = rule_of(w, node->children.items[0]);
        lt_rule_add(grammar, rule, "_%d", lt_rule_repeated(grammar, body, node->min, node->max));
        return rule;
    }
    lt_ints parts = child_rules(w, node);
    if (node->kind == LT_REGEX_ALTERNATIVES) {
        for (int32_t i = 0; i < parts.count; i++)
            lt_rule_add(grammar, rule, "_%d", parts.items[i]);
    } else {
        const char *sequence = "";
        for (int32_t i = 0; i < parts.count; i++)
            sequence = lt_builder_print(grammar->builder, "%s _%d", sequence, parts.items[i]);
        lt_rule_add(grammar, rule, "%s", sequence);
    }
    return rule;
}

lt_rule lt_lark_rule(lt_ebnf *grammar, const lt_lark *lark, lt_spelling spelling) {
    writer w = {grammar, spelling};
    w.spelling.end = "";
    return lt_rule_of(grammar, "_%d %s", rule_of(&w, lark->start), spelling.end);
}
// NOLINTEND(misc-no-recursion)
