/* The parser of tool calls. Where the stream is split changes nothing, and arguments are always a JSON object. */
#include "base/json_text.h"
#include "model/chat/formats/formats.h"
#include "model/chat/tool_parser.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>

/* Leaves the text and then the calls in `all`. */
static void parse(const lt_call_syntax *syntax, lt_string stream, size_t step, bool is_cut, lt_buffer *all) {
    const lt_tool tool = {.name = lt_string_of("run")};
    lt_call_parser *parser = lt_call_parser_new(syntax, &(lt_chat){.tools = {&tool, 1}});
    for (lt_string rest = stream; rest.size > 0;) {
        REQUIRE(lt_call_parser_feed(parser, fuzz_take(&rest, step)) == 0);
        REQUIRE(lt_buffer_append(all, lt_call_parser_take_text(parser)) == 0);
    }
    REQUIRE(lt_call_parser_end(parser, is_cut) == 0 && lt_buffer_append(all, lt_call_parser_take_text(parser)) == 0);
    REQUIRE(all->size <= stream.size && fuzz_is_utf8(lt_buffer_view(all)));
    REQUIRE(is_cut || memchr(stream.data, '<', stream.size) || lt_string_equal(lt_buffer_view(all), stream));
    size_t count;
    const lt_tool_call *calls = lt_call_parser_calls(parser, &count);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(calls[i].name.size > 0 && fuzz_is_utf8(calls[i].name) && lt_json_is_object_text(calls[i].arguments));
        REQUIRE(lt_buffer_append(all, calls[i].name) == 0 && lt_buffer_append(all, calls[i].arguments) == 0);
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
