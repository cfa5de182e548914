/* Prints what DSpark drafts and how confident it is, which the daemon does not report, for
 * tests/reference/test_dspark_mathematics.py.
 *
 *     drafts MODEL cpu|cuda KV_DTYPE DRAFTS STEPS < PROMPTS
 *
 * PROMPTS is a JSON list of {"tokens", "temperature"}. They are prefilled in chunks and then decode together, sharing
 * DRAFTS drafts each. Every step that samples prints a JSON line for each sequence. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/runner.h"

enum { MAX_SEQUENCES = 8, PAGES_EACH = 32, CHUNK = 200, PAGE_TOKENS = 128 };

typedef struct driver {
    lt_runner *runner;
    int32_t drafts;
    lt_step_sequence sequences[MAX_SEQUENCES];
    lt_sampling sampling[MAX_SEQUENCES];
    int32_t pages[MAX_SEQUENCES][PAGES_EACH];
} driver;

static lt_error error;

static void require(int status) {
    if (status == 0)
        return;
    fprintf(stderr, "drafts: %s\n", error.message);
    exit(1);
}

/* A step returns its drafts only for sequences with token masks. */
static int allow_all(void *context, uint32_t *masks, int32_t count, lt_error *unused) {
    (void)unused;
    memset(masks, 0xFF, sizeof *masks * count * lt_mask_words(lt_runner_describe(context)->vocab));
    return 0;
}

static void print_result(int32_t slot, const lt_step_result *result) {
    json_t *tokens = json_array(), *drafts = json_array(), *survival = json_array();
    for (int32_t i = 0; i <= *result->accepted; i++)
        json_array_append_new(tokens, json_integer(result->sampled[i].chosen.token));
    for (int32_t i = 0; i < LT_MAX_DRAFTS; i++) {
        json_array_append_new(drafts, json_integer(result->drafts[i]));
        if (result->share)
            json_array_append_new(survival, json_real(result->share->survival[i]));
    }
    json_t *line = json_pack("{si so so so si}", "sequence", slot, "tokens", tokens, "drafts", drafts, "survival",
                             survival, "verified", result->share ? result->share->verified : 0);
    json_dumpf(line, stdout, 0);
    putchar('\n');
    json_decref(line);
}

static void run_step(const driver *d, const lt_step_sequence *sequences, int32_t count) {
    const lt_step_result *results = NULL;
    require(lt_runner_submit(d->runner, sequences, count, d->drafts, NULL, &(lt_masker){allow_all, d->runner}, &error));
    require(lt_runner_collect(d->runner, &results, &error));
    for (int32_t i = 0; i < count; i++)
        if (sequences[i].sampling)
            print_result(sequences[i].slot, &results[i]);
}

static void prefill(driver *d, int32_t slot, const json_t *prompt) {
    const json_t *ids = json_object_get(prompt, "tokens");
    int32_t length = (int32_t)json_array_size(ids), tokens[CHUNK];
    d->sampling[slot] = (lt_sampling){.seed = slot,
                                      .temperature = (float)json_number_value(json_object_get(prompt, "temperature")),
                                      .top_p = 1,
                                      .repetition_penalty = 1};
    for (int32_t i = 0; i < PAGES_EACH; i++)
        d->pages[slot][i] = slot * PAGES_EACH + i;
    d->sequences[slot] = (lt_step_sequence){.slot = slot,
                                            .rows = 1 + LT_MAX_DRAFTS,
                                            .pages = d->pages[slot],
                                            .page_count = PAGES_EACH,
                                            .sampling = &d->sampling[slot],
                                            .is_masked = true};
    for (int32_t position = 0; position < length; position += CHUNK) {
        lt_step_sequence chunk = d->sequences[slot];
        chunk.tokens = tokens;
        chunk.position = position;
        chunk.rows = LT_MIN(length - position, CHUNK);
        chunk.is_masked = position + CHUNK >= length;
        chunk.sampling = chunk.is_masked ? chunk.sampling : NULL;
        for (int32_t i = 0; i < chunk.rows; i++)
            tokens[i] = (int32_t)json_integer_value(json_array_get(ids, position + i));
        run_step(d, &chunk, 1);
    }
}

static void ignore_line(void *context, const char *line) {
    (void)context;
    (void)line;
}

int main(int argc, char **argv) {
    json_t *prompts = argc == 6 ? json_loadf(stdin, 0, NULL) : NULL;
    int32_t count = (int32_t)json_array_size(prompts);
    if (count < 1 || count > MAX_SEQUENCES) {
        fputs("usage: drafts MODEL cpu|cuda f32|bf16|fp8 DRAFTS STEPS < PROMPTS\n", stderr);
        return 2;
    }
    lt_dtype kv_dtype = strcmp(argv[3], "f32") == 0 ? LT_F32 : strcmp(argv[3], "bf16") == 0 ? LT_BF16 : LT_FP8;
    lt_backend *backend = NULL;
    const lt_backend_options device = {.activations = kv_dtype == LT_FP8 ? LT_ACTIVATIONS_AUTO : LT_ACTIVATIONS_BF16};
    require((strcmp(argv[2], "cpu") == 0 ? lt_cpu_open : lt_cuda_open)(&device, &backend, &error));
    const lt_runner_options options = {.model_dir = argv[1],
                                       .kv_dtype = kv_dtype,
                                       .kv_tokens = MAX_SEQUENCES * PAGES_EACH * PAGE_TOKENS,
                                       .max_batch = MAX_SEQUENCES,
                                       .prefill_chunk = CHUNK,
                                       .graphs = true,
                                       .drafter = true,
                                       .log = ignore_line};
    driver d = {.drafts = (int32_t)strtol(argv[4], NULL, 10)};
    require(lt_runner_open(backend, &options, &d.runner, &error));
    for (int32_t slot = 0; slot < count; slot++)
        prefill(&d, slot, json_array_get(prompts, slot));
    for (long steps = strtol(argv[5], NULL, 10); steps > 0; steps--)
        run_step(&d, d.sequences, count);
    lt_runner_close(d.runner);
    backend->device->close(backend);
    json_decref(prompts);
    return 0;
}
