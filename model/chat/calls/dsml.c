/* Turns DSML's parameters into a JSON object. Strings stream, and so does JSON that a grammar keeps valid. Any other
 * value becomes a string if it proves not to be JSON, so it is held until it closes, and only an array or object that
 * begins like JSON streams ahead of that. */
#include "base/json_text.h"
#include "model/chat/calls/state.h"

#include <stdlib.h>

#define UNMARKED_CLOSE "</parameter>"

static bool is(lt_string text, const char *word) {
    return lt_string_equal(text, lt_string_of(word));
}

static const lt_property *find_property(const lt_tool *tool, lt_string name) {
    for (size_t i = 0; tool && i < tool->property_count; i++)
        if (lt_string_equal(tool->properties[i].name, name))
            return &tool->properties[i];
    return NULL;
}

static void put_string(lt_call_parser *p, lt_string text) {
    lt_buffer_put(&p->arguments, "\"");
    for (size_t i = 0; i < text.size; i++)
        lt_json_put_escaped(&p->arguments, text.data[i]);
    lt_buffer_put(&p->arguments, "\"");
}

static void put_key(lt_call_parser *p, lt_string key) {
    lt_buffer_put(&p->arguments, p->arguments.size > 0 ? ", " : "{");
    put_string(p, key);
    lt_buffer_put(&p->arguments, ": ");
}

/* Without the attribute `string`, the tool's schema says whether the value is one. */
static bool open_parameter(lt_call_parser *p, const lt_tag *tag) {
    const lt_tool *tool = p->call.tool;
    const lt_property *property = find_property(tool, tag->name);
    p->parameter = (lt_open_parameter){
        .marker = tag->marker,
        .is_string = is(tag->string, "true") || (!is(tag->string, "false") && property && property->is_string),
        .may_be_envelope = tool && !tool->strict && !property && p->arguments.size == 0 &&
                           (is(tag->name, "arguments") || is(tag->name, "input")),
        .start = p->arguments.size,
    };
    p->parameter.streams = p->parameter.is_string ? !p->parameter.may_be_envelope : tool && tool->strict;
    p->parameter.may_stream_ahead = !p->parameter.streams && !p->parameter.may_be_envelope &&
                                    !(property && property->is_string) && !p->call.started_over;
    p->key.size = 0;
    lt_buffer_append(&p->key, tag->name);
    if (p->parameter.streams) {
        put_key(p, tag->name);
        lt_buffer_put(&p->arguments, p->parameter.is_string ? "\"" : "");
    }
    p->call.has_prose = false;
    lt_parser_take_tag(p, tag);
    return lt_parser_go(p, LT_STEP_VALUE);
}

/* The value, with its text in `json`; NULL if it is not JSON even when repaired. */
static json_t *parse_value(lt_call_parser *p, lt_string text, lt_buffer *json) {
    text = lt_string_trim(text, LT_WHITE_SPACE);
    bool is_container = text.size > 0 && lt_is_among(text.data[0], "{[");
    for (size_t i = 0; i < text.size && is_container; i++)
        lt_json_repair_put(&p->json, text.data[i], json);
    lt_json_repair_end(&p->json, json);
    if (!is_container)
        lt_buffer_append(json, text);
    p->out_of_memory |= json->failed;
    return lt_json_parse(lt_buffer_view(json));
}

/* Models sometimes nest all the arguments in one parameter that the tool does not have. */
static bool is_envelope(const lt_call_parser *p, json_t *value) {
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member) {
        if (!find_property(p->call.tool, lt_string_of(key)))
            return false;
    }
    return json_is_object(value);
}

/* Writes over what streamed ahead, with the same bytes unless the value has become a string. */
static void put_held_value(lt_call_parser *p, lt_string text) {
    lt_buffer json = {0};
    lt_json_repair_end(&p->json, &json);
    json.size = 0;
    json_t *value = parse_value(p, text, &json);
    if (!value && p->parameter.ahead > 0)
        lt_call_start_over(p);
    p->arguments.size = p->parameter.start;
    if (p->parameter.may_be_envelope && is_envelope(p, value)) {
        lt_buffer_add(&p->arguments, json.bytes, json_object_size(value) > 0 ? json.size - strlen("}") : 0);
        p->altered = true;
    } else {
        put_key(p, lt_buffer_view(&p->key));
        if (value && !p->parameter.is_string)
            lt_buffer_append(&p->arguments, lt_buffer_view(&json));
        else
            put_string(p, text);
    }
    json_decref(value);
    lt_buffer_release(&json);
}

