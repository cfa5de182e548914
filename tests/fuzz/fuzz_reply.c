/* The reply decoder. With stop strings, its answer is the one without them, cut where the first of them appears. */
#include "model/chat/text.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_STOPS = 4, MAX_TOKENS = 1024, MAX_ANSWER_BYTES = 64 * MAX_TOKENS };

typedef struct answer {
    char text[MAX_ANSWER_BYTES];
    size_t size;
    bool stopped;
} answer;

static void append(answer *all, lt_reply_chunk chunk) {
    REQUIRE(fuzz_is_utf8(chunk.answer) && fuzz_is_utf8(chunk.reasoning));
    REQUIRE(chunk.answer.size <= sizeof all->text - all->size);
    if (chunk.answer.size)
        memcpy(all->text + all->size, chunk.answer.data, chunk.answer.size);
    all->size += chunk.answer.size;
    all->stopped |= chunk.stopped;
}

/* A byte is an id, but that 255 makes the next count from 255, past the vocabulary's end too. */
static bool decode(const lt_reply_options *options, lt_string tokens, answer *all) {
    lt_reply *reply;
    if (lt_reply_new(fuzz_text(0), options, &reply, NULL) < 0)
        return false;
    all->size = all->stopped = 0;
    while (tokens.size && !all->stopped) {
        int32_t token = fuzz_take_byte(&tokens);
        append(all, lt_reply_push(reply, token < 255 ? token : 255 + fuzz_take_byte(&tokens) % 32));
    }
    append(all, lt_reply_finish(reply));
    lt_reply_free(reply);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lt_string input = {(const char *)data, size}, stops[MAX_STOPS];
    lt_reply_options options = {.start = fuzz_take_byte(&input) % 3, .stops = stops};
    options.stop_count = fuzz_take_byte(&input) % (MAX_STOPS + 1);
    for (size_t i = 0; i < options.stop_count; i++)
        stops[i] = fuzz_take(&input, fuzz_take_byte(&input) % 16);
    lt_string tokens = fuzz_take(&input, MAX_TOKENS);

    static answer cut, whole;
    if (!decode(&options, tokens, &cut))
        return 0;
    REQUIRE(decode(&(lt_reply_options){.start = options.start}, tokens, &whole));
    REQUIRE(cut.size <= whole.size && memcmp(cut.text, whole.text, cut.size) == 0);
    bool stop_follows = false;
    for (size_t i = 0; i < options.stop_count; i++) {
        REQUIRE(!memmem(cut.text, cut.size, stops[i].data, stops[i].size));
        const char *rest = whole.text + cut.size;
        stop_follows |= memmem(rest, whole.size - cut.size, stops[i].data, stops[i].size) == rest;
    }
    REQUIRE(cut.size == whole.size ? !cut.stopped : stop_follows);
    return 0;
}
