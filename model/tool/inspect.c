/* `latent-model inspect`: what a model folder holds, what serving it takes, and which GPUs it fits. */
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "hub/listing.h"
#include "hub/models.h"
#include "model/arch/arch.h"
#include "model/arch/registry.h"
#include "model/config/keys.h"
#include "model/memory/budget.h"
#include "model/tool/cards.h"
#include "model/tool/commands.h"

static const char usage[] =
    "Usage: latent-model inspect MODEL [--json] [--quantize FORMAT] [--tp N [--ep N] [--dp-attention]]\n"
    "Says, from its configuration alone, what a model needs and which GPUs it fits.\n"
    "MODEL is a folder, or OWNER/NAME on the Hugging Face hub, of which only the configuration is fetched.\n"
    "If the weights are there, it also checks every tensor's name, shape, type and extent.\n"
    "\n"
    "  --json          print one JSON object\n"
    "  --revision REV  a branch, tag or commit in place of main\n"
    "  --quantize F    off, fp8 or nvfp4: size everything as latentd would with that flag\n"
    "  --tp N          list the layouts of N GPUs, instead of the fewest that fit\n"
    "  --ep N          with --tp N: only the layout with whole experts on each GPU\n"
    "  --dp-attention  with --tp N: only the layout in which each GPU has its own requests\n"
    "  --help          show this\n";

typedef struct findings {
    lt_model_source source;
    lt_question asked;
    bool checked;
    lt_totals published;
    const char *formats;
    uint64_t loaded_bytes[LT_QUANTIZE_KINDS]; /* on the device, for each value of --quantize */
    uint64_t drafting_bytes;                  /* the same as asked for, and with any drafter */
    uint64_t table_bytes;                     /* the part of those that may lie in host memory instead */
} findings;

static void print_note(const char *line) {
    fprintf(stderr, "latent-model: %s\n", line);
}

static void note(void *context, const char *line) {
    (void)context;
    print_note(line);
}

static int device_bytes(findings *f, lt_quantize quantize, bool drafter, uint64_t *bytes, lt_error *error) {
    lt_model_source *source = &f->source;
    lt_weights weights = {0};
    int status = lt_source_plan(source, quantize, drafter, error);
    if (!status)
        status = lt_weights_lay_out(&weights, source, NULL, error);
    *bytes = weights.bytes;
    f->table_bytes = weights.table_bytes;
    lt_weights_free(&weights);
    return status;
}

static int examine(const char *dir, findings *f, lt_error *error) {
    lt_model_source *source = &f->source;
    int status = lt_model_config_read(dir, &source->config, error);
    if (!status)
        status = lt_layout_check(&source->config, f->asked.layout, error);
    if (status)
        return status;
    status = lt_source_match(source, dir, &(lt_reporter){.log = note}, error);
    f->checked = status == 0;
    if (status == -ENODATA)
        status = lt_source_assume(source, dir, error);
    if (status)
        return status;

    if (f->checked) {
        f->published.tensors = source->checkpoint.count;
        for (size_t i = 0; i < source->checkpoint.count; i++)
            f->published.bytes += source->checkpoint.tensors[i].bytes;
    } else {
        f->published = lt_inventory_totals(&source->inventory, &source->config);
    }
    for (lt_quantize quantize = LT_QUANTIZE_OFF; quantize < LT_QUANTIZE_KINDS && !status; quantize++) {
        status = device_bytes(f, quantize, false, &f->loaded_bytes[quantize], error);
        if (quantize == f->asked.quantize)
            f->formats = lt_source_formats(source);
    }
    if (!status)
        status = device_bytes(f, f->asked.quantize, source->has_drafter, &f->drafting_bytes, error);
    return status;
}

static uint64_t kv_bytes_per_token(const lt_model_config *config, lt_dtype dtype) {
    lt_cache_spec spec;
    lt_cache_spec_make(config, dtype, config->num_hidden_layers, &spec);
    return spec.total.page / spec.page_tokens;
}

static void make_default_spec(const lt_model_source *source, lt_dtype dtype, lt_cache_spec *spec) {
    const lt_model_config *c = &source->config;
    lt_cache_spec_make(c, dtype, c->num_hidden_layers + (source->has_drafter ? c->draft_layers : 0), spec);
}

