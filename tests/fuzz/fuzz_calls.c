/* The parser of tool calls. Where the stream is split changes nothing, and a call's fragments join to a JSON
 * object. */
#include "base/integer.h"
#include "base/json_text.h"
#include "model/chat/formats/formats.h"
#include "model/chat/tool_parser.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>

typedef struct outcome {
    lt_buffer text, reasoning, calls;
    lt_buffer fragments; /* of the call with `index` */
    size_t index;
} outcome;

static void take(lt_call_parser *parser, outcome *seen) {
    lt_buffer_append(&seen->text, lt_call_parser_take_text(parser));
    lt_buffer_append(&seen->reasoning, lt_call_parser_take_reasoning(parser));
    const lt_call_delta *deltas;
    size_t count;
    REQUIRE(lt_call_parser_take_deltas(parser, &deltas, &count) == 0);
    for (size_t i = 0; i < count; i++) {
        const lt_call_delta *delta = &deltas[i];
        REQUIRE(delta->name.size > 0 && fuzz_is_utf8(delta->name) && delta->index - seen->index <= 1);
        if (delta->index != seen->index) {
            seen->fragments.size = 0;
            lt_buffer_append(&seen->calls, delta->name);
        }
        seen->index = delta->index;
        lt_buffer_append(&seen->fragments, delta->fragment);
        lt_buffer_append(&seen->calls, delta->fragment);
        if (delta->arguments.size > 0) {
            REQUIRE(lt_json_is_object_text(delta->arguments));
            REQUIRE(lt_string_equal(delta->arguments, lt_buffer_view(&seen->fragments)));
            lt_buffer_put(&seen->calls, "closed");
        }
    }
}

static void feed(lt_call_parser *parser, lt_string rest, size_t step, outcome *seen) {
    while (rest.size > 0) {
        REQUIRE(lt_call_parser_feed(parser, fuzz_take(&rest, step)) == 0);
        take(parser, seen);
    }
}

/* Leaves the text, the reasoning and the calls in `all`. What precedes a </think> is reasoning. */
static void parse(const lt_call_syntax *syntax, lt_string stream, size_t step, bool is_cut, lt_buffer *all) {
    const lt_property property = {lt_string_of("a"), true};
    const lt_tool tool = {.name = lt_string_of("run"), .properties = &property, .property_count = 1};
    lt_call_parser *parser = lt_call_parser_new(syntax, &(lt_chat){.tools = {&tool, 1}});
    outcome seen = {.index = SIZE_MAX};
    lt_string reasoning, answer;
    if (lt_string_split(stream, LT_THINK_CLOSE, &reasoning, &answer)) {
        lt_call_parser_begin_reasoning(parser);
        feed(parser, reasoning, step, &seen);
        lt_call_parser_end_reasoning(parser);
    } else {
        answer = stream;
    }
    feed(parser, answer, step, &seen);
    REQUIRE(lt_call_parser_end(parser, is_cut) == 0);
    take(parser, &seen);
    REQUIRE(seen.text.size + seen.reasoning.size <= stream.size);
    REQUIRE(is_cut || memchr(stream.data, '<', stream.size) || lt_string_equal(lt_buffer_view(&seen.text), stream));
    lt_buffer *parts[] = {&seen.text, &seen.reasoning, &seen.calls, &seen.fragments};
    for (size_t i = 0; i < LT_COUNT(parts); i++) {
        REQUIRE(fuzz_is_utf8(lt_buffer_view(parts[i])) && lt_buffer_append(all, lt_buffer_view(parts[i])) == 0);
        lt_buffer_release(parts[i]);
    }
    lt_call_parser_free(parser);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const lt_chat_format *const formats[] = {&lt_format_v3, &lt_format_v31, &lt_format_v32, &lt_format_v4,
                                                    &lt_format_chatml};
    lt_string input = {(const char *)data, size};
    const lt_call_syntax *syntax = formats[fuzz_take_byte(&input) % 5]->calls;
    unsigned choice = fuzz_take_byte(&input);
    if (input.size == 0 || !fuzz_is_utf8(input))
        return 0;
    lt_buffer whole = {0}, split = {0};
    parse(syntax, input, input.size, choice & 1, &whole);
    parse(syntax, input, 1 + choice / 2, choice & 1, &split);
    REQUIRE(lt_string_equal(lt_buffer_view(&whole), lt_buffer_view(&split)));
    free(whole.bytes);
    free(split.bytes);
    return 0;
}
