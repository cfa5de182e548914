/* Tensors' stored names, and the size of a checkpoint as published. */
#include "model/checkpoint/tensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/engram.h"

lt_tensor_name lt_name_of(const lt_tensor *tensor) {
    char layer[48] = "", expert[16] = "";
    if (tensor->prefix)
        snprintf(layer, sizeof layer, "%s%d.", tensor->prefix, tensor->prefix_number);
    if (tensor->expert >= 0)
        snprintf(expert, sizeof expert, "%d.", tensor->expert);
    lt_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s%s%s", layer, tensor->group ? tensor->group : "", expert, tensor->name);
    return name;
}

lt_tensor_name lt_name_of_module(const lt_tensor *tensor) {
    lt_tensor_name name = lt_name_of(tensor);
    char *last = strrchr(name.text, '.');
    if (last && strcmp(last, ".weight") == 0)
        *last = '\0';
    return name;
}

lt_tensor_name lt_alias_of_module(const lt_tensor *tensor) {
    static const char *const aliases[][2] = {{"wq_a", "fused_wqa_wkv"},
                                             {"wkv", "fused_wqa_wkv"},
                                             {"w1", "gate_proj"},
                                             {"w3", "up_proj"},
                                             {"w2", "down_proj"}};
    lt_tensor_name name = lt_name_of_module(tensor);
    char *last = strrchr(name.text, '.');
    for (size_t i = 0; last && i < LT_COUNT(aliases); i++)
        if (strcmp(last + 1, aliases[i][0]) == 0)
            snprintf(last + 1, sizeof name.text - (size_t)(last + 1 - name.text), "%s", aliases[i][1]);
    return name;
}

lt_tensor_name lt_name_of_part(const lt_tensor *tensor, const char *part) {
    lt_tensor_name name = lt_name_of_module(tensor);
    size_t used = strlen(name.text);
    snprintf(name.text + used, sizeof name.text - used, ".%s", part);
    return name;
}

void lt_inventory_free(lt_inventory *inventory) {
    free(inventory->tensors);
    *inventory = (lt_inventory){0};
}

static lt_totals published(const lt_tensor *t, const lt_model_config *config) {
    uint64_t elements = (uint64_t)t->rows * (uint64_t)t->cols;
    if (t->use == LT_UNUSED_AND_UNPUBLISHED)
        return (lt_totals){0};
    if (t->kind == LT_ROW_TABLE && t->format == LT_FP8)
        return (lt_totals){2, elements + elements / LT_ENGRAM_SCALE_GROUP};
    if (t->format == LT_FP8) {
        uint64_t blocks =
            (uint64_t)LT_CEIL_DIV(t->rows, config->scale_block) * LT_CEIL_DIV(t->cols, config->scale_block);
        return (lt_totals){2, elements + (config->fp4_experts ? 1 : sizeof(float)) * blocks};
    }
    if (t->format == LT_NVFP4)
        return (lt_totals){4, elements / 2 + elements / LT_NVFP4_GROUP + 2 * sizeof(float)};
    if (t->format == LT_MXFP4)
        return (lt_totals){2, elements / 2 + elements / LT_MXFP4_GROUP};
    if (t->kind == LT_ID_TABLE)
        return (lt_totals){1, elements * sizeof(int64_t)};
    bool f32 = t->kind == LT_EXACT_GAIN || t->kind == LT_EXACT_BIAS || t->kind == LT_EXACT_MATRIX ||
               (lt_is_vector(t) && config->f32_norms);
    return (lt_totals){1, elements * lt_dtype_bytes(f32 ? LT_F32 : LT_BF16)};
}

lt_totals lt_inventory_totals(const lt_inventory *inventory, const lt_model_config *config) {
    lt_totals totals = {0};
    for (size_t i = 0; i < inventory->count; i++) {
        lt_totals one = published(&inventory->tensors[i], config);
        totals.tensors += one.tensors;
        totals.bytes += one.bytes;
    }
    return totals;
}
