/* Each pair of a DFA state and a remaining length becomes a right-linear rule that includes the string's end.
 *
 * The shape of the rules decides what a mask costs. XGrammar caches, for each position in a rule, the tokens that fit
 * before the rule ends, and tries the other candidates anew for every mask. So a rule must not end where most tokens
 * would run past it. And since filling the cache for a position that admits most characters takes milliseconds, such
 * positions are kept few and are shared: a long string is counted only from its milestone on. */
#include "model/grammar/string_rules.h"

#include "model/grammar/regex.h"

enum {
    MARKUP_BAR = 0xFF5C, /* ｜ */
    BLOCK = 128,         /* characters; see add_blocks */
    ANY_TEXT = -1,       /* in place of a DFA state that accepts whatever follows */
};

typedef struct position {
    int32_t state;
    lt_range length; /* of the rest */
    bool is_early;   /* it lies before the writer's milestone, and `length.max` is not counted yet */
} position;

typedef struct pending {
    lt_rule rule;
    position at;
} pending;

typedef struct writer {
    lt_ebnf *grammar;
    const lt_dfa *dfa;
    lt_spelling spelling;
    int32_t style;           /* stands for the spelling in memo keys */
    bool risks_markup;       /* a bar that is written raw might follow the start of a tag */
    const int32_t *depths;   /* of the DFA's states, in a string that may get signals */
    int32_t milestone, tail; /* the characters up to the milestone, if there is one, and the most after it */
    LT_VECTOR(pending) queue;
} writer;

/* ---- JSON's escapes ---- */

static const char *hex_digits(lt_ebnf *grammar, int32_t first, int32_t last) {
    char digits[32] = "", *to = digits;
    for (int32_t digit = first; digit <= last; digit++) {
        *to++ = "0123456789abcdef"[digit];
        if (digit >= 10)
            *to++ = "ABCDEF"[digit - 10];
    }
    return lt_builder_print(grammar->builder, "[%s]", digits);
}

/* Adds the four-digit spellings of the UTF-16 code units from `first` to `last`, each followed by `rest`. */
static void add_code_units(lt_ebnf *grammar, lt_rule rule, int32_t first, int32_t last, const char *rest) {
    while (first <= last) {
        /* One alternative has fixed digits, then a range in the digit of this weight, then any digits. */
        int32_t weight = 0x1000;
        while (first % weight != 0 || first + weight - 1 > last)
            weight /= 16;
        int32_t count = LT_MIN((last + 1 - first) / weight, 16 - first / weight % 16);
        const char *text = rest;
        for (int32_t place = 1; place <= 0x1000; place *= 16) {
            int32_t digit = first / place % 16, high = place < weight ? 15 : place > weight ? digit : digit + count - 1;
            text = lt_builder_print(grammar->builder, "%s %s", hex_digits(grammar, digit, high), text);
        }
        lt_rule_add(grammar, rule, "%s", text);
        first += count * weight;
    }
}

/* Matches what follows \u in the escapes of these characters. */
static lt_rule unicode_escapes(lt_ebnf *grammar, lt_characters set) { // NOLINT(misc-no-recursion)
    lt_rule *known = lt_builder_memo(grammar->builder, "escapes", set.items, set.count * sizeof *set.items);
    if (*known)
        return *known;
    *known = lt_rule_new(grammar);
    for (int32_t i = 0; i < set.count; i += 2) {
        int32_t last = lt_range_last(&set, i) - 0x10000;
        add_code_units(grammar, *known, set.items[i], LT_MIN(last + 0x10000, 0xFFFF), "");
        /* A surrogate pair holds ten bits in each half. Runs of high halves take all low ones. */
        for (int32_t first = LT_MAX(set.items[i] - 0x10000, 0), end; first <= last; first = end + 1) {
            bool is_run = first % 1024 == 0 && first + 1023 <= last;
            end = is_run ? (last + 1) / 1024 * 1024 - 1 : LT_MIN(last, first | 1023);
            lt_rule low = unicode_escapes(grammar, LT_CHARACTERS(0xDC00 + first % 1024, 0xDC00 + end % 1024 + 1));
            add_code_units(grammar, *known, 0xD800 + first / 1024, 0xD800 + end / 1024,
                           lt_builder_print(grammar->builder, "\"\\\\u\" _%d", low));
        }
    }
    return *known;
}

