/* Reads calls whose arguments are JSON: those of V3, R1 and V3.1, where the name comes first, and ChatML's, where one
 * object holds both. The arguments keep the model's own spelling, so that a replayed call gives the same tokens. */
#include "base/json_text.h"
#include "model/chat/calls/state.h"
#include "model/checkpoint/files.h"

#include <stdlib.h>

/* ---- V3, R1 and V3.1 ---- */

/* Each of these formats is read with or without V3's word "function" before the name. */
bool lt_read_name(lt_call_parser *p) {
    const char *end = p->step == LT_STEP_NAME ? LT_CALL_SEPARATOR : "\n";
    lt_string name = lt_parser_piece(p);
    lt_match found = lt_parser_peek(p, end);
    if (found == LT_MAYBE)
        return false;
    if (found == LT_NO)
        return lt_parser_byte(p) == '\n' || name.size >= LT_MAX_TOOL_NAME_BYTES ? lt_call_give_up(p)
                                                                                : lt_parser_pass(p);
    p->at += strlen(end);
    if (p->step == LT_STEP_NAME && lt_string_equal(name, lt_string_of("function")) &&
        (p->syntax->after_name[0] == '\n' || !lt_parser_find_tool(p, name)))
        return lt_parser_go(p, LT_STEP_NAME_LINE);
    p->call.is_certain = p->in_wrapper;
    return lt_call_set_name(p, name) ? lt_parser_go(p, LT_STEP_BEFORE_JSON) : lt_call_give_up(p);
}

/* ---- ChatML ---- */

static const json_t *arguments_of(const json_t *call) {
    const json_t *arguments = json_object_get(call, "arguments");
    return arguments ? arguments : json_object_get(call, "parameters");
}

/* At the first object within the call's own. If the name has come and these are the arguments, they stream. */
static bool begin_nested_object(lt_call_parser *p) {
    size_t head = p->arguments.size;
    p->call.has_nested = true;
    lt_buffer_put(&p->arguments, "{}}");
    json_t *call = lt_json_parse(lt_buffer_view(&p->arguments));
    const json_t *name = json_object_get(call, "name");
    bool is_refused = false;
    p->arguments.size = head;
    if (json_is_string(name) && json_is_object(arguments_of(call))) {
        p->arguments.size = p->json.closers.size = 0;
        p->call.is_certain = true;
        is_refused = !lt_call_set_name(p, lt_json_text(name));
    }
    json_decref(call);
    return !is_refused || lt_call_give_up(p);
}

/* For a call that was held whole: its name came last, or its arguments are absent or a string of JSON. */
static void split_object(lt_call_parser *p) {
    json_t *call = lt_json_parse(lt_buffer_view(&p->arguments));
    const json_t *arguments = arguments_of(call);
    bool is_text = !arguments || json_is_null(arguments) || json_is_string(arguments);
    char *written = is_text ? NULL : lt_json_as_python(arguments);
    p->out_of_memory |= !is_text && !written;
    p->arguments.size = 0;
    lt_buffer_append(&p->arguments, written ? lt_string_of(written) : lt_json_text(arguments));
    lt_call_set_name(p, lt_json_text(json_object_get(call, "name")));
    free(written);
    json_decref(call);
}

/* ---- The JSON, and what stands around it ---- */

static bool end_at(lt_call_parser *p, const lt_tag *tag) {
    bool ends = tag->is_closing ? tag->kind <= LT_TAG_CALL : tag->kind == LT_TAG_CALL && p->call.is_certain;
    if (!ends)
        return lt_call_give_up(p);
    if (!p->call.is_named)
        split_object(p);
    return lt_call_end_at(p, tag);
}

static bool read_closing_tag(lt_call_parser *p) {
    lt_tag tag;
    lt_match found = lt_parser_peek_tag(p, 0, LT_MARKER_MISSING, &tag);
    return found == LT_YES ? end_at(p, &tag) : found == LT_NO && lt_call_give_up(p);
}

bool lt_read_before_json(lt_call_parser *p) {
    if (lt_parser_byte(p) == '{')
        return lt_parser_go(p, LT_STEP_JSON);
    lt_match fence = lt_parser_peek(p, "```json");
    if (fence == LT_YES)
        p->at += strlen("```json");
    if (fence != LT_NO)
        return fence == LT_YES;
    return lt_is_among(lt_parser_byte(p), LT_WHITE_SPACE "`") ? lt_parser_pass(p) : read_closing_tag(p);
}

/* ChatML's tags are plain text, which a string may hold. The others' are control tokens, which end even a string. */
bool lt_read_json(lt_call_parser *p) {
    lt_json_repair *json = &p->json;
    char byte = lt_parser_byte(p);
    if (json->in_string && p->syntax->style == LT_CALL_STYLE_JSON) {
        lt_match found = lt_parser_peek(p, p->syntax->call_close);
        if (found != LT_NO)
            return found == LT_YES && lt_call_give_up(p);
    }
    if (!json->in_string && lt_is_among(byte, "<`")) {
        lt_json_repair_end(json, &p->arguments);
        return lt_parser_go(p, LT_STEP_AFTER_JSON);
    }
    if (!json->in_string && byte == '{' && json->closers.size > 0 && !p->call.is_named && !p->call.has_nested)
        return begin_nested_object(p);
    lt_json_repair_put(json, byte, &p->arguments);
    lt_parser_pass(p);
    return json->closers.size > 0 || lt_parser_go(p, LT_STEP_AFTER_JSON);
}

/* Passes over a code fence and any number of closing braces. */
bool lt_read_after_json(lt_call_parser *p) {
    return lt_is_among(lt_parser_byte(p), LT_WHITE_SPACE "`}") ? lt_parser_pass(p) : read_closing_tag(p);
}
