/* A message to the matcher is a lead, a verb, and a code point that numbers the milestone. */
#include "model/grammar/milestones.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/integer.h"

/* XGrammar encodes this number beyond Unicode in UTF-8's manner. */
#define LEAD_EBNF "\\U001C0000"
#define LEAD_BYTES "\xF7\x80\x80\x80"

enum { SIGNAL = 'S', QUESTION = 'Q', NONSENSE = 'N', FIRST_CODE = 0x10000 };

/* ---- In a grammar ---- */

static const char *message_ebnf(lt_builder *builder, char verb, int32_t number) {
    return lt_builder_print(builder, "\"" LEAD_EBNF "%c\\U%08X\"", verb, FIRST_CODE + number);
}

const char *lt_milestone_signal(lt_builder *builder, int32_t number) {
    return message_ebnf(builder, SIGNAL, number);
}

const char *lt_milestone_question(lt_builder *builder, int32_t number) {
    return message_ebnf(builder, QUESTION, number);
}

const char *lt_other_signals(lt_builder *builder, int32_t number) {
    const char *earlier =
        number > 0 ? lt_builder_print(builder, "\\U%08X-\\U%08X", FIRST_CODE, FIRST_CODE + number - 1) : "";
    return lt_builder_print(builder, "\"" LEAD_EBNF "%c\" [%s\\U%08X-\\U0010FFFF]", SIGNAL, earlier,
                            FIRST_CODE + number + 1);
}

bool lt_could_spell_signal(lt_string token) {
    return memchr(token.data, LEAD_BYTES[0], token.size) != NULL;
}

/* ---- Long tokens ---- */

/* The counts are upper bounds, since they take each byte of an escape for a character. */
typedef struct lt_long_token {
    int32_t id, characters;
    int32_t in_new_string; /* the characters after the first that may open a string */
} long_token;

static bool is_continuation(unsigned char byte) {
    return (byte & 0xC0) == 0x80;
}

static long_token measure(int32_t id, lt_string bytes) {
    long_token token = {id, .characters = bytes.size > 0 && is_continuation(bytes.data[0])};
    bool has_opened = false;
    for (size_t i = 0; i < bytes.size; i++) {
        token.characters += !is_continuation(bytes.data[i]);
        token.in_new_string += has_opened && !is_continuation(bytes.data[i]);
        has_opened |= bytes.data[i] == '"' || bytes.data[i] == '>';
    }
    return token;
}

static int longest_first(const void *left, const void *right) {
    return ((const long_token *)right)->characters - ((const long_token *)left)->characters;
}

bool lt_find_long_tokens(const lt_string *tokens, int32_t vocab, lt_long_tokens *found) {
    int32_t count = 0;
    for (int32_t id = 0; id < vocab; id++)
        count += measure(id, tokens[id]).characters > LT_MILESTONE_MARGIN;
    *found = (lt_long_tokens){calloc(count + 1, sizeof *found->items), 0};
    if (!found->items)
        return false;
    for (int32_t id = 0; found->count < count; id++) {
        found->items[found->count] = measure(id, tokens[id]);
        found->count += found->items[found->count].characters > LT_MILESTONE_MARGIN;
    }
    qsort(found->items, count, sizeof *found->items, longest_first);
    return true;
}

/* ---- Counting ---- */

/* Reads one byte of a JSON escape, which is \n, \u00e9 or \ud83d\ude00. True if it is the last. */
static bool ends_escape(lt_lengths *lengths, unsigned char byte) {
    int32_t size = ++lengths->escape_bytes;
    if (size == 4)
        lengths->is_surrogate_pair = (lengths->recent_bytes >> 8 & 0xDF) == 'D' && byte && strchr("89abAB", byte);
    bool is_last = size == 2 ? byte != 'u' : size == (lengths->is_surrogate_pair ? 12 : 6);
    lengths->escape_bytes = is_last ? 0 : size;
    return is_last;
}

/* Both counts run through all of the reply, and start anew wherever a string of their kind could: after a quote that is
 * not escaped, and after a tag of DSML. So they are right within a string, whatever came before it. */