static bool is_single(lt_characters set) {
    return set.count > 0 && set.count <= 2 && lt_range_last(&set, 0) == set.items[0];
}

/* The characters that every spelling writes as they are, and that no JSON writer escapes by default. */
#define PLAIN_ASCII LT_CHARACTERS(' ', '"', '"' + 1, '\\', '\\' + 1, 0x7F)

static void add_escapes(lt_ebnf *grammar, lt_rule rule, lt_characters set, lt_rule next) {
    static const unsigned char characters[] = "\"/\\\b\f\n\r\t", letters[] = "\"/\\bfnrt";
    if (lt_characters_combine(grammar->builder, set, LT_DIFFERENCE, PLAIN_ASCII).count == 0)
        return;
    lt_characters escapes = {0};
    for (size_t i = 0; characters[i]; i++) {
        if (lt_characters_have(&set, characters[i], NULL)) {
            LT_APPEND(grammar->builder, escapes, letters[i]);
            LT_APPEND(grammar->builder, escapes, letters[i] + 1);
        }
    }
    if (escapes.count > 0)
        lt_rule_add(grammar, rule, "\"\\\\\" %s _%d", lt_ebnf_class(grammar, escapes), next);
    if (is_single(set) && set.items[0] <= 0xFFFF)
        lt_rule_add(grammar, rule, "\"\\\\u%04x\" _%d", set.items[0], next);
    else
        lt_rule_add(grammar, rule, "\"\\\\u\" _%d _%d", unicode_escapes(grammar, set), next);
}

/* ---- Milestones ---- */

/* Whether it is a JSON or DSML string, as opposed to a number or a whole answer. */
static bool gets_signals(lt_spelling spelling) {
    return spelling.has_escapes || spelling.avoids_markup;
}

static int32_t depth_of(const writer *w, int32_t state) {
    return !gets_signals(w->spelling) ? 0 : state == ANY_TEXT ? LT_UNBOUNDED : w->depths[state];
}

/* Lets the signals for other strings pass at this state. `own` is the number of the milestone that it awaits, or -1. */
static void ignore_signals(const writer *w, lt_rule rule, int32_t state, int32_t own) {
    if (depth_of(w, state) >= LT_FIRST_MILESTONE)
        lt_rule_add(w->grammar, rule, "%s _%d", lt_other_signals(w->grammar->builder, own), rule);
}

/* The start of the string. A maximum that the DFA cannot exceed is dropped, and a large one is left to a milestone,
 * which lies so early that any state can still reach an end after the margin. */
static position plan_length(writer *w, lt_range length) {
    position start = {w->dfa ? 0 : ANY_TEXT, length, false};
    if (!gets_signals(w->spelling))
        return start;
    w->depths = w->dfa ? lt_dfa_depths(w->grammar->builder, w->dfa) : NULL;
    if (length.max == LT_UNBOUNDED || length.min > length.max)
        return start;
    int32_t longest = w->dfa ? lt_dfa_longest(w->grammar->builder, w->dfa) : LT_UNBOUNDED, longest_end = 0;
    for (int32_t i = 0; w->dfa && i < w->dfa->state_count; i++)
        if (w->dfa->states[i].shortest != LT_UNBOUNDED)
            longest_end = LT_MAX(longest_end, w->dfa->states[i].shortest);
    /* Going round a cycle to reach the minimum may overshoot it by the number of states. */
    int64_t earliest =
        w->dfa && length.min > w->dfa->states[0].shortest ? (int64_t)length.min + w->dfa->state_count : length.min;
    int32_t tail = longest_end + LT_MILESTONE_MARGIN;
    bool has_room = length.max - tail >= LT_MAX(earliest, LT_FIRST_MILESTONE);
    if (longest > length.max && has_room && (w->dfa || length.min <= BLOCK)) {
        w->milestone = length.max - tail;
        w->tail = tail;
        start.is_early = true;
    }
    if (start.is_early || longest <= length.max)
        start.length.max = LT_UNBOUNDED;
    return start;
}

