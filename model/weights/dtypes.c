/* A tensor keeps its published format unless --quantize names a narrower one. */
#include "model/weights/dtypes.h"

#include <errno.h>

#include "model/arch/arch.h"
#include "model/arch/registry.h"

/* Heads, their groups and shared experts are cut out of one stored matrix. Where a cut would cross a scale block, or,
 * for the heads that are transposed, run along NVFP4's groups, the parts could keep the format only by being rounded
 * again. */
static bool can_be_cut(const lt_tensor *tensor, lt_dtype dtype) {
    if (dtype == LT_NVFP4)
        return !tensor->cut || tensor->expert == LT_SHARED_EXPERTS;
    return tensor->cut % lt_device_scale_block(tensor) == 0;
}

static lt_dtype device_dtype(const lt_model_config *config, const lt_tensor *tensor, lt_quantize quantize) {
    if (tensor->kind == LT_ROW_TABLE)
        return tensor->format;
    if (tensor->kind != LT_LINEAR)
        return tensor->kind == LT_PLAIN_MATRIX || tensor->kind == LT_EMBEDDING ? LT_BF16 : LT_F32;
    lt_dtype dtype = tensor->format;
    bool takes_fp4 = tensor->expert >= 0 || (tensor->expert == LT_SHARED_EXPERTS && !config->arch->has_fp4_experts);
    if (quantize != LT_QUANTIZE_OFF && !lt_is_4bit(dtype))
        dtype = quantize == LT_QUANTIZE_NVFP4 && takes_fp4 ? LT_NVFP4 : LT_FP8;
    return can_be_cut(tensor, dtype) ? dtype : LT_BF16;
}

/* The tensor whose type this one must share: one kernel call takes a stacked matrix, all of a layer's routed experts,
 * or all of its shared ones. */
static const lt_tensor *partner_of(const lt_tensor *tensor) {
    if (tensor->expert == LT_NO_EXPERT)
        return tensor - tensor->lead;
    return tensor->split == LT_ROWS_BY_WIDTH && !tensor->lead && tensor->expert <= 0 ? tensor : tensor - 1;
}

static int check_partners(const lt_model_source *source, lt_error *error) {
    static const char *const names[] = {[LT_BF16] = "BF16", [LT_FP8] = "FP8", [LT_NVFP4] = "NVFP4", [LT_MXFP4] = "FP4"};
    for (size_t i = 0; i < source->loaded_count; i++) {
        const lt_tensor *tensor = &source->inventory.tensors[i];
        const lt_tensor *partner = partner_of(tensor);
        if (tensor->dtype != partner->dtype ||
            (tensor->dtype == LT_FP8 && lt_device_scale_block(tensor) != lt_device_scale_block(partner)))
            return lt_fail(error, -ENOTSUP,
                           "%s is in %s and %s in %s, but they are multiplied together and must share a format",
                           lt_name_of_module(partner).text, names[partner->format], lt_name_of_module(tensor).text,
                           names[tensor->format]);
    }
    return 0;
}

/* A rank's heads can keep their FP8 scales only if they start on a block, or end within the one that they start in. No
 * published DeepSeek model has others, but for V2-Lite on sixteen ranks. */
static bool splits_blocks(const lt_shard_spec *share, const lt_tensor *tensor) {
    lt_part part = lt_part_of(share, tensor);
    int32_t block = tensor->scale_block, start = part.first % block;
    bool has_short_block =
        block == LT_FINE_SCALE_BLOCK && (tensor->split == LT_COLS_BY_HEAD ? part.count : tensor->cols) % block;
    return tensor->kind == LT_LINEAR && tensor->expert == LT_NO_EXPERT && tensor->format == LT_FP8 &&
           tensor->dtype == LT_FP8 && (has_short_block || (start && start + part.count > block));
}

/* They take the rest of their stacked matrix with them. */
static void widen_split_blocks(lt_model_source *source) {
    lt_tensor *tensors = source->inventory.tensors, *end = tensors + source->loaded_count;
    for (lt_tensor *tensor = tensors; tensor < end; tensor++)
        if (splits_blocks(&source->share, tensor))
            (tensor - tensor->lead)->dtype = LT_BF16;
    for (lt_tensor *tensor = tensors; tensor < end; tensor++)
        tensor->dtype = (tensor - tensor->lead)->dtype;
}

