/* Tries a model on each kind of card: alone, quantised, and divided among several. */
#include "model/tool/cards.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "model/memory/budget.h"

/* What a CUDA program has to itself on each card, roughly. */
static const struct {
    const char *name;
    uint64_t gibibytes;
} cards[] = {{"RTX 4090", 23}, {"RTX 5090", 31}, {"L40S", 44}, {"A100 80GB, H100", 78}, {"H200", 139}, {"B200", 177}};

enum { FEWEST_TOKENS = 1000 };

static bool fits(lt_model_source *source, const lt_runner_options *options, lt_layout layout, size_t card,
                 lt_fit *fit) {
    return lt_layout_fit(source, options, layout, cards[card].gibibytes << 30, fit, NULL) == 0 &&
           fit->rank_tokens >= FEWEST_TOKENS;
}

const char *lt_with_quantize(lt_quantize quantize) {
    static const char *const phrases[] = {"", " with --quantize fp8", " with --quantize nvfp4"};
    return phrases[quantize];
}

static lt_quantize narrowest_tried(lt_question asked) {
    return asked.is_quantize_fixed ? asked.quantize : LT_QUANTIZE_NVFP4;
}

static void print_one_gpu(lt_model_source *source, lt_question asked) {
    const lt_layout one = {.ranks = 1};
    printf("\nOn one GPU, allowing %s of working memory:\n",
           lt_size(lt_gpu_work_bytes(&source->config, one) + lt_gpu_reserve_bytes(one)).text);
    for (size_t card = 0; card < LT_COUNT(cards); card++) {
        lt_runner_options options = {.kv_dtype = LT_FP8, .quantize = asked.quantize};
        lt_fit fit;
        while (options.quantize <= narrowest_tried(asked) && !fits(source, &options, one, card, &fit))
            options.quantize++;
        printf("  %-16s %3" PRIu64 " GiB  ", cards[card].name, cards[card].gibibytes);
        if (options.quantize <= narrowest_tried(asked))
            printf("fits%s, with room for about %" PRId64 "k tokens of KV cache%s\n",
                   lt_with_quantize(options.quantize), fit.tokens / 1000,
                   fit.tables_on_host ? "; Engram in host memory" : "");
        else
            puts("does not fit");
    }
}

typedef struct candidates {
    int32_t count;
    lt_quantize quantize;
    lt_layout layout[LT_LAYOUT_KINDS];
    lt_fit fit[LT_LAYOUT_KINDS];
} candidates;

/* With the daemon's default flags, but for --quantize. */
static candidates find_layouts_in(lt_model_source *source, lt_layout asked, lt_quantize quantize, size_t card) {
    const lt_runner_options options = {.kv_dtype = LT_FP8, .drafter = true, .quantize = quantize};
    bool is_fixed = asked.ranks > 1;
    candidates found = {.quantize = quantize};
    for (int32_t ranks = is_fixed ? asked.ranks : 2; ranks <= LT_MAX_RANKS; ranks *= 2) {
        for (int32_t kind = 0; kind < LT_LAYOUT_KINDS; kind++) {
            lt_layout layout = found.layout[found.count] = lt_nth_layout(ranks, kind);
            bool is_asked =
                layout.expert_parallel == asked.expert_parallel && layout.dp_attention == asked.dp_attention;
            if (is_asked || !lt_routed_slots_travel(asked))
                found.count += fits(source, &options, layout, card, &found.fit[found.count]);
        }
        if (found.count || is_fixed)
            break;
    }
    return found;
}

/* The layouts of the widest format that has any. */
static candidates find_layouts(lt_model_source *source, lt_question asked, size_t card) {
    candidates found = {0};
    for (lt_quantize quantize = asked.quantize; quantize <= narrowest_tried(asked) && !found.count; quantize++)
        found = find_layouts_in(source, asked.layout, quantize, card);
    return found;
}

typedef struct flags {
    char text[80];
} flags;

/* As latentd takes them. */
static flags flags_of(const candidates *found, int32_t index) {
    flags out;
    snprintf(out.text, sizeof out.text, "%s%s", lt_name_of_layout(found->layout[index]).text,
             found->quantize ? lt_with_quantize(found->quantize) + strlen(" with") : "");
    return out;
}

static bool needs_several(lt_model_source *source, lt_question asked, size_t card) {
    const lt_runner_options options = {.kv_dtype = LT_FP8, .quantize = asked.quantize};
    lt_fit fit;
    return asked.layout.ranks > 1 || !fits(source, &options, (lt_layout){0}, card, &fit);
}

void lt_print_cards(lt_model_source *source, lt_question asked) {
    if (asked.layout.ranks <= 1)
        print_one_gpu(source, asked);
    const char *heading = "\nOn several GPUs, with each one's weights and the KV cache of all:\n";
    for (size_t card = 0; card < LT_COUNT(cards); card++) {
        if (!needs_several(source, asked, card))
            continue;
        candidates found = find_layouts(source, asked, card);
        printf("%s  %-16s %s", heading, cards[card].name, found.count ? "" : "does not fit\n");
        heading = "";
        for (int32_t i = 0; i < found.count; i++) {
            printf("%*s%-*s %10s  about %" PRId64 "k tokens", i ? 19 : 0, "", found.quantize ? 48 : 31,
                   flags_of(&found, i).text, lt_size(found.fit[i].weight_bytes).text, found.fit[i].tokens / 1000);
            if (found.layout[i].dp_attention)
                printf(", %" PRId64 "k on each", found.fit[i].rank_tokens / 1000);
            if (found.fit[i].tables_on_host)
                printf("; Engram in host memory, %s each", lt_size(found.fit[i].table_bytes).text);
            else if (found.fit[i].table_bytes)
                printf("; Engram on the GPUs");
            putchar('\n');
        }
    }
}

json_t *lt_list_layouts(lt_model_source *source, lt_question asked) {
    json_t *list = json_array();
    for (size_t card = 0; card < LT_COUNT(cards); card++) {
        candidates found = needs_several(source, asked, card) ? find_layouts(source, asked, card) : (candidates){0};
        for (int32_t i = 0; i < found.count; i++) {
            const lt_fit *fit = &found.fit[i];
            json_t *entry = json_pack("{s:s, s:i, s:s, s:I, s:I, s:I, s:I}", "card", cards[card].name, "gpus",
                                      found.layout[i].ranks, "flags", flags_of(&found, i).text, "device_weight_bytes",
                                      (json_int_t)fit->weight_bytes, "kv_tokens", (json_int_t)fit->tokens,
                                      "kv_tokens_per_gpu", (json_int_t)fit->rank_tokens, "host_table_bytes",
                                      (json_int_t)(fit->tables_on_host ? fit->table_bytes : 0));
            if (json_array_append_new(list, entry) < 0) {
                json_decref(list);
                return NULL;
            }
        }
    }
    return list;
}