/* ---- One character ---- */

/* Adds the characters of the set as they are, but for those that JSON must escape. */
static void add_raw(const writer *w, lt_rule rule, lt_characters set, lt_rule next) {
    lt_characters raw = w->spelling.has_escapes ? LT_CHARACTERS(' ', '"', '"' + 1, '\\', '\\' + 1) : LT_CHARACTERS(0);
    raw = lt_characters_combine(w->grammar->builder, set, LT_INTERSECTION, raw);
    if (raw.count > 0)
        lt_rule_add(w->grammar, rule, "%s _%d", lt_ebnf_class(w->grammar, raw), next);
}

static lt_characters without(const writer *w, lt_characters set, lt_characters excluded) {
    return lt_characters_combine(w->grammar->builder, set, LT_DIFFERENCE, excluded);
}

#define ALL_CHARACTERS LT_CHARACTERS(0, LT_FIRST_SURROGATE, LT_LAST_SURROGATE + 1)
#define BAR LT_CHARACTERS(MARKUP_BAR, MARKUP_BAR + 1)
#define TAG_STARTS LT_CHARACTERS('/', '/' + 1, '<', '<' + 1)

/* The rule for text of any length. To avoid markup it has a twin, the next rule, for after the start of a tag. */
static lt_rule any_text(const writer *w) {
    lt_ebnf *grammar = w->grammar;
    lt_rule *known = lt_builder_memo(grammar->builder, "any text", &w->style, sizeof w->style);
    if (*known)
        return *known;
    lt_rule text = *known = lt_rule_new(grammar), last = w->spelling.avoids_markup ? lt_rule_new(grammar) : text;
    for (lt_rule rule = text; rule <= last; rule++) {
        lt_characters starts = last == text   ? (lt_characters){0}
                               : rule == text ? LT_CHARACTERS('<', '<' + 1)
                                              : TAG_STARTS;
        lt_characters others = without(w, ALL_CHARACTERS, starts);
        lt_rule_add(grammar, rule, "%s", w->spelling.end);
        add_raw(w, rule, rule == text ? others : without(w, others, BAR), text);
        add_raw(w, rule, starts, last);
        if (w->spelling.has_escapes)
            add_escapes(grammar, rule, ALL_CHARACTERS, text);
        ignore_signals(w, rule, ANY_TEXT, -1);
    }
    return text;
}

/* Adds every spelling of a character of the set. Only any_text tracks the starts of tags, so elsewhere the bar is
 * written raw only if the DFA has no markup. */
static void add_characters(const writer *w, lt_rule rule, lt_characters set, lt_rule next) {
    lt_characters raw = w->risks_markup ? without(w, set, BAR) : set;
    if (w->risks_markup && next == any_text(w)) {
        add_raw(w, rule, lt_characters_combine(w->grammar->builder, raw, LT_INTERSECTION, TAG_STARTS), next + 1);
        raw = without(w, raw, TAG_STARTS);
    }
    add_raw(w, rule, raw, next);
    if (w->spelling.has_escapes)
        add_escapes(w->grammar, rule, set, next);
}

/* ---- Positions ---- */

static lt_range after(lt_range length, int32_t characters) {
    return (lt_range){LT_MAX(length.min - characters, 0), length.max - (length.max == LT_UNBOUNDED ? 0 : characters)};
}

