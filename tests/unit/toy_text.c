#include "tests/unit/toy_text.h"

#include "base/integer.h"

#include <jansson.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>
#include <utf8proc.h>

#include <cmocka.h>

static json_t *toy_vocabulary(void) {
    json_t *vocabulary =
        json_pack("{sisisisisi}", "aa", TOY_AA, "aaaa", TOY_AAAA, "Hi", TOY_HI, ".Ġone", TOY_DOT_ONE, "ðŁ", TOY_F0_9F);
    for (int byte = 0, next = 256; byte < 256; byte++) {
        bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
        uint8_t spelling[5] = {0};
        utf8proc_encode_char(printable ? byte : next++, spelling);
        json_object_set_new(vocabulary, (char *)spelling, json_integer(byte));
    }
    return vocabulary;
}

static char *toy_tokenizer(bool with_think_tokens) {
    static const char *const markers[] = {
        "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"};
    json_t *added = json_array();
    for (int id = TOY_BOS; id <= (with_think_tokens ? TOY_END_THINK : TOY_ASSISTANT); id++)
        json_array_append_new(
            added, json_pack("{sisssb}", "id", id, "content", markers[id - TOY_BOS], "special", id <= TOY_EOS));
    json_t *file = json_pack("{so s{ss} s{ss so s[sss]}}", "added_tokens", added, "pre_tokenizer", "type", "ByteLevel",
                             "model", "type", "BPE", "vocab", toy_vocabulary(), "merges", "a a", "aa aa", "H i");
    char *contents = json_dumps(file, 0);
    json_decref(file);
    return contents;
}

int toy_text_try(toy_folder folder, lt_text **text, lt_error *error) {
    char dir[] = "/tmp/latent-text-XXXXXX", paths[4][64];
    assert_non_null(mkdtemp(dir));
    char *tokenizer = toy_tokenizer(!folder.without_think_tokens);
    const char *names[] = {"tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json"};
    const char *contents[] = {tokenizer, folder.tokenizer_config, folder.config, folder.generation_config};
    for (size_t i = 0; i < LT_COUNT(names); i++) {
        snprintf(paths[i], sizeof paths[i], "%s/%s", dir, names[i]);
        FILE *file = contents[i] ? fopen(paths[i], "w") : NULL;
        if (file) {
            fputs(contents[i], file);
            fclose(file);
        }
    }
    int status = lt_text_open(dir, folder.chat_format, text, error);
    for (size_t i = 0; i < LT_COUNT(names); i++)
        unlink(paths[i]);
    rmdir(dir);
    free(tokenizer);
    return status;
}

lt_text *toy_text_open(toy_folder folder) {
    lt_text *text = NULL;
    lt_error error;
    if (toy_text_try(folder, &text, &error) < 0)
        fail_msg("%s", error.message);
    return text;
}

int toy_text_set_up(void **state) {
    *state = toy_text_open((toy_folder){.chat_format = "v3"});
    return 0;
}

int toy_text_tear_down(void **state) {
    lt_text_close(*state);
    return 0;
}