/* Of the pool that a daemon with default flags needs on a GPU for the model's whole context. */
static uint64_t full_pool_bytes(const lt_model_source *source, lt_dtype dtype) {
    lt_cache_spec spec;
    make_default_spec(source, dtype, &spec);
    int32_t pages = LT_CEIL_DIV(source->config.max_position_embeddings, spec.page_tokens) + source->has_drafter;
    return lt_kv_pool_bytes(&(lt_kv_pool){.spec = &spec, .pages = pages, .slots = LT_GPU_SLOTS, .has_snapshots = true});
}

static uint64_t full_device_bytes(const findings *f) {
    const lt_layout one = {.ranks = 1};
    return f->drafting_bytes + full_pool_bytes(&f->source, LT_FP8) + lt_gpu_work_bytes(&f->source.config, one) +
           lt_gpu_reserve_bytes(one);
}

static int print_json(findings *f, lt_error *error) {
    const lt_model_config *c = &f->source.config;
    json_t *object =
        json_pack("{s:s, s:I, s:I, s:i, s:I, s:I, s:b, s:I, s:I, s:I, s:o}", "model_type", c->model_type, "tensors",
                  (json_int_t)f->published.tensors, "weight_bytes", (json_int_t)f->published.bytes, "max_context",
                  c->max_position_embeddings, "kv_bytes_per_token", (json_int_t)kv_bytes_per_token(c, LT_FP8),
                  "device_weight_bytes", (json_int_t)f->loaded_bytes[f->asked.quantize], "weights_checked", f->checked,
                  "full_context_kv_bytes", (json_int_t)full_pool_bytes(&f->source, LT_FP8), "full_context_device_bytes",
                  (json_int_t)full_device_bytes(f), "engram_bytes", (json_int_t)f->table_bytes, "layouts",
                  lt_list_layouts(&f->source, f->asked));
    if (!object)
        return lt_fail(error, -ENOMEM, "out of memory");
    json_dumpf(object, stdout, 0);
    putchar('\n');
    json_decref(object);
    return 0;
}

/* For a cache with parts that do not grow with the context. */
static void print_full_context(const findings *f) {
    const lt_model_config *c = &f->source.config;
    lt_cache_spec spec;
    make_default_spec(&f->source, LT_FP8, &spec);
    if (!spec.total.slot)
        return;
    printf("           and %s for each of %d sequences, and %s for each snapshot of the prefix cache\n",
           lt_size(spec.total.slot).text, LT_GPU_SLOTS, lt_size(spec.total.snapshot).text);
    printf("           %d tokens: %s, in a pool of %s (%s in BF16); %s with weights and working memory\n",
           c->max_position_embeddings, lt_size(kv_bytes_per_token(c, LT_FP8) * c->max_position_embeddings).text,
           lt_size(full_pool_bytes(&f->source, LT_FP8)).text, lt_size(full_pool_bytes(&f->source, LT_BF16)).text,
           lt_size(full_device_bytes(f)).text);
}

static void print_words(findings *f) {
    const lt_model_config *c = &f->source.config;
    printf("Model      %s: %d layers, hidden size %d, %d heads, vocabulary %d\n", c->model_type, c->num_hidden_layers,
           c->hidden_size, c->num_attention_heads, c->vocab_size);
    if (c->n_routed_experts)
        printf("Experts    %d of %d for each token, and %d shared\n", c->num_experts_per_tok, c->n_routed_experts,
               c->n_shared_experts);
    if (c->arch->describe)
        c->arch->describe(c);
    if (f->source.has_drafter)
        printf("Drafting   with its %s\n", c->drafter->name);
    printf("Context    %d tokens\n", c->max_position_embeddings);
    printf("Tensors    %" PRIu64 ", %s: %s\n", f->published.tensors, lt_size(f->published.bytes).text,
           f->checked ? "all checked" : "from config.json, since the weights are not here");
    printf("Loaded     %s in %s", lt_size(f->loaded_bytes[f->asked.quantize]).text, f->formats);
    fputs(lt_with_quantize(f->asked.quantize), stdout);
    for (lt_quantize quantize = f->asked.quantize + 1; quantize < LT_QUANTIZE_KINDS; quantize++)
        if (f->loaded_bytes[quantize] < f->loaded_bytes[quantize - 1])
            printf(", %s%s", lt_size(f->loaded_bytes[quantize]).text, lt_with_quantize(quantize));
    if (f->table_bytes)
        printf("\nEngram     %s of that, divided among the GPUs, or in host memory where it does not fit",
               lt_size(f->table_bytes).text);
    printf("\nKV cache   %" PRIu64 " bytes a token in FP8, %" PRIu64 " in BF16\n", kv_bytes_per_token(c, LT_FP8),
           kv_bytes_per_token(c, LT_BF16));
    print_full_context(f);
    lt_print_cards(&f->source, f->asked);
}