/* The position one character later, in this state. */
static position moved(position at, int32_t state) {
    return (position){state, after(at.length, 1), at.is_early};
}

/* The rule for the rest of the string. A new one is queued, to get its alternatives later. */
static lt_rule rule_at(writer *w, position at) {
    const lt_dfa_state *state = at.state == ANY_TEXT ? NULL : &w->dfa->states[at.state];
    if (at.length.min > at.length.max ||
        (state && (state->shortest == LT_UNBOUNDED || state->shortest > at.length.max)))
        return LT_NO_RULE;
    if (state && state->is_total)
        at.state = ANY_TEXT;
    else if (state && state->shortest >= at.length.min)
        at.length.min = 0;
    if (at.state == ANY_TEXT && at.length.min == 0 && at.length.max == LT_UNBOUNDED && !at.is_early)
        return any_text(w);
    const intptr_t key[] = {at.state == ANY_TEXT ? 0 : (intptr_t)state,
                            at.length.min,
                            at.length.max,
                            w->style,
                            at.is_early ? w->milestone : 0,
                            at.is_early ? w->tail : 0};
    lt_rule *known = lt_builder_memo(w->grammar->builder, "string", key, sizeof key);
    if (!*known) {
        *known = lt_rule_new(w->grammar);
        LT_APPEND(w->grammar->builder, w->queue, (pending){*known, at});
    }
    return *known;
}

static bool needs_blocks(lt_range length) {
    return (length.max == LT_UNBOUNDED ? length.min : length.max) > BLOCK;
}

/* Matches so many characters, and adds to a mask only the tokens of at most one. */
static lt_rule counted_characters(const writer *w, int32_t count) {
    const int32_t key[] = {w->spelling.has_escapes, w->spelling.avoids_markup};
    lt_rule *one = lt_builder_memo(w->grammar->builder, "counted character", key, sizeof key);
    if (!*one) {
        *one = lt_rule_new(w->grammar);
        add_characters(w, *one, ALL_CHARACTERS, lt_rule_of(w->grammar, "\"\""));
        ignore_signals(w, *one, ANY_TEXT, -1);
        lt_rule_drop_overruns(w->grammar, *one);
    }
    return lt_rule_repeated(w->grammar, *one, count, count);
}

/* Counts a large minimum in blocks of characters, so that all counts share the positions of one block.
 *
 * Near the end of a block most tokens run past it, and would be tried anew for every mask. So a block's second half
 * only counts, and there the masks come from a second derivation of the same strings, whose blocks are shifted by half.
 */
static void add_blocks(writer *w, lt_rule rule, lt_range length) { // NOLINT(misc-no-recursion)
    lt_ebnf *grammar = w->grammar;
    lt_rule half = counted_characters(w, BLOCK / 2);
    lt_spelling first_half = w->spelling;
    first_half.end = lt_builder_print(grammar->builder, "_%d", half);
    lt_rule block = lt_string_rule(grammar, NULL, (lt_range){BLOCK / 2, BLOCK / 2}, first_half);
    lt_rule short_end = rule_at(w, (position){ANY_TEXT, .length = {0, BLOCK - 1}});
    for (int32_t shift = 0; shift <= BLOCK / 2; shift += BLOCK / 2) {
        const char *start = shift > 0 ? first_half.end : "";
        lt_range rest = after(length, shift);
        int32_t blocks = ((rest.max == LT_UNBOUNDED ? rest.min : rest.max) - 1) / BLOCK;
        lt_rule_add(grammar, rule, "%s _%d _%d", start, lt_rule_repeated(grammar, block, blocks, blocks),
                    rule_at(w, (position){ANY_TEXT, .length = after(rest, blocks * BLOCK)}));
        /* The strings that end within one of the blocks: that in which `min` lies, or a later one. */
        int32_t first = rest.min / BLOCK;
        if (first >= blocks)
            continue;
        lt_rule_add(grammar, rule, "%s _%d _%d", start, lt_rule_repeated(grammar, block, first, first),
                    rule_at(w, (position){ANY_TEXT, .length = {rest.min % BLOCK, BLOCK - 1}}));
        lt_rule_add(grammar, rule, "%s _%d _%d", start, lt_rule_repeated(grammar, block, first + 1, blocks - 1),
                    short_end);
    }
}

