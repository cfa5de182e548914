/* Runs an architecture's declarations, to list its tensors or to lay them out on the device. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/arch/arch.h"
#include "model/weights/builder.h"

/* ---- The steps of a declaration ---- */

/* Makes room for entry `count` of an array that doubles. Returns NULL if memory runs out. */
static void *grown(lt_weight_builder *b, void *array, size_t count, size_t size) {
    void *larger = count & (count - 1) ? array : reallocarray(array, LT_MAX(2 * count, 1), size);
    b->is_out_of_memory |= !larger;
    return larger;
}

#define APPEND(b, array, count, entry)                                                                                 \
    do {                                                                                                               \
        void *room = grown(b, array, count, sizeof *(array));                                                          \
        if (room)                                                                                                      \
            ((array) = room)[(count)++] = (entry);                                                                     \
    } while (0)

lt_tensor lt_builder_describe(const lt_weight_builder *b, lt_tensor_kind kind, const char *name, int32_t rows,
                              int32_t cols, lt_split split) {
    lt_tensor tensor = b->scope;
    tensor.kind = kind;
    tensor.name = name;
    tensor.rows = rows;
    tensor.cols = cols;
    tensor.split = split;
    return tensor;
}

const lt_tensor *lt_builder_add(lt_weight_builder *b, lt_tensor tensor) {
    if (b->share)
        return b->list.count < b->loaded_count ? &b->list.tensors[b->list.count++] : NULL;
    APPEND(b, b->list.tensors, b->list.count, tensor);
    return NULL;
}

static float *take_floats(lt_weight_builder *b, int64_t count) {
    return lt_bump_take(&b->bump, sizeof(float) * (size_t)count);
}

lt_matrix lt_builder_take(lt_weight_builder *b, const lt_tensor *like, int32_t count, int32_t rows, int32_t cols) {
    lt_dtype dtype = like->dtype;
    lt_matrix matrix = {
        .dtype = dtype, .count = count, .rows = rows, .cols = cols, .scale_block = lt_device_scale_block(like)};
    matrix.data = lt_bump_take(&b->bump, lt_matrix_bytes(dtype, rows, cols) * count);
    if (dtype == LT_FP8)
        matrix.scales = take_floats(b, (int64_t)count * lt_fp8_scale_rows(&matrix) * lt_fp8_scale_stride(&matrix));
    if (lt_is_4bit(dtype))
        matrix.scales = take_floats(b, (int64_t)count * lt_scale_rows(rows));
    if (dtype == LT_NVFP4)
        matrix.input_scales = take_floats(b, count);
    return matrix;
}

static lt_matrix take_for_linear(lt_weight_builder *b, const lt_tensor *like, int32_t count, int32_t rows,
                                 int32_t cols) {
    b->weights->widest_cols = LT_MAX(b->weights->widest_cols, cols);
    return lt_builder_take(b, like, count, rows, cols);
}

lt_piece lt_builder_piece(const lt_weight_builder *b, const lt_tensor *tensor, lt_matrix to) {
    lt_part part = lt_part_of(b->share, tensor);
    lt_piece piece = {
        .tensor = (size_t)(tensor - b->list.tensors), .rows = tensor->rows, .cols = tensor->cols, .to = to};
    *(lt_splits_columns(tensor) ? &piece.col : &piece.row) = part.first;
    *(lt_splits_columns(tensor) ? &piece.cols : &piece.rows) = part.count;
    return piece;
}

void lt_builder_emit(lt_weight_builder *b, lt_piece piece) {
    if (b->bump.base && piece.rows && piece.cols)
        APPEND(b, b->weights->pieces, b->weights->piece_count, piece);
}

void lt_builder_label(lt_weight_builder *b, const void *data, const lt_tensor *first, int32_t count) {
    if (!data)
        return;
    lt_tensor within_layer = *first;
    within_layer.prefix = NULL;
    lt_weight_label label = {data, first->layer, lt_name_of_module(&within_layer)};
    for (int32_t i = 1; i < count; i++) {
        within_layer = first[i];
        within_layer.prefix = within_layer.group = NULL;
        size_t used = strlen(label.name.text);
        snprintf(label.name.text + used, sizeof label.name.text - used, " and %.60s",
                 lt_name_of_module(&within_layer).text);
    }
    APPEND(b, b->weights->labels, b->weights->label_count, label);
}

