/* Text through the tokenizer: it decodes to itself, a limit is exact, and no message can forge a marker. */
#include <errno.h>

#include "model/chat/text.h"
#include "tests/fuzz/fuzz.h"

static void check_round_trip(const lt_text *text, lt_string input) {
    lt_prompt prompt, unused;
    int status = lt_text_encode(text, input, SIZE_MAX, &prompt, NULL);
    REQUIRE(status == (fuzz_is_utf8(input) ? 0 : -EINVAL));
    if (status < 0)
        return;
    size_t count = prompt.tokens.count, size;
    char *decoded;
    REQUIRE(lt_text_decode(text, prompt.tokens.ids, count, &decoded, &size, NULL) == 0);
    REQUIRE(size == input.size && memcmp(decoded, input.data, size) == 0);
    free(decoded);
    free(prompt.tokens.ids);
    REQUIRE(count == 0 || lt_text_encode(text, input, count - 1, &unused, NULL) == -E2BIG);
    REQUIRE(lt_text_encode(text, input, count, &unused, NULL) == 0);
    free(unused.tokens.ids);
}

/* In the seeds' tokenizer, markers alone are long and start with '<'. */
static int count_markers(const lt_text *text, lt_string content) {
    const lt_message messages[] = {{.role = LT_ROLE_SYSTEM, .content = content}, {.content = content}};
    lt_prompt prompt;
    REQUIRE(lt_text_encode_chat(text, &(lt_chat){.messages = messages, .message_count = 2}, SIZE_MAX, &prompt, NULL) ==
            0);
    int count = 0;
    for (size_t i = 0; i < prompt.tokens.count; i++) {
        lt_string token = lt_text_token(text, prompt.tokens.ids[i]);
        count += token.size > 1 && token.data[0] == '<';
    }
    free(prompt.tokens.ids);
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lt_string input = {(const char *)data, size};
    const lt_text *text = fuzz_text(fuzz_take_byte(&input));
    check_round_trip(text, input);
    if (fuzz_is_utf8(input))
        REQUIRE(count_markers(text, input) == count_markers(text, lt_string_of("x")));
    return 0;
}
