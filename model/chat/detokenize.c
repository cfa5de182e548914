/* Bytes become whole characters, and each character goes to the reasoning or the answer. Both hold back a tail that
 * may yet become what ends them: the closing tag, or a stop string. With tools, both pass the tool-call parser. */
#include "model/chat/code_spans.h"
#include "model/chat/parts.h"
#include "model/chat/stop_buffer.h"
#include "model/chat/tool_parser.h"
#include "model/tokenizer/unicode.h"

#include <errno.h>
#include <stdlib.h>

struct lt_reply {
    const lt_vocabulary *vocabulary;
    int32_t think_open, think_close; /* ids, or -1 */
    lt_reply_start state;
    bool fresh;         /* nothing but newlines has come yet */
    bool skip_newlines; /* those after a think tag are layout */
    bool stopped;
    char partial[4]; /* the start of a character */
    size_t partial_size;
    lt_stop_buffer reasoning, answer;
    lt_call_parser *parser; /* NULL without tools */
    size_t min_tokens;
    bool out_of_memory;

    /* For think tags within the answer. */
    bool reads_think_tags;
    bool at_line_start;
    bool quoted_opening; /* an opening tag stayed text, so the next closing one does too */
    lt_code_spans spans;

    /* For lt_reply_is_verbatim. */
    bool tags_on_own_lines, is_verbatim;
    size_t pushed, thought;
    bool token_answers; /* the token in hand has reached the answer */
};

static int check_stops(const lt_reply_options *options, lt_error *error) {
    if (options->stop_count > LT_MAX_STOP_STRINGS)
        return lt_fail(error, -EINVAL, "stop has %zu strings; the limit is %d", options->stop_count,
                       LT_MAX_STOP_STRINGS);
    for (size_t i = 0; i < options->stop_count; i++) {
        lt_string stop = options->stops[i];
        if (stop.size == 0 || stop.size > LT_MAX_STOP_BYTES)
            return lt_fail(error, -EINVAL, "stop string %zu must have 1 to %d bytes", i, LT_MAX_STOP_BYTES);
        if (lt_utf8_valid_prefix(stop) != stop.size)
            return lt_fail(error, -EINVAL, "stop string %zu is not valid UTF-8", i);
    }
    return 0;
}

static bool continues_answer(const lt_chat *chat) {
    const lt_message *last = chat->message_count > 0 ? &chat->messages[chat->message_count - 1] : NULL;
    return last && last->role == LT_ROLE_ASSISTANT && !chat->new_turn && last->content.size > 0;
}

int lt_reply_new(const lt_text *text, const lt_reply_options *options, lt_reply **reply, lt_error *error) {
    if (check_stops(options, error) < 0)
        return -EINVAL;
    lt_reply *r = calloc(1, sizeof *r);
    if (!r)
        return lt_fail(error, -ENOMEM, "out of memory");
    lt_string closing = lt_string_of(LT_THINK_CLOSE);
    r->min_tokens = options->min_tokens;
    r->vocabulary = &text->tokenizer.vocabulary;
    r->think_open = lt_vocabulary_marker(r->vocabulary, lt_string_of(LT_THINK_OPEN));
    r->think_close = lt_vocabulary_marker(r->vocabulary, closing);
    r->state = options->start;
    r->fresh = r->is_verbatim = true;
    r->tags_on_own_lines = !(text->format.spec && text->format.spec->has_think_switch);
    bool has_tools = options->chat && text->format.spec && text->format.spec->calls && lt_chat_has_tools(options->chat);
    r->reads_think_tags = options->chat && options->chat->message_count > 0 && !options->is_constrained;
    r->at_line_start = r->reads_think_tags && !continues_answer(options->chat);
    /* Where the closing tag is a token, the same letters spelled out are the model quoting it. */
    if (lt_stop_buffer_init(&r->reasoning, &closing, r->think_close < 0, r->vocabulary->longest_bytes) < 0 ||
        lt_stop_buffer_init(&r->answer, options->stops, options->stop_count, r->vocabulary->longest_bytes) < 0 ||
        (has_tools && !(r->parser = lt_call_parser_new(text->format.spec->calls, options->chat)))) {
        lt_reply_free(r);
        return lt_fail(error, -ENOMEM, "out of memory");
    }
    if (r->parser && r->state == LT_REPLY_THINKING)
        lt_call_parser_begin_reasoning(r->parser);
    *reply = r;
    return 0;
}