static void count_byte(lt_lengths *lengths, unsigned char byte) {
    static const uint32_t TAG_START = 0x3CEFBD9C; /* <｜ */
    lengths->recent_bytes = lengths->recent_bytes << 8 | byte;
    lengths->utf8_bytes =
        is_continuation(byte) ? LT_MAX(lengths->utf8_bytes - 1, 0) : (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0);
    bool is_whole = lengths->utf8_bytes == 0;

    if (byte == '"' && lengths->escape_bytes != 1)
        lengths->quoted = lengths->escape_bytes = 0;
    else if (byte == '\\' || lengths->escape_bytes > 0)
        lengths->quoted += ends_escape(lengths, byte);
    else
        lengths->quoted += is_whole;

    bool ends_tag = lengths->is_in_tag && byte == '>';
    lengths->raw = ends_tag ? 0 : lengths->raw + is_whole;
    lengths->is_in_tag = lengths->recent_bytes == TAG_START || (lengths->is_in_tag && !ends_tag);
}

static int32_t length_for(const lt_lengths *lengths, lt_milestone milestone) {
    return milestone.is_raw ? lengths->raw : lengths->quoted;
}

/* ---- Talking to the matcher ---- */

static int32_t milestones_of(const lt_matcher *matcher, const lt_milestone **milestones) {
    lt_string notes = lt_matcher_notes(matcher);
    *milestones = (const lt_milestone *)notes.data;
    return (int32_t)(notes.size / sizeof **milestones);
}

static bool tell(lt_matcher *matcher, char verb, int32_t number) {
    char message[16] = LEAD_BYTES;
    size_t size = strlen(LEAD_BYTES);
    message[size++] = verb;
    size += utf8proc_encode_char(FIRST_CODE + number, (uint8_t *)message + size);
    return lt_matcher_accept_bytes(matcher, (lt_string){message, size});
}

static bool would_accept(lt_matcher *matcher, char verb, int32_t number) {
    return tell(matcher, verb, number) && lt_matcher_take_back(matcher, 1);
}

/* Free text accepts any bytes, and so is told apart by accepting nonsense too. */
static bool is_awaited(lt_matcher *matcher, int32_t number) {
    return would_accept(matcher, QUESTION, number) && !would_accept(matcher, NONSENSE, number);
}

bool lt_milestones_follow(lt_lengths *lengths, lt_matcher *matcher, int32_t token, lt_string bytes, int32_t *steps) {
    const lt_milestone *milestones;
    int32_t count = milestones_of(matcher, &milestones);
    size_t given = 0;
    for (size_t end = 1; count > 0 && end <= bytes.size; end++) {
        const lt_lengths before = *lengths;
        count_byte(lengths, bytes.data[end - 1]);
        for (int32_t i = 0; i < count; i++) {
            int32_t length = length_for(lengths, milestones[i]);
            if (length != milestones[i].characters || length == length_for(&before, milestones[i]))
                continue;
            if (!lt_matcher_accept_bytes(matcher, lt_string_slice(bytes, given, end)))
                return false;
            given = end;
            *steps += 1 + (is_awaited(matcher, i) && tell(matcher, SIGNAL, i));
        }
    }
    ++*steps;
    return given == 0 ? lt_matcher_accept(matcher, token)
                      : lt_matcher_accept_bytes(matcher, lt_string_slice(bytes, given, bytes.size));
}

void lt_milestones_narrow(const lt_lengths *lengths, lt_matcher *matcher, lt_long_tokens tokens, uint32_t *mask) {
    const lt_milestone *milestones;
    int32_t count = milestones_of(matcher, &milestones);
    if (count == 0 || tokens.count == 0)
        return;
    int32_t room = tokens.items[0].characters, room_in_new_string = room;
    for (int32_t i = 0; i < count; i++) {
        int32_t limit = milestones[i].characters + LT_MILESTONE_MARGIN,
                left = limit - length_for(lengths, milestones[i]);
        room_in_new_string = LT_MIN(room_in_new_string, limit);
        /* The matcher cannot be asked within a character. */
        bool is_within = lengths->utf8_bytes > 0 || (lengths->escape_bytes > 0 && !milestones[i].is_raw);
        if (left > LT_MILESTONE_MARGIN && left < room && (is_within || is_awaited(matcher, i)))
            room = left;
    }
    const long_token *token = tokens.items;
    for (; token < tokens.items + tokens.count && token->characters > LT_MIN(room, room_in_new_string); token++)
        if (token->characters > room || token->in_new_string > room_in_new_string)
            mask[token->id / 32] &= ~(1U << token->id % 32);
}
