/* The stream, the text around calls, and the life of a call. */
#include "base/integer.h"
#include "base/json_text.h"
#include "model/chat/calls/state.h"

#include <errno.h>
#include <stdlib.h>

/* ---- The declared tools ---- */

static bool copy_tool(lt_arena *arena, const lt_tool *tool, lt_tool *copy) {
    lt_property *properties = lt_arena_new(arena, tool->property_count, sizeof *properties);
    *copy = (lt_tool){
        .name = tool->name, .strict = tool->strict, .properties = properties, .property_count = tool->property_count};
    bool kept = properties && lt_arena_keep(arena, &copy->name);
    for (size_t i = 0; i < tool->property_count && kept; i++) {
        properties[i] = tool->properties[i];
        kept = lt_arena_keep(arena, &properties[i].name);
    }
    return kept;
}

static bool copy_tools(lt_call_parser *p, const lt_chat *chat) {
    size_t count = 0;
    for (size_t list = 0; list <= chat->message_count; list++)
        count += lt_chat_tools(chat, list).count;
    if (!(p->tools = lt_arena_new(&p->tool_arena, count, sizeof *p->tools)))
        return false;
    for (size_t list = 0; list <= chat->message_count; list++) {
        lt_tools tools = lt_chat_tools(chat, list);
        for (size_t i = 0; i < tools.count; i++) {
            lt_callable *copy = &p->tools[p->tool_count++];
            copy->is_allowed = lt_chat_allows_tool(chat, tools.items[i].name);
            if (!copy_tool(&p->tool_arena, &tools.items[i], &copy->tool))
                return false;
            copy->tool.strict |= chat->tool_choice == LT_TOOLS_REQUIRED;
        }
    }
    return true;
}

const lt_callable *lt_parser_find_tool(const lt_call_parser *p, lt_string name) {
    for (size_t i = 0; i < p->tool_count; i++)
        if (lt_string_equal(p->tools[i].tool.name, name))
            return &p->tools[i];
    return NULL;
}

lt_call_parser *lt_call_parser_new(const lt_call_syntax *syntax, const lt_chat *chat) {
    lt_call_parser *p = calloc(1, sizeof *p);
    if (!p)
        return NULL;
    p->syntax = syntax;
    p->max_calls = chat->one_call ? 1 : LT_MAX_TOOL_CALLS;
    p->allows_undeclared = chat->allowed_tool_count == 0 && chat->tool_name.size == 0;
    if (copy_tools(p, chat))
        return p;
    lt_call_parser_free(p);
    return NULL;
}

void lt_call_parser_free(lt_call_parser *p) {
    if (!p)
        return;
    lt_buffer *buffers[] = {&p->held, &p->name, &p->key, &p->arguments, &p->text, &p->reasoning, &p->deltas};
    for (size_t i = 0; i < LT_COUNT(buffers); i++)
        lt_buffer_release(buffers[i]);
    lt_json_repair_release(&p->json);
    lt_arena_release(&p->tool_arena);
    lt_arena_release(&p->delta_arena);
    free(p);
}

/* ---- Settling what is held ---- */

static void take_back_calls(lt_call_parser *p) {
    p->deltas.size = p->next_index = p->closed_calls = 0;
}

/* Passes on all up to the cursor as it was written. In the reasoning that takes back the calls held so far. */
static void emit_text(lt_call_parser *p) {
    lt_string text = lt_string_slice(lt_buffer_view(&p->held), p->start, p->at);
    lt_buffer_append(p->in_reasoning ? &p->reasoning : &p->text, text);
    lt_code_spans_add(&p->spans, text);
    if (p->in_reasoning)
        take_back_calls(p);
    p->start = p->at;
    p->after_call = p->holds_unreadable = false;
}

static bool resume_text(lt_call_parser *p) {
    emit_text(p);
    p->in_wrapper = false;
    return lt_parser_go(p, LT_STEP_TEXT);
}

/* All up to the cursor was markup. In the reasoning it stays held, since it may yet prove to be a draft. */
static bool drop_markup(lt_call_parser *p) {
    if (!p->in_reasoning)
        p->start = p->at;
    p->after_call = true;
    p->markup_is_text = false;
    return lt_parser_go(p, LT_STEP_BETWEEN_CALLS);
}

/* ---- One call ---- */

