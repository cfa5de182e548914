/* A Lark grammar in UTF-8, as the text of a raw and of a JSON string. It gives rules or a message in UTF-8. */
#include "model/grammar/lark.h"
#include "tests/fuzz/fuzz.h"

static void translate(lt_builder *builder, void *context) {
    const lt_lark *lark = lt_lark_read(builder, *(const lt_string *)context);
    lt_ebnf *grammar = lt_ebnf_new(builder);
    for (int has_escapes = 0; has_escapes < 2; has_escapes++) {
        const lt_spelling spelling = {"\"end\"", has_escapes, .avoids_markup = true};
        lt_rule rule = lark->dfa ? lt_string_rule(grammar, lark->dfa, LT_ANY_COUNT, spelling)
                                 : lt_lark_rule(grammar, lark, spelling);
        if (has_escapes && lt_rule_is_productive(grammar, rule))
            free(lt_ebnf_write(grammar, rule).ebnf);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lt_string input = {(const char *)data, size};
    if (!fuzz_is_utf8(input))
        return 0;
    lt_error error;
    lt_builder builder = {.error = &error};
    int status = lt_builder_try(&builder, translate, &input);
    lt_builder_finish(&builder);
    REQUIRE(status == 0 || fuzz_is_utf8(lt_string_of(error.message)));
    return 0;
}