/* Every rank has as many rows of the vocabulary, and room for a tensor that only the first one loads. */
static lt_piece device_shape(const lt_weight_builder *b, const lt_tensor *tensor) {
    lt_piece shape = lt_builder_piece(b, tensor, (lt_matrix){0});
    if (tensor->split == LT_ROWS_BY_VOCAB)
        shape.rows = b->share->vocab_rows;
    return tensor->split == LT_FIRST_RANK ? (lt_piece){.rows = tensor->rows, .cols = tensor->cols} : shape;
}

static void fill_array(lt_weight_builder *b, const lt_tensor *tensor, float *values) {
    lt_piece piece = lt_builder_piece(b, tensor, (lt_matrix){0});
    piece.to = (lt_matrix){.data = values, .dtype = LT_F32, .count = 1, .rows = piece.rows, .cols = piece.cols};
    lt_builder_emit(b, piece);
}

void *lt_builder_place_array(lt_weight_builder *b, const lt_tensor *tensor) {
    lt_piece shape = device_shape(b, tensor);
    float *values = take_floats(b, (int64_t)shape.rows * shape.cols);
    fill_array(b, tensor, values);
    lt_builder_label(b, values, tensor, 1);
    return values;
}

/* ---- Declarations ---- */

lt_layer_weights *lt_begin_layer(lt_weight_builder *b, int32_t layer, const char *prefix, int32_t number) {
    b->scope = (lt_tensor){.prefix = prefix,
                           .prefix_number = number,
                           .layer = layer,
                           .expert = LT_NO_EXPERT,
                           .scale_block = b->config->scale_block,
                           .format = LT_BF16};
    return layer >= 0 && layer < b->weights->layer_count ? &b->weights->layers[layer] : &b->unloaded_layer;
}

void lt_end_layers(lt_weight_builder *b) {
    lt_begin_layer(b, LT_NO_LAYER, NULL, 0);
}

void lt_declare_vector(lt_weight_builder *b, lt_tensor_kind kind, const char *name, int32_t length, lt_split split,
                       float **to) {
    const lt_tensor *tensor = lt_builder_add(b, lt_builder_describe(b, kind, name, 1, length, split));
    if (tensor)
        *to = lt_builder_place_array(b, tensor);
}

void lt_declare_exact(lt_weight_builder *b, const char *name, int32_t rows, int32_t cols, float **to) {
    const lt_tensor *tensor =
        lt_builder_add(b, lt_builder_describe(b, LT_EXACT_MATRIX, name, rows, cols, LT_REPLICATE));
    if (tensor)
        *to = lt_builder_place_array(b, tensor);
}

void lt_declare_matrix(lt_weight_builder *b, lt_tensor_kind kind, const char *name, int32_t rows, int32_t cols,
                       lt_split split, lt_matrix *to) {
    const lt_tensor *tensor = lt_builder_add(b, lt_builder_describe(b, kind, name, rows, cols, split));
    if (!tensor)
        return;
    lt_piece shape = device_shape(b, tensor);
    *to = take_for_linear(b, tensor, 1, shape.rows, shape.cols);
    lt_builder_emit(b, lt_builder_piece(b, tensor, *to));
    lt_builder_label(b, to->data, tensor, 1);
}

enum { MAX_STACKED = 8, ROW_UNIT = 16 };

typedef struct stack {
    const lt_tensor *first; /* NULL if it is not placed */
    int32_t count, rows, first_row[MAX_STACKED];
} stack;

static stack add_stack(lt_weight_builder *b, lt_tensor_kind kind, const lt_stacked *parts, int32_t cols) {
    stack s = {0};
    bool is_bias = kind == LT_BIAS_VECTOR;
    for (const lt_stacked *part = parts; part->name; part++) {
        if (!part->rows)
            continue;
        lt_tensor described = lt_builder_describe(b, kind, part->name, is_bias ? 1 : part->rows,
                                                  is_bias ? part->rows : cols, part->split);
        described.lead = s.count++;
        const lt_tensor *tensor = lt_builder_add(b, described);
        if (!tensor)
            continue;
        s.first = tensor - tensor->lead;
        s.rows = s.first_row[tensor->lead] = kind == LT_PLAIN_MATRIX ? s.rows : lt_builder_pad(b, s.rows);
        if (part->first_row)
            *part->first_row = s.rows;
        s.rows += LT_ROUND_UP(lt_part_of(b->share, tensor).count, ROW_UNIT);
    }
    return s;
}

