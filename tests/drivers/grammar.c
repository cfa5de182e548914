/* Usage: grammar MODEL_DIR CHAT_FORMAT
 *
 * Tries constraints without a model's weights, for tests/system/test_grammars.py. Each line of input is a
 * chat request with `json_schema` (as text) or `regex`, and with
 *   texts     answers to try against the masks; `accepts` in the line of output says which of them can be written
 *   samples   how many answers to draw at random; the output has those that ended, each with its `text` and `calls`
 * For a refused request the output has `error`. */
#include <stdio.h>
#include <stdlib.h>

#include "base/chat_json.h"
#include "base/integer.h"
#include "kernels/sampling.h"
#include "model/checkpoint/files.h"
#include "model/grammar/constraint.h"

enum { LONGEST_SAMPLE = 600 };

static lt_text *text;
static int32_t vocab, eos;
static uint64_t draws;

static uint64_t draw(uint64_t bound) {
    return lt_mix64(++draws) % bound;
}

static lt_token_list encode(lt_string string) {
    lt_prompt prompt;
    if (lt_text_encode(text, string, SIZE_MAX, &prompt, NULL) < 0)
        abort();
    return prompt.tokens;
}

static bool accepts(const lt_constraint *start, lt_string answer) {
    lt_constraint *constraint = lt_constraint_copy(start);
    lt_token_list tokens = encode(answer);
    bool is_allowed = true;
    for (size_t i = 0; i <= tokens.count && is_allowed; i++) {
        if (lt_constraint_fill(constraint, tokens.ids, (int32_t)i, NULL, 0) < 0)
            abort();
        is_allowed = lt_mask_allows(lt_constraint_masks(constraint), i < tokens.count ? tokens.ids[i] : eos);
    }
    free(tokens.ids);
    lt_constraint_free(constraint);
    return is_allowed;
}

/* Any allowed token, but often one that closes something, and seldom whitespace. */
static int32_t pick(const uint32_t *mask, int32_t length) {
    bool closes = draw(100) < (uint64_t)LT_MIN(20 + length, 80);
    int32_t picked = -1;
    uint64_t total = 0;
    for (int32_t token = 0; token < vocab; token++) {
        if (!lt_mask_allows(mask, token))
            continue;
        lt_string bytes = lt_text_token(text, token);
        bool is_closing = token == eos || (bytes.data[0] && strchr("\"]},</", bytes.data[0]));
        uint64_t weight = closes && is_closing ? 100000 : bytes.data[0] <= ' ' ? 1 : 10;
        if (draw(total += weight) < weight)
            picked = token;
    }
    return picked;
}

static void note_chunk(lt_reply_chunk chunk, lt_buffer *answer, json_t *calls) {
    lt_buffer_append(answer, chunk.answer);
    for (const lt_call_delta *call = chunk.deltas; chunk.delta_count-- > 0; call++)
        if (call->arguments.size > 0)
            json_array_append_new(calls, json_pack("[s%s%]", call->name.data, call->name.size, call->arguments.data,
                                                   call->arguments.size));
}

static void add_sample(const lt_constraint *start, const lt_chat *chat, json_t *samples) {
    lt_constraint *constraint = lt_constraint_copy(start);
    lt_reply *reply = NULL;
    if (lt_reply_new(text, &(lt_reply_options){.chat = chat}, &reply, NULL) < 0)
        abort();
    lt_buffer answer = {0};
    json_t *calls = json_array();
    int32_t tokens[LONGEST_SAMPLE];
    for (int32_t i = 0; i < LONGEST_SAMPLE; i++) {
        if (lt_constraint_fill(constraint, tokens, i, NULL, 0) < 0)
            abort();
        tokens[i] = pick(lt_constraint_masks(constraint), i);
        note_chunk(tokens[i] == eos ? lt_reply_finish(reply) : lt_reply_push(reply, tokens[i]), &answer, calls);
        if (tokens[i] == eos) {
            lt_string all = lt_buffer_view(&answer);
            json_array_append_new(samples, json_pack("{ss% sO}", "text", all.data, all.size, "calls", calls));
            break;
        }
    }
    json_decref(calls);
    lt_buffer_release(&answer);
    lt_reply_free(reply);
    lt_constraint_free(constraint);
}

static json_t *try_request(lt_grammars *grammars, const json_t *request, lt_arena *arena) {
    lt_error error;
    lt_chat chat = {0};
    lt_string schema = lt_json_text(json_object_get(request, "json_schema"));
    lt_string regex = lt_json_text(json_object_get(request, "regex"));
    lt_constraint_options options = {
        .shape = {schema.size ? &schema : NULL, regex.size ? &regex : NULL, .chat = &chat}};
    lt_constraint *constraint = NULL;
    if (lt_chat_from_json(request, LT_IGNORE_UNKNOWN_KEYS, arena, &chat, &error) < 0 ||
        lt_constraint_new(grammars, &options, &constraint, &error) < 0)
        return json_pack("{ss}", "error", error.message);
    json_t *accepted = json_array(), *samples = json_array();
    const json_t *texts = json_object_get(request, "texts");
    for (size_t i = 0; i < json_array_size(texts); i++)
        json_array_append_new(accepted, json_boolean(accepts(constraint, lt_json_text(json_array_get(texts, i)))));
    for (json_int_t i = json_integer_value(json_object_get(request, "samples")); i > 0; i--)
        add_sample(constraint, &chat, samples);
    lt_constraint_free(constraint);
    return json_pack("{so so}", "accepts", accepted, "samples", samples);
}

int main(int argc, char **argv) {
    lt_error error = {"usage: grammar MODEL_DIR CHAT_FORMAT"};
    if (argc != 3 || lt_text_open(argv[1], argv[2], &text, &error) < 0) {
        fprintf(stderr, "%s\n", error.message);
        return 2;
    }
    vocab = lt_text_vocab(text);
    eos = lt_text_generation(text)->eos[0];
    lt_grammars *grammars = lt_grammars_new(text, vocab);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        lt_arena arena = {0};
        json_t *request = json_loadb(line, size, JSON_ALLOW_NUL, NULL),
               *result = try_request(grammars, request, &arena);
        json_dumpf(result, stdout, 0);
        putchar('\n');
        json_decref(result);
        json_decref(request);
        lt_arena_release(&arena);
    }
    free(line);
    lt_grammars_free(grammars);
    lt_text_close(text);
    return 0;
}