/* Takes the byte at the cursor of a held value. White space waits for what follows it, since a value is trimmed. */
static void stream_ahead(lt_call_parser *p) {
    lt_open_parameter *parameter = &p->parameter;
    char byte = lt_parser_byte(p);
    if (lt_is_among(byte, LT_WHITE_SPACE))
        return;
    lt_string text = lt_string_slice(lt_buffer_view(&p->held), p->mark + parameter->ahead, p->at + 1);
    if (parameter->ahead == 0) {
        if (lt_is_among(byte, "{["))
            return;
        text = lt_string_trim(text, LT_WHITE_SPACE);
        if (text.size == 1 || !lt_is_among(byte, "\"-0123456789")) {
            parameter->may_stream_ahead = false;
            return;
        }
        put_key(p, lt_buffer_view(&p->key));
    }
    for (size_t i = 0; i < text.size; i++)
        lt_json_repair_put(&p->json, text.data[i], &p->arguments);
    parameter->ahead = p->at + 1 - p->mark;
    parameter->may_stream_ahead = p->json.closers.size > 0;
}

static bool close_parameter(lt_call_parser *p, size_t closing_bytes) {
    if (p->parameter.streams)
        lt_buffer_put(&p->arguments, p->parameter.is_string ? "\"" : "");
    else
        put_held_value(p, lt_parser_piece(p));
    p->at += closing_bytes;
    return lt_parser_go(p, LT_STEP_PARAMETERS);
}

/* A value ends at its closing tag. If that is missing or unmarked, it ends before the next parameter or closing tag,
 * and the newline there is layout. No part of a marked tag may reach a tool. */
bool lt_read_value(lt_call_parser *p) {
    lt_match unmarked = p->parameter.marker == LT_MARKER_MISSING ? LT_NO : lt_parser_peek(p, UNMARKED_CLOSE);
    lt_string rest = lt_parser_rest(p);
    size_t gap = unmarked == LT_YES ? strlen(UNMARKED_CLOSE) : 0;
    gap += gap < rest.size && rest.data[gap] == '\n';
    lt_tag tag;
    lt_match found = lt_parser_peek_tag(p, gap, p->parameter.marker, &tag);
    if (unmarked == LT_MAYBE || found == LT_MAYBE)
        return false;
    if (found == LT_YES && tag.is_closing && (tag.kind == LT_TAG_PARAMETER || tag.kind == LT_TAG_UNKNOWN)) {
        p->altered |= !tag.is_exact;
        if (gap == 0)
            return close_parameter(p, tag.size);
    } else if (found == LT_YES) {
        p->altered = true;
        bool follows_value = tag.is_closing ? tag.kind != LT_TAG_MALFORMED : tag.kind == LT_TAG_PARAMETER;
        return follows_value ? close_parameter(p, gap) : lt_call_give_up(p);
    }
    if (p->parameter.streams && p->parameter.is_string)
        lt_json_put_escaped(&p->arguments, lt_parser_byte(p));
    else if (p->parameter.streams)
        lt_buffer_add(&p->arguments, rest.data, 1);
    else if (p->parameter.may_stream_ahead)
        stream_ahead(p);
    return lt_parser_pass(p);
}

/* Some calls have one JSON object in place of parameters. Prose after a parameter is passed over, unless it could hide
 * another, or be the rest of a value that quoted its own closing tag. */
static bool read_untagged(lt_call_parser *p) {
    char byte = lt_parser_byte(p);
    if (byte == '{' && p->arguments.size == 0) {
        p->call.is_certain = p->in_wrapper;
        p->altered = true;
        return lt_parser_go(p, LT_STEP_BEFORE_JSON);
    }
    if (!p->call.is_certain || lt_is_among(byte, "<{"))
        return lt_call_give_up(p);
    p->call.has_prose = p->altered = true;
    return lt_parser_pass(p);
}

bool lt_read_parameters(lt_call_parser *p) {
    if (lt_is_among(lt_parser_byte(p), LT_WHITE_SPACE))
        return lt_parser_pass(p);
    lt_tag tag;
    lt_match found = lt_parser_peek_tag(p, 0, LT_MARKER_MISSING, &tag);
    if (found != LT_YES)
        return found == LT_NO && read_untagged(p);
    p->call.is_certain = p->in_wrapper;
    if (tag.kind == LT_TAG_PARAMETER && !tag.is_closing && !tag.is_self_closing && tag.name.size > 0)
        return open_parameter(p, &tag);
    if (tag.kind == LT_TAG_PARAMETER && tag.is_closing && !p->call.has_prose) {
        p->at += tag.size; /* written twice */
        return p->altered = true;
    }
    bool ends = tag.is_closing ? tag.kind <= LT_TAG_CALL : tag.kind == LT_TAG_CALL && p->in_wrapper;
    return ends ? lt_call_end_at(p, &tag) : lt_call_give_up(p);
}
