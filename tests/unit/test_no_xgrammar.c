/* A build without XGrammar. The stand-in is defined here, so the linker never takes the shim. */
#include "model/grammar/constraint.h"
#include "model/grammar/no_xgrammar.c" // NOLINT(bugprone-suspicious-include)
#include "tests/unit/toy_text.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

static void both_constraints_are_refused_by_name(void **state) {
    lt_text *text = toy_text_open((toy_folder){.chat_format = "v3.1"});
    lt_grammars *grammars = lt_grammars_new(text, lt_text_vocab(text));
    const lt_string schema = lt_string_of("{}");
    const lt_tool tool = {.name = lt_string_of("f")};
    const lt_chat chat = {0}, forcing = {.tools = {&tool, 1}, .tool_choice = LT_TOOLS_REQUIRED};
    lt_constraint *constraint = NULL;
    lt_error error;
    assert_int_equal(
        lt_constraint_new(grammars, &(lt_constraint_options){.shape = {&schema, .chat = &chat}}, &constraint, &error),
        -ENOTSUP);
    assert_string_equal(error.message, "json_schema: this latentd was built without XGrammar");
    assert_int_equal(lt_constraint_new(grammars, &(lt_constraint_options){.shape.chat = &forcing}, &constraint, &error),
                     -ENOTSUP);
    assert_string_equal(error.message, "tool_choice: this latentd was built without XGrammar");
    lt_grammars_free(grammars);
    lt_text_close(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(both_constraints_are_refused_by_name)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