enum { CARRY_ON = -1 };

static int wrong_call(const char *message) {
    print_note(message);
    return 2;
}

/* 0 unless the text is a number of ranks. */
static int32_t parse_ranks(const char *text) {
    char *end = NULL;
    long ranks = strtol(text, &end, 10);
    return *end || ranks < 1 || ranks > LT_MAX_RANKS ? 0 : (int32_t)ranks;
}

static bool parse_quantize(const char *text, lt_question *asked) {
    int32_t choice = lt_index_in((const char *const[]){"off", "fp8", "nvfp4", NULL}, text);
    asked->quantize = (lt_quantize)LT_MAX(choice, 0);
    asked->is_quantize_fixed = true;
    return choice >= 0;
}

/* Returns an exit status, or CARRY_ON with the model at argv[optind]. */
static int parse_arguments(int argc, char **argv, bool *json, const char **revision, lt_question *asked) {
    enum { TP = 256, EP, DP_ATTENTION, QUANTIZE, REVISION };
    static const struct option options[] = {{"json", no_argument, NULL, 'j'},
                                            {"help", no_argument, NULL, 'h'},
                                            {"tp", required_argument, NULL, TP},
                                            {"ep", required_argument, NULL, EP},
                                            {"dp-attention", no_argument, NULL, DP_ATTENTION},
                                            {"quantize", required_argument, NULL, QUANTIZE},
                                            {"revision", required_argument, NULL, REVISION},
                                            {0}};
    int32_t tp = 1, ep = 1;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 'h')
            return fputs(usage, stdout) == EOF;
        if (option == '?')
            return 2;
        *json |= option == 'j';
        asked->layout.dp_attention |= option == DP_ATTENTION;
        if (option == QUANTIZE && !parse_quantize(optarg, asked))
            return wrong_call("--quantize takes off, fp8 or nvfp4");
        if (option == REVISION && !lt_hub_is_revision(*revision = optarg))
            return wrong_call("--revision takes the name of a branch, tag or commit");
        if (option == TP || option == EP)
            *(option == TP ? &tp : &ep) = parse_ranks(optarg);
    }
    if (!tp || !ep)
        return wrong_call("--tp and --ep take a number from 1 to 64");
    if (ep != 1 && ep != tp)
        return wrong_call("--ep must be 1 or equal --tp");
    asked->layout.ranks = tp;
    asked->layout.expert_parallel = ep > 1;
    if (argc - optind == 1)
        return CARRY_ON;
    fputs(usage, stderr);
    return 2;
}

int lt_inspect_main(int argc, char **argv) {
    bool json = false;
    const char *revision = NULL;
    findings f = {0};
    int exit_status = parse_arguments(argc, argv, &json, &revision, &f.asked);
    if (exit_status != CARRY_ON)
        return exit_status;
    lt_error error;
    lt_hub hub = LT_HUB(print_note);
    lt_model_preview preview;
    int status = lt_model_preview_open(&hub, argv[optind], revision, &preview, &error);
    if (!status)
        status = examine(preview.folder.text, &f, &error);
    lt_model_preview_close(&preview);
    if (!status && json)
        status = print_json(&f, &error);
    else if (!status)
        print_words(&f);
    if (status)
        print_note(error.message);
    lt_source_close(&f.source);
    return status ? 1 : 0;
}
