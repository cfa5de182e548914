/* The translation of schemas and regular expressions into EBNF. It gives a grammar or a message in UTF-8. */
#include "model/chat/formats/formats.h"
#include "model/grammar/shape.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return fuzz_mutate_json(data, size, max_size, seed);
}

static void translate(lt_reply_shape shape) {
    lt_grammar_source source;
    lt_error error;
    int status = lt_shape_write(&shape, lt_format_v4.calls, false, &source, &error);
    char *ebnf = source.ebnf;
    REQUIRE(status == 0 ? strncmp(ebnf, "root ::= ", strlen("root ::= ")) == 0 : !ebnf);
    REQUIRE(fuzz_is_utf8(lt_string_of(status == 0 ? ebnf : error.message)));
    free(ebnf);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const lt_string input = {(const char *)data, size};
    translate((lt_reply_shape){.schema = &input, .chat = &(lt_chat){0}});
    translate((lt_reply_shape){.regex = &input, .chat = &(lt_chat){0}});
    const lt_tool tools[] = {{lt_string_of("f"), .parameters = input},
                             {lt_string_of("g"), .parameters = lt_string_of("{\"required\": [\"a\"]}")}};
    translate((lt_reply_shape){.chat = &(lt_chat){.tools = {tools, 2}, .tool_choice = LT_TOOLS_REQUIRED}});
    return 0;
}