int lt_source_plan(lt_model_source *source, lt_quantize quantize, bool drafter, lt_error *error) {
    const lt_inventory *inventory = &source->inventory;
    for (size_t i = 0; i < inventory->count; i++)
        inventory->tensors[i].dtype = device_dtype(&source->config, &inventory->tensors[i], quantize);
    size_t count = inventory->main_count;
    int32_t layers = source->config.num_hidden_layers + source->config.draft_layers;
    while (drafter && count < inventory->count && inventory->tensors[count].layer < layers)
        count++;
    source->loaded_count = count;
    int status = check_partners(source, error);
    if (!status)
        status = lt_layout_check(&source->config, source->share.layout, error);
    if (status)
        return status;
    lt_shard_divide(&source->share, &source->config, inventory->tensors, count);
    widen_split_blocks(source);
    return 0;
}

bool lt_source_is_rounded(const lt_model_source *source) {
    for (size_t i = 0; i < source->loaded_count; i++)
        if (lt_is_rounded(&source->inventory.tensors[i]))
            return true;
    return false;
}

const char *lt_source_formats(const lt_model_source *source) {
    static const char *const names[] = {"",
                                        "BF16",
                                        "FP8",
                                        "FP8 and BF16",
                                        "NVFP4",
                                        "NVFP4 and BF16",
                                        "NVFP4 and FP8",
                                        "NVFP4, FP8 and BF16",
                                        "FP4",
                                        "FP4 and BF16",
                                        "FP4 and FP8",
                                        "FP4, FP8 and BF16",
                                        "NVFP4 and FP4",
                                        "NVFP4, FP4 and BF16",
                                        "NVFP4, FP4 and FP8",
                                        "NVFP4, FP4, FP8 and BF16"};
    unsigned found = 0;
    for (size_t i = 0; i < source->loaded_count; i++)
        if (source->inventory.tensors[i].kind == LT_LINEAR)
            found |= 1U << (source->inventory.tensors[i].dtype - LT_BF16);
    return names[found];
}

/* The drafter's layers move down to follow the layers that are kept, and keep their experts. */
static void keep_layers(lt_model_config *config, int32_t layers) {
    if (lt_layer_has_experts(config, config->num_hidden_layers))
        config->first_k_dense_replace = LT_MIN(config->first_k_dense_replace, layers);
    config->num_hash_layers = LT_MIN(config->num_hash_layers, layers);
    config->omitted_layers = config->num_hidden_layers - layers;
    config->num_hidden_layers = layers;
}

static int imagine(lt_model_source *source, const lt_runner_options *options, const lt_reporter *reporter,
                   lt_error *error) {
    const lt_model_config *config = &source->config;
    if (options->synthetic_layers < 0 || options->synthetic_layers > config->num_hidden_layers)
        return lt_fail(error, -EINVAL, "--synthetic-layers must be from 1 to the model's %d",
                       config->num_hidden_layers);
    if (options->synthetic_layers)
        keep_layers(&source->config, options->synthetic_layers);
    int status = lt_source_assume(source, options->model_dir, error);
    if (status)
        return status;
    lt_report(reporter, "the weights are synthetic (%d layers): answers will be noise", config->num_hidden_layers);
    return 0;
}

int lt_source_open(lt_model_source *source, const lt_runner_options *options, const lt_reporter *reporter,
                   lt_error *error) {
    if (options->synthetic_layers && !options->synthetic_weights)
        return lt_fail(error, -EINVAL, "--synthetic-layers needs --synthetic-weights");
    int status = lt_model_config_read(options->model_dir, &source->config, error);
    if (!status)
        status = options->synthetic_weights ? imagine(source, options, reporter, error)
                                            : lt_source_match(source, options->model_dir, reporter, error);
    if (status)
        return status;
    if (source->has_drafter && !options->drafter)
        lt_report(reporter, "the %s stays unloaded: drafting is off", source->config.drafter->name);
    source->share.layout = options->layout;
    source->share.rank = options->group ? options->group->rank : 0;
    status = lt_source_plan(source, options->quantize, source->has_drafter && options->drafter, error);
    if (!status && options->quantize != LT_QUANTIZE_OFF && !lt_source_is_rounded(source))
        lt_report(reporter, "--quantize changes nothing: the checkpoint is quantised already");
    else if (!status && options->quantize == LT_QUANTIZE_NVFP4 && !source->config.n_routed_experts)
        lt_report(reporter, "--quantize nvfp4 gives FP8: only experts take NVFP4, and this model has none");
    return status;
}
