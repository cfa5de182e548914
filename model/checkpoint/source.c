/* Holds a checkpoint against the inventory, so that every stored tensor is accounted for before any is read. */
#include "model/checkpoint/source.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/arch/arch.h"
#include "model/weights/declare.h"

typedef struct matcher {
    lt_model_source *source;
    bool *claimed; /* per stored tensor */
    lt_error *error;
} matcher;

/* The two spellings of NVFP4's tensors. */
typedef struct fp4_names {
    const char *values, *global_scale, *input_scale;
} fp4_names;

static const fp4_names modelopt = {"weight", "weight_scale_2", "input_scale"};
static const fp4_names compressed_tensors = {"weight_packed", "weight_global_scale", "input_global_scale"};

typedef struct shape_text {
    char text[LT_MAX_RANK * 22 + 1];
} shape_text;

static shape_text describe_shape(int32_t rank, const int64_t *shape) {
    shape_text out = {""};
    size_t used = 0;
    for (int32_t i = 0; i < rank; i++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    return out;
}

static const lt_stored *find_part(const lt_model_source *source, const lt_tensor *tensor, const char *part) {
    return lt_checkpoint_find(&source->checkpoint, lt_name_of_part(tensor, part).text);
}

static bool is_stored(const lt_model_source *source, const lt_tensor *tensor) {
    return lt_checkpoint_find(&source->checkpoint, lt_name_of(tensor).text) ||
           (!lt_is_vector(tensor) && find_part(source, tensor, compressed_tensors.values));
}

/* What a stored tensor must be. ANY_FLOAT stands for BF16, F16 and F32, and a scalar may have the shape [1] too. */
typedef struct expectation {
    lt_stored_type type;
    int32_t rank;
    int64_t shape[2];
} expectation;

#define ANY_FLOAT LT_STORED_BF16

static int claim(matcher *m, lt_tensor_name name, expectation want, const lt_stored **found) {
    const lt_stored *stored = lt_checkpoint_find(&m->source->checkpoint, name.text);
    if (!stored)
        return lt_fail(m->error, -EINVAL, "tensor %s is missing", name.text);
    bool is_float = stored->type == LT_STORED_BF16 || stored->type == LT_STORED_F16 || stored->type == LT_STORED_F32;
    if (want.type == ANY_FLOAT ? !is_float : stored->type != want.type)
        return lt_fail(m->error, -EINVAL, "tensor %s in %s has dtype %s, but must be %s", name.text,
                       stored->shard->name, stored->type_name,
                       want.type == ANY_FLOAT ? "BF16, F16 or F32" : lt_stored_type_name(want.type));
    if (want.rank == 0 && stored->rank == 1)
        want = (expectation){want.type, 1, {1}};
    if (stored->rank != want.rank || memcmp(stored->shape, want.shape, (size_t)want.rank * sizeof *want.shape) != 0)
        return lt_fail(m->error, -EINVAL, "tensor %s in %s has shape [%s], but config.json implies [%s]", name.text,
                       stored->shard->name, describe_shape(stored->rank, stored->shape).text,
                       describe_shape(want.rank, want.shape).text);
    m->claimed[stored - m->source->checkpoint.tensors] = true;
    *found = stored;
    return 0;
}

/* Repacks may have floats for E8M0 scales, and V3's name or that of compressed-tensors for them. */
static int claim_block_scales(matcher *m, lt_tensor *t, int32_t rows, int32_t cols) {
    const char *part = find_part(m->source, t, "weight_scale_inv") ? "weight_scale_inv"
                       : find_part(m->source, t, "weight_scale")   ? "weight_scale"
                                                                   : m->source->config.arch->naming->block_scales;
    const lt_stored *scales = find_part(m->source, t, part);
    lt_stored_type type = scales && scales->type == LT_STORED_E8M0 ? LT_STORED_E8M0 : ANY_FLOAT;
    return claim(m, lt_name_of_part(t, part), (expectation){type, 2, {rows, cols}}, &t->scales);
}

static int match_mxfp4(matcher *m, lt_tensor *t) {
    t->format = LT_MXFP4;
    if (t->cols % LT_MXFP4_GROUP)
        return lt_fail(m->error, -EINVAL, "tensor %s is in FP4, but its %d columns are not a multiple of %d",
                       lt_name_of(t).text, t->cols, LT_MXFP4_GROUP);
    int status = claim(m, lt_name_of(t), (expectation){LT_STORED_I8, 2, {t->rows, t->cols / 2}}, &t->stored);
    return status ? status : claim_block_scales(m, t, t->rows, t->cols / LT_MXFP4_GROUP);
}

static int match_fp8(matcher *m, lt_tensor *t) {
    int32_t block = m->source->config.scale_block;
    t->format = LT_FP8;
    int status = claim(m, lt_name_of(t), (expectation){LT_STORED_FP8, 2, {t->rows, t->cols}}, &t->stored);
    return status ? status : claim_block_scales(m, t, LT_CEIL_DIV(t->rows, block), LT_CEIL_DIV(t->cols, block));
}

static int match_fp4(matcher *m, lt_tensor *t, const fp4_names *names) {
    t->format = LT_NVFP4;
    t->reciprocal_scales = names == &compressed_tensors;
    expectation values = {LT_STORED_U8, 2, {t->rows, t->cols / 2}};
    expectation groups = {LT_STORED_FP8, 2, {t->rows, t->cols / LT_NVFP4_GROUP}};
    expectation scalar = {.type = ANY_FLOAT};
    int status = claim(m, lt_name_of_part(t, names->values), values, &t->stored);
    if (!status)
        status = claim(m, lt_name_of_part(t, "weight_scale"), groups, &t->scales);
    if (!status)
        status = claim(m, lt_name_of_part(t, names->global_scale), scalar, &t->global_scale);
    if (!status && find_part(m->source, t, names->input_scale))
        status = claim(m, lt_name_of_part(t, names->input_scale), scalar, &t->input_scale);
    return status;
}

static int match_row_table(matcher *m, lt_tensor *t) {
    const char *scales = m->source->config.arch->naming->block_scales;
    if (!find_part(m->source, t, scales))
        return claim(m, lt_name_of(t), (expectation){ANY_FLOAT, 2, {t->rows, t->cols}}, &t->stored);
    t->format = LT_FP8;
    int status = claim(m, lt_name_of(t), (expectation){LT_STORED_FP8, 2, {t->rows, t->cols}}, &t->stored);
    expectation groups = {LT_STORED_E8M0, 2, {t->rows, t->cols / LT_ENGRAM_SCALE_GROUP}};
    return status ? status : claim(m, lt_name_of_part(t, scales), groups, &t->scales);
}

/* Configs leave out too much of what a checkpoint does, so the shard headers decide each matrix's format. Going by the
 * scales as well as the values lets a fault name the one tensor that is odd. */
static int match_tensor(matcher *m, lt_tensor *t) {
    const lt_model_source *source = m->source;
    if (t->use != LT_NEEDED && !is_stored(source, t))
        return 0;
    if (lt_is_vector(t))
        return claim(m, lt_name_of(t), (expectation){ANY_FLOAT, 1, {t->cols}}, &t->stored);
    if (t->kind == LT_EXACT_MATRIX || t->kind == LT_ID_TABLE)
        return claim(m, lt_name_of(t),
                     (expectation){t->kind == LT_ID_TABLE ? LT_STORED_I64 : ANY_FLOAT, 2, {t->rows, t->cols}},
                     &t->stored);
    if (t->kind == LT_ROW_TABLE)
        return match_row_table(m, t);
    const lt_stored *weight = find_part(source, t, "weight");
    lt_stored_type type = weight && t->kind == LT_LINEAR ? weight->type : LT_STORED_OTHER;
    if (find_part(source, t, compressed_tensors.values) || find_part(source, t, compressed_tensors.global_scale))
        return match_fp4(m, t, &compressed_tensors);
    if (type == LT_STORED_I8 && source->config.arch->has_fp4_experts && t->expert >= 0)
        return match_mxfp4(m, t);
    if (find_part(source, t, m->source->config.arch->naming->block_scales))
        return match_fp8(m, t);
    if (type == LT_STORED_U8 || find_part(source, t, modelopt.global_scale))
        return match_fp4(m, t, &modelopt);
    if (type == LT_STORED_FP8)
        return match_fp8(m, t);
    return claim(m, lt_name_of(t), (expectation){ANY_FLOAT, 2, {t->rows, t->cols}}, &t->stored);
}

/* Many conversions drop the drafter. */
static int match_drafter(matcher *m, const lt_reporter *reporter) {
    lt_inventory *inventory = &m->source->inventory;
    size_t present = 0;
    for (size_t i = inventory->main_count; i < inventory->count; i++)
        present += is_stored(m->source, &inventory->tensors[i]);
    if (!present) {
        if (inventory->count > inventory->main_count)
            lt_report(reporter, "config.json announces its %s, but the checkpoint has none",
                      m->source->config.drafter->name);
        return 0;
    }
    for (size_t i = inventory->main_count; i < inventory->count; i++) {
        lt_tensor *tensor = &inventory->tensors[i];
        int status = match_tensor(m, tensor);
        if (status)
            return status;
    }
    m->source->has_drafter = true;
    return 0;
}

static void skip(matcher *m, const lt_skipped *list, const lt_reporter *reporter) {
    const lt_checkpoint *checkpoint = &m->source->checkpoint;
    for (; list && list->pattern; list++) {
        size_t count = 0;
        for (size_t i = 0; i < checkpoint->count; i++) {
            bool is_skipped = !m->claimed[i] && fnmatch(list->pattern, checkpoint->tensors[i].name, FNM_EXTMATCH) == 0;
            m->claimed[i] |= is_skipped;
            count += is_skipped;
        }
        if (count)
            lt_report(reporter, "%zu %s tensors stay unloaded: %s", count, list->name, list->reason);
    }
}

static int refuse_leftovers(matcher *m, const lt_reporter *reporter) {
    static const lt_skipped always[] = {
        {"*.rotary_emb.inv_freq", "rotary_emb.inv_freq", "config.json gives the frequencies"},
        {"*.self_attn*.[kv]_scale", "k_scale and v_scale", "the KV cache scales each token by itself"},
        {0}};
    const lt_checkpoint *checkpoint = &m->source->checkpoint;
    skip(m, always, reporter);
    skip(m, m->source->config.arch->skipped, reporter);
    for (size_t i = 0; i < checkpoint->count; i++)
        if (!m->claimed[i])
            return lt_fail(m->error, -EINVAL, "tensor %s in %s is unexpected: config.json implies no such tensor",
                           checkpoint->tensors[i].name, checkpoint->tensors[i].shard->name);
    return 0;
}

static void report_rounding(const lt_inventory *inventory, const lt_reporter *reporter) {
    const lt_stored *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < inventory->main_count; i++) {
        const lt_tensor *tensor = &inventory->tensors[i];
        lt_stored_type type = tensor->use == LT_NEEDED ? tensor->stored->type : LT_STORED_OTHER;
        if (!lt_is_vector(tensor) && tensor->kind != LT_EXACT_MATRIX &&
            (type == LT_STORED_F16 || type == LT_STORED_F32) && count++ == 0)
            first = tensor->stored;
    }
    if (first)
        lt_report(reporter, "%zu matrices are rounded to BF16 when loaded; the first is %s, stored as %s", count,
                  first->name, first->type_name);
}