void lt_declare_stack(lt_weight_builder *b, lt_tensor_kind kind, const lt_stacked *parts, int32_t cols, lt_matrix *to) {
    stack s = add_stack(b, kind, parts, cols);
    if (!s.first)
        return;
    *to = take_for_linear(b, s.first, 1, s.rows, cols);
    for (int32_t i = 0; i < s.count; i++) {
        lt_piece piece = lt_builder_piece(b, s.first + i, *to);
        piece.first_row = s.first_row[i];
        lt_builder_emit(b, piece);
    }
    lt_builder_label(b, to->data, s.first, s.count);
}

void lt_declare_stacked_bias(lt_weight_builder *b, const lt_stacked *parts, float **to) {
    stack s = add_stack(b, LT_BIAS_VECTOR, parts, 0);
    if (!s.first)
        return;
    *to = take_floats(b, s.rows);
    for (int32_t i = 0; *to && i < s.count; i++)
        fill_array(b, s.first + i, *to + s.first_row[i]);
}

/* Matrix i of `to` gets `rows` rows of the rank's part, from `first` + i * `step` on. */
static void fill_batch(lt_weight_builder *b, const lt_tensor *tensor, lt_matrix to, int32_t first, int32_t step,
                       bool transposed) {
    lt_piece piece = lt_builder_piece(b, tensor, to);
    piece.transposed = transposed;
    piece.rows = transposed ? to.cols : to.rows;
    for (piece.row += first; piece.index < to.count; piece.index++, piece.row += step)
        lt_builder_emit(b, piece);
    lt_builder_label(b, to.data, tensor, 1);
}

void lt_declare_grouped(lt_weight_builder *b, const char *name, int32_t groups, int32_t rows, int32_t cols,
                        lt_matrix *to) {
    lt_tensor described = lt_builder_describe(b, LT_LINEAR, name, groups * rows, cols, LT_ROWS_BY_HEAD);
    described.cut = rows;
    const lt_tensor *tensor = lt_builder_add(b, described);
    if (!tensor)
        return;
    *to = take_for_linear(b, tensor, lt_part_of(b->share, tensor).count / rows, rows, cols);
    fill_batch(b, tensor, *to, 0, rows, false);
}

void lt_declare_absorbed(lt_weight_builder *b, const char *name, lt_layer_weights *w) {
    const lt_model_config *c = b->config;
    int32_t head_rows = c->qk_nope_head_dim + c->v_head_dim;
    lt_tensor described =
        lt_builder_describe(b, LT_LINEAR, name, c->num_attention_heads * head_rows, c->kv_lora_rank, LT_ROWS_BY_HEAD);
    described.cut = c->qk_nope_head_dim | c->v_head_dim;
    const lt_tensor *tensor = lt_builder_add(b, described);
    if (!tensor)
        return;
    int32_t heads = b->share->config.num_attention_heads;
    w->absorb_key = take_for_linear(b, tensor, heads, c->kv_lora_rank, c->qk_nope_head_dim);
    w->absorb_value = take_for_linear(b, tensor, heads, c->v_head_dim, c->kv_lora_rank);
    fill_batch(b, tensor, w->absorb_key, 0, head_rows, true);
    fill_batch(b, tensor, w->absorb_value, c->qk_nope_head_dim, head_rows, false);
}