/* Queues the arguments that have not gone out yet. */
static void add_delta(lt_call_parser *p, bool is_final) {
    lt_open_call *call = &p->call;
    lt_string arguments = lt_buffer_view(&p->arguments);
    bool has_news = !call->has_delta || call->streamed < arguments.size;
    if (!is_final && !(call->is_certain && call->is_named && has_news && !p->in_reasoning))
        return;
    p->next_index += !call->has_delta;
    lt_call_delta delta = {.index = p->next_index - 1,
                           .name = lt_buffer_view(&p->name),
                           .fragment = lt_string_slice(arguments, call->streamed, arguments.size),
                           .arguments = is_final ? arguments : lt_string_of("")};
    p->out_of_memory |= !lt_arena_keep(&p->delta_arena, &delta.name) ||
                        !lt_arena_keep(&p->delta_arena, &delta.fragment) ||
                        !lt_arena_keep(&p->delta_arena, &delta.arguments);
    lt_buffer_add(&p->deltas, (const char *)&delta, sizeof delta);
    call->has_delta = true;
    call->streamed = arguments.size;
}

void lt_call_start_over(lt_call_parser *p) {
    add_delta(p, false);
    p->call.has_delta = false;
    p->call.streamed = 0;
    p->call.started_over = true;
}

static bool is_plausible_name(lt_string name) {
    for (size_t i = 0; i < name.size; i++)
        if ((unsigned char)name.data[i] < ' ' || lt_is_among(name.data[i], "<\""))
            return false;
    return name.size > 0 && name.size <= LT_MAX_TOOL_NAME_BYTES;
}

/* The grammar holds a call to its schema only if the call opens exactly as the format spells it. */
static bool is_constrained(const lt_call_parser *p, lt_string name) {
    lt_string written = lt_string_slice(lt_buffer_view(&p->held), p->call.start, p->at);
    return !p->in_reasoning && lt_string_skip(&written, p->syntax->before_name) && written.size >= name.size &&
           lt_string_equal(lt_string_slice(written, 0, name.size), name);
}

bool lt_call_set_name(lt_call_parser *p, lt_string name) {
    name = lt_string_trim(name, LT_WHITE_SPACE);
    const lt_callable *known = lt_parser_find_tool(p, name);
    bool is_meant = p->in_wrapper || !p->syntax->block_open;
    if (known ? !known->is_allowed || (known->tool.strict && !is_constrained(p, name))
              : !(is_meant && p->allows_undeclared && is_plausible_name(name))) {
        p->call.is_certain |= known && p->in_wrapper;
        return false;
    }
    lt_buffer_append(&p->name, name);
    p->call.tool = known ? &known->tool : NULL;
    p->call.is_named = true;
    return true;
}

static bool open_call(lt_call_parser *p, const lt_tag *tag) {
    lt_json_repair_end(&p->json, &p->arguments);
    p->name.size = p->arguments.size = 0;
    p->call = (lt_open_call){.start = p->at};
    lt_parser_take_tag(p, tag);
    if (p->syntax->style != LT_CALL_STYLE_DSML)
        return lt_parser_go(p, p->syntax->style == LT_CALL_STYLE_JSON ? LT_STEP_NAME : LT_STEP_BEFORE_JSON);
    if (!lt_call_set_name(p, tag->name))
        return lt_call_give_up(p);
    lt_parser_go(p, LT_STEP_PARAMETERS);
    return !tag->is_self_closing || lt_call_end_at(p, NULL);
}

bool lt_call_give_up(lt_call_parser *p) {
    add_delta(p, false);
    bool is_call = p->call.is_certain;
    p->call = (lt_open_call){0};
    p->markup_is_text = !is_call || !p->in_reasoning;
    if (!is_call)
        return resume_text(p);
    if (p->in_reasoning)
        p->holds_unreadable = true;
    else
        emit_text(p);
    return lt_parser_go(p, LT_STEP_UNREADABLE);
}

/* Models often leave out a call's closing tag before the next call, the wrapper's closing tag or the reply's end. */
bool lt_call_end_at(lt_call_parser *p, const lt_tag *tag) {
    bool is_own = tag && tag->is_closing && tag->kind == LT_TAG_CALL;
    if (p->arguments.size == 0)
        lt_buffer_put(&p->arguments, "{}");
    else if (p->step == LT_STEP_PARAMETERS)
        lt_buffer_put(&p->arguments, "}");
    if (!p->call.is_named || !lt_json_is_object_text(lt_buffer_view(&p->arguments)))
        return lt_call_give_up(p);
    if (is_own)
        lt_parser_take_tag(p, tag);
    p->altered |= !is_own;
    if (p->closed_calls++ < p->max_calls)
        add_delta(p, true);
    p->call = (lt_open_call){0};
    return drop_markup(p);
}

/* ---- The steps around calls ---- */