int lt_source_match(lt_model_source *source, const char *model_dir, const lt_reporter *reporter, lt_error *error) {
    int status = lt_checkpoint_open(model_dir, &source->checkpoint, error);
    if (status)
        return status;
    const lt_tensor head = {.name = source->config.arch->naming->head, .kind = LT_PLAIN_MATRIX, .expert = LT_NO_EXPERT};
    if (is_stored(source, &head))
        source->config.tie_word_embeddings = false;
    status = lt_inventory_make(&source->config, &source->inventory, error);
    if (status)
        return status;

    matcher m = {.source = source, .claimed = calloc(source->checkpoint.count, sizeof(bool)), .error = error};
    if (!m.claimed)
        return lt_fail(error, -ENOMEM, "out of memory");
    for (size_t i = 0; i < source->inventory.main_count && !status; i++)
        status = match_tensor(&m, &source->inventory.tensors[i]);
    if (!status)
        status = match_drafter(&m, reporter);
    if (!status)
        status = refuse_leftovers(&m, reporter);
    if (!status)
        report_rounding(&source->inventory, reporter);
    free(m.claimed);
    return status;
}

int lt_weights_lay_out(lt_weights *weights, const lt_model_source *source, void *memory, lt_error *error) {
    return lt_weights_place(weights, &source->config, &source->inventory, source->loaded_count, &source->share,
                            (lt_weight_memory){memory, source->table_memory}, error);
}

void lt_source_close(lt_model_source *source) {
    lt_inventory_free(&source->inventory);
    lt_checkpoint_close(&source->checkpoint);
}
