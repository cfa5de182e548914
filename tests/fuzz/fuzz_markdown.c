/* A model's text on a terminal, cut into pieces. No letter or digit is lost, added or moved. */
#include "client/cli/text_view.h"
#include "tests/fuzz/fuzz.h"

#include <ctype.h>

/* The next letter or digit outside an escape sequence, or 0 at the end. */
static char next_letter(lt_string *text, bool has_escapes) {
    for (bool in_escape = false; text->size > 0;) {
        char byte = (char)fuzz_take_byte(text);
        if (!in_escape && isalnum((unsigned char)byte))
            return byte;
        in_escape = in_escape ? byte != 'm' : has_escapes && byte == '\033';
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lt_string input = {(const char *)data, size};
    size_t width = 1 + fuzz_take_byte(&input), step = 1 + fuzz_take_byte(&input), shown_size;
    char *bytes = NULL;
    lt_text_view view = {.pen = {.out = open_memstream(&bytes, &shown_size), .look = LT_LOOK_STYLED, .width = width}};
    for (lt_string rest = input; rest.size > 0;)
        REQUIRE(lt_text_view_add(&view, fuzz_take(&rest, step)) == 0);
    REQUIRE(lt_text_view_end(&view) == 0);
    fclose(view.pen.out);
    lt_string shown = {bytes, shown_size};
    REQUIRE(fuzz_is_utf8(shown));
    for (char letter = 1; letter;)
        REQUIRE((letter = next_letter(&input, false)) == next_letter(&shown, true));
    free(bytes);
    return 0;
}