/* Up to two newlines before a call are its layout. */
static size_t layout_bytes(const lt_call_parser *p) {
    lt_string rest = lt_parser_rest(p);
    return lt_string_starts_with(rest, "\n\n") ? 2 : lt_string_starts_with(rest, "\n");
}

static bool read_text(lt_call_parser *p) {
    size_t layout = layout_bytes(p);
    lt_tag tag;
    lt_match found = lt_parser_peek_tag(p, layout, LT_MARKER_MISSPELT, &tag);
    if (found == LT_MAYBE)
        return false;
    if (found == LT_NO)
        return lt_parser_pass(p) && resume_text(p);
    bool is_quoted = layout > 0 ? p->spans.in_fence : lt_is_quoted(&p->spans);
    if (!tag.is_closing && (tag.kind == LT_TAG_WRAPPER || (tag.kind == LT_TAG_CALL && !is_quoted))) {
        p->at += layout;
        return lt_parser_go(p, LT_STEP_BETWEEN_CALLS);
    }
    p->markup_is_text |= !tag.is_closing;
    if (layout > 0 || is_quoted || p->markup_is_text || p->in_reasoning || tag.kind == LT_TAG_MALFORMED)
        return lt_parser_pass(p) && resume_text(p);
    p->start = p->at += tag.size; /* a stray closing tag */
    p->altered = true;
    return true;
}

static bool read_between_calls(lt_call_parser *p) {
    if (lt_is_among(lt_parser_byte(p), LT_WHITE_SPACE))
        return lt_parser_pass(p);
    lt_tag tag;
    lt_match found = lt_parser_peek_tag(p, 0, p->in_wrapper ? LT_MARKER_MISSING : LT_MARKER_MISSPELT, &tag);
    if (found == LT_MAYBE)
        return false;
    if (found == LT_NO || (tag.is_closing ? tag.kind == LT_TAG_MALFORMED : tag.kind > LT_TAG_CALL)) {
        p->markup_is_text |= p->in_wrapper;
        return resume_text(p);
    }
    if (tag.kind == LT_TAG_CALL && !tag.is_closing)
        return open_call(p, &tag);
    lt_parser_take_tag(p, &tag);
    if (tag.kind == LT_TAG_WRAPPER)
        p->in_wrapper = !tag.is_closing;
    if (!tag.is_closing)
        p->markup_is_text = false;
    else if (p->markup_is_text)
        emit_text(p);
    else
        drop_markup(p);
    return true;
}

/* Opening tags do not end it: a value may quote a whole call, which must not be run. */
static bool read_unreadable(lt_call_parser *p) {
    lt_tag tag;
    lt_match found = lt_parser_peek_tag(p, 0, LT_MARKER_MISSPELT, &tag);
    if (found == LT_MAYBE)
        return false;
    bool ends = found == LT_YES && tag.is_closing && tag.kind <= LT_TAG_CALL;
    p->at += ends ? tag.size : 1;
    if (p->in_reasoning)
        p->after_call = ends;
    else
        emit_text(p);
    p->in_wrapper &= !ends || tag.kind == LT_TAG_CALL;
    return !ends || lt_parser_go(p, LT_STEP_BETWEEN_CALLS);
}

static bool leave_reasoning(lt_call_parser *p) {
    resume_text(p);
    p->in_reasoning = p->markup_is_text = false;
    p->spans = (lt_code_spans){0};
    return true;
}

/* ---- The stream ---- */

static int status_of(const lt_call_parser *p) {
    bool failed = p->out_of_memory || p->held.failed || p->name.failed || p->key.failed || p->arguments.failed ||
                  p->text.failed || p->reasoning.failed || p->deltas.failed;
    return failed ? -ENOMEM : 0;
}

/* Frees what the caller has taken, and what is settled. */
static void compact(lt_call_parser *p) {
    if (p->deltas_taken) {
        lt_arena_release(&p->delta_arena);
        p->deltas_taken = false;
    }
    if (p->start == 0)
        return;
    p->held.size -= p->start;
    memmove(p->held.bytes, p->held.bytes + p->start, p->held.size);
    p->at -= p->start;
    p->mark -= LT_MIN(p->mark, p->start);
    p->call.start -= LT_MIN(p->call.start, p->start);
    p->start = 0;
}