/* The one character that can follow, if it is plain ASCII and the string can neither end nor await a signal; otherwise
 * 0. */
static char only_character(const writer *w, position at) {
    const lt_dfa *dfa = w->dfa;
    int32_t state = at.state;
    if (at.is_early || depth_of(w, state) == LT_UNBOUNDED)
        return '\0';
    const lt_dfa_edge *edges = dfa->edges + dfa->states[state].first_edge;
    bool is_only = dfa->states[state].shortest > 0 && dfa->states[state].edge_count == 3 &&
                   edges[0].target == LT_DEAD && edges[2].target == LT_DEAD && edges[1].last == edges[0].last + 1;
    return is_only && lt_characters_have(&PLAIN_ASCII, edges[1].last, NULL) ? (char)edges[1].last : '\0';
}

/* Adds a step from one state to `next`. A run of forced characters becomes one literal. */
static void add_step(writer *w, lt_rule rule, lt_characters set, position next) {
    lt_ebnf *grammar = w->grammar;
    if (is_single(set) && lt_characters_have(&PLAIN_ASCII, set.items[0], NULL) && only_character(w, next)) {
        LT_VECTOR(char) run = {0};
        LT_APPEND(grammar->builder, run, (char)set.items[0]);
        for (char character; (character = only_character(w, next));) {
            LT_APPEND(grammar->builder, run, character);
            next = moved(next, lt_dfa_edge_for(w->dfa, next.state, character)->target);
        }
        const char *literal = lt_ebnf_literal(grammar, (lt_string){run.items, run.count});
        lt_rule_add(grammar, rule, "%s _%d", literal, rule_at(w, next));
        return;
    }
    lt_rule rest = rule_at(w, next);
    if (!w->dfa->states[next.state].is_total || is_single(set)) {
        add_characters(w, rule, set, rest);
        return;
    }
    /* The DFA for "any name but these" leaves each of its states by one of few wide sets, which so share a cache. */
    lt_rule *shared = lt_builder_memo(grammar->builder, lt_builder_print(grammar->builder, "step to %d", rest),
                                      set.items, set.count * sizeof *set.items);
    if (!*shared) {
        *shared = lt_rule_new(grammar);
        add_characters(w, *shared, set, rest);
    }
    lt_rule_add(grammar, rule, "_%d", *shared);
}

/* Adds one step for each state that can follow. */
static void add_steps(writer *w, lt_rule rule, position at) {
    lt_builder *builder = w->grammar->builder;
    const lt_dfa_state *state = &w->dfa->states[at.state];
    const lt_dfa_edge *edges = w->dfa->edges + state->first_edge;
    bool *is_done = lt_builder_scratch(builder, state->edge_count, sizeof *is_done);
    for (int32_t i = 0; i < state->edge_count; i++) {
        if (is_done[i] || edges[i].target == LT_DEAD)
            continue;
        lt_builder_spend(builder, state->edge_count / 4);
        lt_characters set = {0};
        for (int32_t j = i; j < state->edge_count; j++) {
            if (edges[j].target != edges[i].target)
                continue;
            is_done[j] = true;
            LT_APPEND(builder, set, j > 0 ? edges[j - 1].last + 1 : 0);
            LT_APPEND(builder, set, edges[j].last + 1);
        }
        add_step(w, rule, lt_characters_combine(builder, set, LT_INTERSECTION, ALL_CHARACTERS),
                 moved(at, edges[i].target));
    }
}

