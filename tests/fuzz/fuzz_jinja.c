/* A chat template. It ends soon, and a failure has a message. */
#include "model/chat/jinja/jinja.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *template = strndup((const char *)data, size);
    json_t *variables = json_pack("{s[{ss ss}]}", "messages", "role", "user", "content", "Hi");
    lt_buffer output = {0};
    lt_error error = {""};
    REQUIRE(lt_jinja_render(template, variables, &output, &error) == 0 || *error.message);
    lt_buffer_release(&output);
    json_decref(variables);
    free(template);
    return 0;
}