bool lt_declare_row_table(lt_weight_builder *b, const char *name, int32_t rows, int32_t cols, lt_row_table *to) {
    const lt_tensor *tensor =
        lt_builder_add(b, lt_builder_describe(b, LT_ROW_TABLE, name, rows, cols, LT_ROWS_BY_RANK));
    if (!tensor)
        return false;
    lt_part part = lt_part_of(b->share, tensor);
    lt_bump *bump = b->share->tables_on_host ? &b->host_bump : &b->bump;
    size_t values = (size_t)part.count * cols, before = bump->used;
    *to = (lt_row_table){NULL, NULL, tensor->dtype, part.first, part.count, cols, b->share->tables_on_host};
    to->values = lt_bump_take(bump, values * lt_dtype_bytes(to->dtype));
    to->scales = lt_bump_take(bump, to->dtype == LT_FP8 ? values / LT_ENGRAM_SCALE_GROUP : 0);
    b->weights->table_bytes += bump->used - before;
    lt_builder_emit(
        b, lt_builder_piece(b, tensor,
                            (lt_matrix){to->values, (float *)to->scales, to->dtype, 1, to->rows, .cols = cols}));
    return b->bump.base != NULL;
}

void *lt_declare_derived(lt_weight_builder *b, size_t bytes) {
    return lt_bump_take(&b->bump, bytes);
}

void lt_declare_unused(lt_weight_builder *b, lt_use use, lt_tensor_kind kind, const char *name, int32_t rows,
                       int32_t cols) {
    lt_tensor described = lt_builder_describe(b, kind, name, rows, cols, LT_REPLICATE);
    described.use = use;
    lt_builder_add(b, described);
}

void lt_declare_frequencies(lt_weight_builder *b, const lt_rope *rope, float **to) {
    *to = take_floats(b, rope->dim / 2);
    b->weights->frequencies[b->weights->frequency_count++] = (lt_frequencies){*rope, *to};
}

void lt_declare_embedding(lt_weight_builder *b) {
    const lt_model_config *c = b->config;
    lt_declare_frequencies(b, &c->rope, &b->weights->rope_frequency);
    lt_declare_matrix(b, LT_EMBEDDING, c->arch->naming->embedding, c->vocab_size, c->hidden_size, LT_ROWS_BY_VOCAB,
                      &b->weights->embedding);
}

void lt_declare_head(lt_weight_builder *b) {
    const lt_model_config *c = b->config;
    lt_declare_norm(b, c->arch->naming->final_norm, c->hidden_size, &b->weights->final_norm);
    if (c->tie_word_embeddings)
        b->weights->lm_head = b->weights->embedding;
    else
        lt_declare_matrix(b, LT_PLAIN_MATRIX, c->arch->naming->head, c->vocab_size, c->hidden_size, LT_ROWS_BY_VOCAB,
                          &b->weights->lm_head);
}

/* ---- The two runs ---- */

static int run(lt_weight_builder *b, lt_error *error) {
    lt_end_layers(b);
    b->config->arch->declare_weights(b);
    b->list.main_count = b->list.count;
    lt_end_layers(b);
    if (b->config->drafter)
        b->config->drafter->declare_weights(b);
    return b->is_out_of_memory ? lt_fail(error, -ENOMEM, "out of memory") : 0;
}

int lt_inventory_make(const lt_model_config *config, lt_inventory *inventory, lt_error *error) {
    lt_weight_builder b = {.config = config, .weights = &(lt_weights){.layer_count = 0}};
    int status = run(&b, error);
    if (status)
        lt_inventory_free(&b.list);
    else
        *inventory = b.list;
    return status;
}

int lt_weights_place(lt_weights *weights, const lt_model_config *config, const lt_inventory *inventory,
                     size_t loaded_count, const lt_shard_spec *share, lt_weight_memory memory, lt_error *error) {
    lt_weights_free(weights);
    weights->drafter = loaded_count > inventory->main_count;
    weights->layer_count = config->num_hidden_layers + (weights->drafter ? config->draft_layers : 0);
    weights->layers = calloc((size_t)weights->layer_count, sizeof *weights->layers);
    if (!weights->layers)
        return lt_fail(error, -ENOMEM, "out of memory");
    lt_weight_builder b = {.config = config,
                           .weights = weights,
                           .list.tensors = inventory->tensors,
                           .share = share,
                           .loaded_count = loaded_count,
                           .bump.base = memory.device,
                           .host_bump.base = memory.host};
    for (size_t i = 0; i < loaded_count; i++)
        b.pads_parts |= inventory->tensors[i].dtype >= LT_FP8;
    int status = run(&b, error);
    weights->bytes = b.bump.used;
    return status;
}