void lt_reply_free(lt_reply *reply) {
    if (!reply)
        return;
    lt_stop_buffer_release(&reply->reasoning);
    lt_stop_buffer_release(&reply->answer);
    lt_call_parser_free(reply->parser);
    free(reply);
}

/* Gives the parser the reasoning that cannot be part of the closing tag. */
static void parse_reasoning(lt_reply *reply, bool ended) {
    reply->out_of_memory |= lt_call_parser_feed(reply->parser, lt_stop_buffer_take(&reply->reasoning, ended)) < 0;
    lt_stop_buffer_compact(&reply->reasoning);
}

static void enter(lt_reply *reply, lt_reply_start state) {
    bool was_thinking = reply->state == LT_REPLY_THINKING, thinks = state == LT_REPLY_THINKING;
    if (reply->parser && thinks && !was_thinking)
        lt_call_parser_begin_reasoning(reply->parser);
    if (reply->parser && !thinks) {
        parse_reasoning(reply, true);
        lt_call_parser_end_reasoning(reply->parser);
    }
    reply->state = state;
    reply->skip_newlines = reply->at_line_start = true;
    reply->fresh = false;
}

/* Passes on what the parser has found to be no call. */
static void take_parsed(lt_reply *reply, int status) {
    lt_string text = lt_call_parser_take_text(reply->parser);
    reply->out_of_memory |= status < 0 || lt_buffer_reserve(&reply->answer.text, text.size) < 0;
    reply->stopped |= reply->out_of_memory;
    for (size_t at = 0, size; at < text.size && !reply->stopped; at += size) {
        lt_utf8_kind kind;
        size = lt_utf8_next(lt_string_slice(text, at, text.size), &kind);
        reply->stopped = lt_stop_buffer_put(&reply->answer, (lt_string){text.data + at, size});
    }
    reply->stopped |= lt_call_parser_is_full(reply->parser);
}

static void put_answer(lt_reply *reply, lt_string character) {
    reply->token_answers = true;
    reply->at_line_start = character.data[0] == '\n' || (reply->at_line_start && character.data[0] == ' ');
    lt_code_spans_add(&reply->spans, character);
    if (reply->parser)
        take_parsed(reply, lt_call_parser_feed(reply->parser, character));
    else
        reply->stopped = lt_stop_buffer_put(&reply->answer, character);
}

static void put_character(lt_reply *reply, lt_string character) {
    bool newline = character.data[0] == '\n';
    if (reply->stopped || (newline && reply->skip_newlines))
        return;
    reply->skip_newlines = false;
    reply->fresh &= newline;
    if (reply->state != LT_REPLY_THINKING)
        put_answer(reply, character);
    else if (lt_stop_buffer_put(&reply->reasoning, character))
        enter(reply, LT_REPLY_PLAIN);
}

static void put_byte(lt_reply *reply, char byte) {
    reply->partial[reply->partial_size++] = byte;
    while (reply->partial_size > 0) {
        lt_utf8_kind kind;
        size_t size = lt_utf8_next((lt_string){reply->partial, reply->partial_size}, &kind);
        if (kind == LT_UTF8_UNFINISHED)
            return;
        put_character(reply, kind == LT_UTF8_WHOLE ? (lt_string){reply->partial, size}
                                                   : lt_string_of(LT_REPLACEMENT_CHARACTER));
        reply->partial_size -= size;
        memmove(reply->partial, reply->partial + size, reply->partial_size);
    }
}

static void abandon_partial(lt_reply *reply) {
    if (reply->partial_size > 0)
        put_character(reply, lt_string_of(LT_REPLACEMENT_CHARACTER));
    reply->partial_size = 0;
}

/* Returns whether the tag was markup. In a chat's answer, an opening tag at the start of a line begins a thought that
 * the prompt did not ask for, and a lone closing tag is dropped. Within code or a call, both are text. */
