/* Reads what a config says of its quantisation: DeepSeek's block FP8, ModelOpt's NVFP4, or compressed-tensors with
 * either or both. Where there are shards, their headers decide each matrix's format, so this mainly refuses other
 * schemes. */
#include <errno.h>
#include <string.h>

#include "model/arch/arch.h"
#include "model/config/sections.h"

static void read_scale_block(lt_key_reader *r, const json_t *object, const char *key, lt_model_config *c) {
    const json_t *block = lt_key(object, key);
    double rows = json_number_value(json_array_get(block, 0));
    int32_t size = rows == LT_FINE_SCALE_BLOCK ? LT_FINE_SCALE_BLOCK : LT_SCALE_BLOCK;
    if (json_array_size(block) != 2 || rows != size || json_number_value(json_array_get(block, 1)) != size ||
        (c->block_fp8 && size != c->scale_block))
        lt_refuse(r, -ENOTSUP, "FP8 is supported only with %s [128, 128] or [32, 32]", key);
    else if (size == LT_FINE_SCALE_BLOCK && !c->arch->takes_fine_scales)
        lt_refuse(r, -ENOTSUP, "%s [32, 32] is not supported for this model_type ([128, 128] is)", key);
    c->scale_block = size;
    c->block_fp8 = true;
}

static void read_block_fp8(lt_key_reader *r, const json_t *quantization, lt_model_config *c) {
    lt_expect_text(r, quantization, "fmt", "e4m3");
    lt_expect_text(r, quantization, "activation_scheme", "dynamic");
    read_scale_block(r, quantization, "weight_block_size", c);
    if (lt_key(quantization, "moe_quant_algo")) {
        lt_expect_text(r, quantization, "moe_quant_algo", "NVFP4");
        c->nvfp4 = true;
    }
}

static void read_modelopt(lt_key_reader *r, const json_t *quantization, lt_model_config *c) {
    if (!lt_key(quantization, "quant_algo"))
        lt_refuse(r, -EINVAL, "quant_algo is missing");
    /* NVIDIA's V4 releases keep DeepSeek's formats beside NVFP4, and list the modules that have it. */
    json_t *listed = lt_key(quantization, "quantized_layers");
    if (!listed || strcmp(lt_key_text(r, quantization, "quant_algo", ""), "MIXED_PRECISION") != 0)
        lt_expect_text(r, quantization, "quant_algo", "NVFP4");
    for (void *at = json_object_iter(listed); at; at = json_object_iter_next(listed, at))
        lt_expect_text(r, json_object_iter_value(at), "quant_algo", "NVFP4");
    lt_expect_number(r, quantization, "group_size", LT_NVFP4_GROUP);
    c->nvfp4 = true;
}

void lt_read_hf_quant_config(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    read_modelopt(r, lt_key_object(r, root, "quantization"), c);
}

lt_dtype lt_format_of_group(const json_t *group) {
    return json_number_value(lt_key(lt_key(group, "weights"), "num_bits")) == 8 ? LT_FP8 : LT_NVFP4;
}

static void read_group(lt_key_reader *r, const json_t *group, lt_model_config *c) {
    const json_t *weights = lt_key_object(r, group, "weights");
    lt_expect_text(r, weights, "type", "float");
    lt_expect_flag(r, weights, "symmetric", true);
    lt_expect_unset(r, group, "output_activations");
    if (lt_format_of_group(group) == LT_FP8) {
        lt_expect_text(r, group, "format", "float-quantized");
        lt_expect_text(r, weights, "strategy", "block");
        read_scale_block(r, weights, "block_structure", c);
    } else {
        lt_expect_text(r, group, "format", "nvfp4-pack-quantized");
        lt_expect_number(r, weights, "num_bits", 4);
        lt_expect_number(r, weights, "group_size", LT_NVFP4_GROUP);
        c->nvfp4 = true;
    }
}

static void read_compressed_tensors(lt_key_reader *r, const json_t *quantization, lt_model_config *c) {
    static const char *const formats[] = {"nvfp4-pack-quantized", "float-quantized", "mixed-precision", NULL};
    const char *format = lt_key_text(r, quantization, "format", NULL);
    json_t *groups = lt_key_object(r, quantization, "config_groups");
    if (!format)
        lt_refuse(r, -EINVAL, "format is missing from quantization_config");
    else if (lt_index_in(formats, format) < 0)
        lt_refuse(r, -ENOTSUP, "format \"%s\" is not supported (%s, %s and %s are)", format, formats[0], formats[1],
                  formats[2]);
    else if (strcmp(format, formats[0]) == 0)
        c->nvfp4 = true;
    else if (!json_object_size(groups))
        lt_refuse(r, -EINVAL, "config_groups is missing from quantization_config");
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at))
        read_group(r, json_object_iter_value(at), c);
    lt_expect_unset(r, quantization, "transform_config");
    lt_expect_text(r, lt_key(quantization, "sparsity_config"), "format", "dense");
    c->fp4_experts = false; /* expert_dtype is left over from the checkpoint that was converted */
}

void lt_read_quantization(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    const json_t *quantization = lt_key_object(r, root, "quantization_config");
    c->scale_block = LT_SCALE_BLOCK;
    if (!quantization)
        return;
    const char *method =
        lt_key_text(r, quantization, "quant_method", lt_key(quantization, "quant_algo") ? "modelopt" : NULL);
    if (!method)
        lt_refuse(r, -ENOTSUP, "a quantization_config without quant_method is not supported");
    else if (strcmp(method, "fp8") == 0)
        read_block_fp8(r, quantization, c);
    else if (strcmp(method, "modelopt") == 0)
        read_modelopt(r, quantization, c);
    else if (strcmp(method, "compressed-tensors") == 0)
        read_compressed_tensors(r, quantization, c);
    else
        lt_refuse(r, -ENOTSUP, "quant_method \"%s\" is not supported (fp8, modelopt and compressed-tensors are)",
                  method);
}