int lt_call_parser_feed(lt_call_parser *p, lt_string bytes) {
    static bool (*const steps[])(lt_call_parser *) = {
        [LT_STEP_TEXT] = read_text,
        [LT_STEP_BETWEEN_CALLS] = read_between_calls,
        [LT_STEP_AFTER_REASONING] = leave_reasoning,
        [LT_STEP_UNREADABLE] = read_unreadable,
        [LT_STEP_PARAMETERS] = lt_read_parameters,
        [LT_STEP_VALUE] = lt_read_value,
        [LT_STEP_NAME] = lt_read_name,
        [LT_STEP_NAME_LINE] = lt_read_name,
        [LT_STEP_BEFORE_JSON] = lt_read_before_json,
        [LT_STEP_JSON] = lt_read_json,
        [LT_STEP_AFTER_JSON] = lt_read_after_json,
    };
    compact(p);
    lt_buffer_append(&p->held, bytes);
    while (status_of(p) == 0 && p->at < p->held.size && steps[p->step](p))
        continue;
    return status_of(p);
}

/* Reads what is held as if nothing more could come, and ends a call that lacks only its closing tag. */
static void read_to_end(lt_call_parser *p) {
    p->is_last = true;
    lt_call_parser_feed(p, lt_string_of(""));
    p->is_last = false;
    if (p->call.is_certain && (p->step == LT_STEP_AFTER_JSON || (p->step == LT_STEP_PARAMETERS && !p->call.has_prose)))
        lt_call_end_at(p, NULL);
    p->at = p->held.size;
}

static bool ends_with_calls(const lt_call_parser *p) {
    return p->after_call && (p->closed_calls > 0 || p->holds_unreadable) && !lt_call_parser_is_in_call(p);
}

void lt_call_parser_begin_reasoning(lt_call_parser *p) {
    p->at = p->held.size;
    resume_text(p);
    p->in_reasoning = true;
}

void lt_call_parser_end_reasoning(lt_call_parser *p) {
    read_to_end(p);
    if (ends_with_calls(p)) {
        lt_parser_go(p, LT_STEP_AFTER_REASONING);
        return;
    }
    p->call = (lt_open_call){0};
    leave_reasoning(p);
}

int lt_call_parser_end(lt_call_parser *p, bool is_cut) {
    compact(p);
    /* Two bytes of a tag are not yet a sign of markup. */
    bool in_markup = p->step != LT_STEP_TEXT || lt_parser_rest(p).size - layout_bytes(p) > 2;
    bool is_whole = p->step == LT_STEP_BETWEEN_CALLS && p->at == p->held.size;
    if (!is_cut)
        read_to_end(p);
    add_delta(p, false);
    p->call = (lt_open_call){0};
    p->at = p->held.size;
    if (is_cut ? in_markup && !p->in_reasoning : ends_with_calls(p)) {
        p->altered |= !is_whole || p->in_wrapper || p->in_reasoning;
        p->in_reasoning = false;
        if (p->holds_unreadable)
            take_back_calls(p);
        else
            p->start = p->at;
    }
    resume_text(p);
    return status_of(p);
}

static lt_string take(lt_buffer *buffer) {
    lt_string text = lt_buffer_view(buffer);
    buffer->size = 0;
    return text;
}

lt_string lt_call_parser_take_text(lt_call_parser *p) {
    return take(&p->text);
}

lt_string lt_call_parser_take_reasoning(lt_call_parser *p) {
    return take(&p->reasoning);
}

int lt_call_parser_take_deltas(lt_call_parser *p, const lt_call_delta **deltas, size_t *count) {
    *count = 0;
    if (p->in_reasoning)
        return 0;
    add_delta(p, false);
    *deltas = (const lt_call_delta *)p->deltas.bytes;
    *count = status_of(p) == 0 ? take(&p->deltas).size / sizeof **deltas : 0;
    p->deltas_taken = true;
    return status_of(p);
}

bool lt_call_parser_has_begun(const lt_call_parser *p) {
    return p->step != LT_STEP_TEXT || p->next_index > 0;
}

bool lt_call_parser_is_in_call(const lt_call_parser *p) {
    return p->step >= LT_STEP_UNREADABLE;
}

bool lt_call_parser_is_full(const lt_call_parser *p) {
    return !p->in_reasoning && p->closed_calls >= p->max_calls;
}

bool lt_call_parser_altered_any(const lt_call_parser *p) {
    return p->altered || p->json.changed;
}

bool lt_is_call_markup(lt_string token) {
    static const char *const markup[] = {LT_DSML,     LT_CALLS_BEGIN,    LT_CALLS_END,        LT_CALL_BEGIN,
                                         LT_CALL_END, LT_CALL_SEPARATOR, LT_CHATML_CALL_OPEN, LT_CHATML_CALL_CLOSE};
    for (size_t i = 0; i < LT_COUNT(markup); i++)
        if (lt_string_equal(token, lt_string_of(markup[i])))
            return true;
    return false;
}