static bool obey_think_tag(lt_reply *reply, bool opens) {
    if (opens ? reply->state != LT_REPLY_PLAIN && reply->fresh && reply->partial_size == 0
              : reply->state == LT_REPLY_THINKING) {
        abandon_partial(reply);
        enter(reply, opens ? LT_REPLY_THINKING : LT_REPLY_PLAIN);
        return true;
    }
    if (!reply->reads_think_tags || reply->state == LT_REPLY_THINKING || reply->partial_size > 0 ||
        (reply->parser && lt_call_parser_is_in_call(reply->parser)))
        return false;
    bool may_think = reply->at_line_start && !(reply->parser && lt_call_parser_has_begun(reply->parser));
    if (lt_is_quoted(&reply->spans) || (opens ? !may_think : reply->quoted_opening)) {
        reply->quoted_opening = opens;
        return false;
    }
    reply->is_verbatim = false;
    reply->skip_newlines |= reply->fresh;
    if (opens)
        enter(reply, LT_REPLY_THINKING);
    return true;
}

static void put_token(lt_reply *reply, int32_t token) {
    lt_string bytes = lt_vocabulary_text(reply->vocabulary, token);
    bool is_think_tag = token == reply->think_open || token == reply->think_close;
    if (bytes.size == 0 || reply->stopped || (is_think_tag && obey_think_tag(reply, token == reply->think_open)))
        return;
    if (!reply->vocabulary->tokens[token].special || lt_is_call_markup(bytes))
        for (size_t i = 0; i < bytes.size; i++)
            put_byte(reply, bytes.data[i]);
}

static lt_reply_chunk take_chunk(lt_reply *reply, bool ended) {
    lt_reply_chunk chunk = {0};
    if (reply->parser) {
        if (reply->state == LT_REPLY_THINKING && !ended)
            parse_reasoning(reply, false);
        chunk.reasoning = lt_call_parser_take_reasoning(reply->parser);
        reply->out_of_memory |= lt_call_parser_take_deltas(reply->parser, &chunk.deltas, &chunk.delta_count) < 0;
    } else {
        chunk.reasoning = lt_stop_buffer_take(&reply->reasoning, ended || reply->state != LT_REPLY_THINKING);
    }
    chunk.answer = lt_stop_buffer_take(&reply->answer, ended || reply->stopped);
    chunk.out_of_memory = reply->out_of_memory;
    chunk.stopped = reply->stopped;
    return chunk;
}

lt_reply_chunk lt_reply_push(lt_reply *reply, int32_t token) {
    lt_stop_buffer_compact(&reply->reasoning);
    lt_stop_buffer_compact(&reply->answer);
    bool was_thinking = reply->state == LT_REPLY_THINKING;
    reply->token_answers = false;
    reply->answer.ignores_stops = reply->pushed < reply->min_tokens;
    put_token(reply, token);
    reply->pushed++;
    bool is_layout = reply->tags_on_own_lines && reply->skip_newlines && reply->partial_size == 0;
    if (was_thinking || is_layout)
        reply->thought = reply->pushed;
    reply->is_verbatim &= !reply->stopped && !(was_thinking && reply->token_answers);
    return take_chunk(reply, false);
}

static lt_reply_chunk end(lt_reply *reply, bool is_cut) {
    lt_stop_buffer_compact(&reply->reasoning);
    lt_stop_buffer_compact(&reply->answer);
    reply->is_verbatim &= reply->partial_size == 0 && reply->state != LT_REPLY_THINKING;
    abandon_partial(reply);
    if (reply->parser && !reply->stopped) {
        parse_reasoning(reply, true);
        take_parsed(reply, lt_call_parser_end(reply->parser, is_cut));
        reply->is_verbatim &= !reply->stopped && !lt_call_parser_altered_any(reply->parser);
    }
    lt_reply_chunk chunk = take_chunk(reply, true);
    reply->stopped = true;
    return chunk;
}

lt_reply_chunk lt_reply_finish(lt_reply *reply) {
    return end(reply, false);
}

lt_reply_chunk lt_reply_cut(lt_reply *reply) {
    return end(reply, true);
}

lt_string lt_reply_stop_string(const lt_reply *reply) {
    return reply->answer.found;
}

bool lt_reply_is_verbatim(const lt_reply *reply, lt_sampled_reply *sampled) {
    *sampled = (lt_sampled_reply){.count = reply->pushed, .thought = reply->thought};
    return reply->is_verbatim;
}
