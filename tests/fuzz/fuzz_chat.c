/* A chat in JSON, through every prompt format. The token cache changes no id. */
#include "base/chat_json.h"
#include "model/chat/text.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return fuzz_mutate_json(data, size, max_size, seed);
}

static void render(const lt_text *text, lt_chat chat) {
    lt_cache_user user = {.cache = lt_token_cache_new(1 << 12)};
    size_t count = chat.message_count;
    for (chat.message_count = count > 2 ? count - 2 : count; chat.message_count <= count; chat.message_count++) {
        lt_prompt plain, turn;
        if (lt_text_encode_chat(text, &chat, SIZE_MAX, &plain, NULL) < 0)
            continue;
        REQUIRE(lt_text_encode_cached(text, &chat, &user, SIZE_MAX, &turn, NULL) == 0);
        REQUIRE(turn.tokens.count == plain.tokens.count &&
                memcmp(turn.tokens.ids, plain.tokens.ids, plain.tokens.count * sizeof(int32_t)) == 0);
        free(plain.tokens.ids);
        free(turn.tokens.ids);
    }
    lt_token_cache_free(user.cache);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    json_t *request = json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL);
    lt_arena arena = {0};
    lt_chat chat;
    lt_error error;
    if (lt_chat_from_json(request, LT_IGNORE_UNKNOWN_KEYS, &arena, &chat, &error) == 0)
        for (unsigned format = 0; format < FUZZ_FORMATS; format++)
            render(fuzz_text(format), chat);
    lt_arena_release(&arena);
    json_decref(request);
    return 0;
}
