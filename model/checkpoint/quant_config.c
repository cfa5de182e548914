/* The formats that a folder's configuration announces, for use when there are no shard headers to ask. */
#include <fnmatch.h>
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "model/checkpoint/files.h"
#include "model/checkpoint/source.h"
#include "model/config/sections.h"
#include "model/weights/declare.h"

/* ModelOpt writes shell patterns; compressed-tensors writes names, and regular expressions after "re:". */
static bool matches(const char *pattern, const char *module) {
    if (strncmp(pattern, "re:", 3) != 0)
        return fnmatch(pattern, module, 0) == 0;
    int fault = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern + 3, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &fault, &offset, NULL);
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    bool found = code && data && pcre2_match(code, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, data, NULL) >= 0;
    pcre2_match_data_free(data);
    pcre2_code_free(code);
    return found;
}

/* A module has its stored name and, in configs written for vLLM, the name that it has there. */
static bool is_listed(const json_t *patterns, const lt_tensor *tensor) {
    lt_tensor_name module = lt_name_of_module(tensor), alias = lt_alias_of_module(tensor);
    for (size_t i = 0; i < json_array_size(patterns); i++) {
        const char *pattern = json_string_value(json_array_get(patterns, i));
        if (pattern &&
            (strcmp(pattern, "Linear") == 0 || matches(pattern, module.text) || matches(pattern, alias.text)))
            return true;
    }
    return false;
}

/* compressed-tensors lists the modules of each format. */
static lt_dtype format_by_groups(json_t *groups, const lt_tensor *tensor) {
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at))
        if (is_listed(lt_key(json_object_iter_value(at), "targets"), tensor))
            return lt_format_of_group(json_object_iter_value(at));
    return LT_BF16;
}

/* The config's reader has checked both files. */
static json_t *load(const char *model_dir, const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", model_dir, name);
    return json_load_file(path, JSON_DECODE_INT_AS_REAL, NULL);
}

int lt_source_assume(lt_model_source *source, const char *model_dir, lt_error *error) {
    const lt_model_config *config = &source->config;
    int status = lt_inventory_make(config, &source->inventory, error);
    if (status)
        return status;
    source->has_drafter = config->drafter != NULL;

    json_t *root = load(model_dir, "config.json");
    json_t *modelopt = load(model_dir, "hf_quant_config.json");
    const json_t *quantisation = json_object_get(root, "quantization_config");
    const json_t *not_fp8 = json_object_get(quantisation, "modules_to_not_convert");
    const json_t *not_fp4 = modelopt ? json_object_get(json_object_get(modelopt, "quantization"), "exclude_modules")
                                     : json_object_get(quantisation, "ignore");
    bool has_groups = strcmp(lt_json_name(quantisation, "quant_method"), "compressed-tensors") == 0;
    json_t *groups = has_groups ? lt_key(quantisation, "config_groups") : NULL;
    for (size_t i = 0; i < source->inventory.count; i++) {
        lt_tensor *tensor = &source->inventory.tensors[i];
        if (tensor->kind == LT_ROW_TABLE && config->block_fp8)
            tensor->format = LT_FP8;
        if (tensor->kind != LT_LINEAR)
            continue;
        if (tensor->expert > 0) /* a layer's routed experts are all alike, and follow each other */
            tensor->format = tensor[-1].format;
        else if (json_object_size(groups))
            tensor->format = is_listed(not_fp4, tensor) ? LT_BF16 : format_by_groups(groups, tensor);
        else if (config->nvfp4 && !is_listed(not_fp4, tensor))
            tensor->format = LT_NVFP4;
        else if (config->fp4_experts && tensor->expert == 0)
            tensor->format = LT_MXFP4;
        else if (config->block_fp8 && !is_listed(not_fp8, tensor))
            tensor->format = LT_FP8;
    }
    json_decref(modelopt);
    json_decref(root);
    return 0;
}
