/* tokenizer.json and the files beside it. A tokenizer that opens must encode and decode. */
#include "model/chat/text.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return fuzz_mutate_json(data, size, max_size, seed);
}

static void check_prompt(const lt_text *text, const lt_prompt *prompt) {
    lt_reply *reply;
    REQUIRE(lt_reply_new(text, &(lt_reply_options){.start = prompt->reply_start}, &reply, NULL) == 0);
    for (size_t i = 0; i < prompt->tokens.count; i++) {
        REQUIRE(prompt->tokens.ids[i] >= 0 && prompt->tokens.ids[i] < lt_text_vocab(text));
        REQUIRE(fuzz_is_utf8(lt_reply_push(reply, prompt->tokens.ids[i]).answer));
    }
    lt_reply_free(reply);
    char *decoded;
    size_t size;
    REQUIRE(lt_text_decode(text, prompt->tokens.ids, prompt->tokens.count, &decoded, &size, NULL) == 0);
    REQUIRE(fuzz_is_utf8((lt_string){decoded, size}));
    free(decoded);
    free(prompt->tokens.ids);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {"tokenizer.json", "tokenizer_config.json", "generation_config.json",
                                        "config.json", NULL};
    fuzz_write_folder(data, size, names);
    lt_text *text = NULL;
    lt_error error = {0};
    if (lt_text_open(fuzz_folder(), NULL, &text, &error) < 0) {
        REQUIRE(*error.message);
        return 0;
    }
    lt_string sample =
        lt_string_of("<think>the aaaaa 12345 caf\u00e9 e\u0301 \u4f60\u597d \U0001f600\r\n\n  it's</think>");
    lt_prompt prompt;
    if (lt_text_encode_raw(text, sample, SIZE_MAX, &prompt, NULL) == 0)
        check_prompt(text, &prompt);
    lt_chat chat = {.messages = &(lt_message){.content = sample}, .message_count = 1};
    if (lt_text_encode_chat(text, &chat, SIZE_MAX, &prompt, NULL) == 0)
        check_prompt(text, &prompt);
    lt_text_close(text);
    return 0;
}