/* Adds what the matcher may be told at this position. */
static void add_messages(writer *w, lt_rule rule, position at) {
    if (!at.is_early) {
        ignore_signals(w, rule, at.state, -1);
        return;
    }
    lt_ebnf *grammar = w->grammar;
    int32_t number = lt_ebnf_milestone(grammar, (lt_milestone){w->milestone, !w->spelling.has_escapes});
    ignore_signals(w, rule, at.state, number);
    lt_rule_add(grammar, rule, "%s _%d", lt_milestone_question(grammar->builder, number), rule);
    if (at.length.min == 0 && depth_of(w, at.state) >= w->milestone)
        lt_rule_add(grammar, rule, "%s _%d", lt_milestone_signal(grammar->builder, number),
                    rule_at(w, (position){at.state, .length = {0, w->tail}}));
}

static void add_alternatives(writer *w, lt_rule rule, position at) { // NOLINT(misc-no-recursion)
    if (at.state == ANY_TEXT && needs_blocks(at.length) && !at.is_early) {
        add_blocks(w, rule, at.length);
        return;
    }
    add_messages(w, rule, at);
    if (at.length.min == 0 && (at.state == ANY_TEXT || w->dfa->states[at.state].shortest == 0))
        lt_rule_add(w->grammar, rule, "%s", w->spelling.end);
    if (at.length.max == 0)
        return;
    if (at.state == ANY_TEXT)
        add_characters(w, rule, ALL_CHARACTERS, rule_at(w, moved(at, ANY_TEXT)));
    else
        add_steps(w, rule, at);
}

/* The strings that would hold markup if written raw. A part of a text may follow the start of a tag. */
static const lt_dfa *with_markup(lt_builder *builder, bool is_part) {
    return lt_regex_known(builder, is_part ? "(^|<)/?｜" : "</?｜");
}

static bool may_hold_markup(lt_builder *builder, const lt_dfa *dfa, bool is_part) {
    bool has_bar = false, has_any_text = !dfa;
    for (int32_t i = 0; dfa && i < dfa->state_count; i++) {
        has_bar |= lt_dfa_edge_for(dfa, i, MARKUP_BAR)->target != LT_DEAD;
        has_any_text |= dfa->states[i].is_total;
    }
    return has_any_text ||
           (has_bar && !lt_dfa_is_empty(lt_dfa_combine(builder, dfa, LT_INTERSECTION, with_markup(builder, is_part))));
}

lt_rule lt_string_rule(lt_ebnf *grammar, const lt_dfa *dfa, lt_range length, // NOLINT(misc-no-recursion)
                       lt_spelling spelling) {
    lt_builder *builder = grammar->builder;
    bool is_part = spelling.avoids_markup && !*spelling.end;
    bool risks_markup = spelling.avoids_markup && may_hold_markup(builder, dfa, is_part);
    /* A raw string has no escape for the bar, so a DFA keeps the markup out, unless any_text or blocks take its place.
     */
    bool needs_dfa = dfa || (length.min <= BLOCK && (length.min > 0 || length.max != LT_UNBOUNDED));
    if (risks_markup && !spelling.has_escapes && needs_dfa) {
        dfa = lt_dfa_minimize(builder, lt_dfa_combine(builder, dfa, LT_DIFFERENCE, with_markup(builder, is_part)));
        risks_markup = false;
    }
    spelling.end = *spelling.end ? spelling.end : "\"\"";
    lt_rule end = lt_rule_of(grammar, "%s", spelling.end);
    writer w = {grammar, dfa, spelling, .style = 4 * end + 2 * spelling.has_escapes + spelling.avoids_markup,
                .risks_markup = risks_markup};
    lt_rule start = rule_at(&w, plan_length(&w, length));
    for (int32_t i = 0; i < w.queue.count; i++)
        add_alternatives(&w, w.queue.items[i].rule, w.queue.items[i].at);
    return is_part && start == any_text(&w) ? start + 1 : start;
}
