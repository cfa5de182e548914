/* Seeded random weights for benchmarks, made on the device in their final format.
 *
 * A benchmark is honest only if routing spreads over the experts as it does in a trained model. So the embedding
 * dominates the residual stream, which makes each token's route its own, and router logits have a deviation near 1. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "kernels/engram.h"
#include "model/weights/load.h"

static float deviation_of(const lt_tensor *tensor, const lt_piece *piece) {
    if (tensor->kind == LT_EMBEDDING)
        return 1;
    bool feeds_residual = lt_splits_columns(tensor);
    return (feeds_residual ? 0.1F : 1.0F) / sqrtf((float)piece->cols);
}

/* A token's experts are evenly spaced from a random one on, which keeps them distinct. */
static void make_table(const lt_tensor *tensor, uint64_t seed, int32_t *table) {
    for (int32_t token = 0; token < tensor->rows; token++) {
        uint64_t bits = lt_mix64(seed + (uint64_t)token);
        uint64_t step = 1 + (bits >> 32) % (uint64_t)(tensor->experts / tensor->cols);
        for (int32_t j = 0; j < tensor->cols; j++)
            *table++ = (int32_t)(((uint32_t)bits + j * step) % (uint64_t)tensor->experts);
    }
}

static int fill_from_host(lt_backend *backend, const lt_tensor *tensor, uint64_t seed, void *to, lt_error *error) {
    size_t count = (size_t)tensor->rows * tensor->cols;
    void *values = malloc(sizeof(float) * count);
    if (!values)
        return lt_fail(error, -ENOMEM, "out of memory");
    float step = sqrtf(3.0F / (float)tensor->cols) / (float)INT32_MAX;
    if (tensor->kind == LT_ID_TABLE)
        make_table(tensor, seed, values);
    else
        for (size_t i = 0; i < count; i++)
            ((float *)values)[i] = lt_is_vector(tensor) ? 1 : step * (float)(int32_t)lt_mix64(seed + i);
    int status = backend->device->upload(backend, to, values, sizeof(float) * count, error);
    free(values);
    return status;
}

static uint64_t seed_of(const lt_tensor *tensor, const lt_piece *piece) {
    const int32_t place[] = {tensor->layer, tensor->expert, piece->row, piece->col};
    return XXH3_64bits_withSeed(place, sizeof place, XXH3_64bits(tensor->name, strlen(tensor->name)));
}

/* Every value is small and the same: only where a look-up goes affects its time. */
static void fill_table(lt_backend *backend, const lt_piece *piece, bool is_on_host) {
    enum { VALUE_BYTE = 0x3C, SCALE_BYTE = 120 };
    size_t values = (size_t)piece->rows * piece->cols;
    const struct {
        void *to;
        uint8_t byte;
        size_t count;
    } runs[] = {{piece->to.data, VALUE_BYTE, values * lt_dtype_bytes(piece->to.dtype)},
                {piece->to.scales, SCALE_BYTE, values / LT_ENGRAM_SCALE_GROUP}};
    for (size_t i = 0; i < LT_COUNT(runs) && runs[i].to; i++) {
        if (is_on_host)
            memset(runs[i].to, runs[i].byte, runs[i].count);
        else
            backend->device->fill(backend, runs[i].to, runs[i].byte, runs[i].count);
    }
}

/* Padding gets values too, which at worst widens an FFN a little. Biases stay zero. */
static int fill_piece(lt_backend *backend, const lt_tensor *tensor, const lt_piece *piece, lt_error *error) {
    bool whole = lt_is_4bit(piece->to.dtype); /* it cannot be cut up, so its first piece stands for all */
    if (tensor->kind == LT_BIAS_VECTOR || tensor->kind == LT_EXACT_BIAS ||
        (whole && (piece->index || piece->first_row)))
        return 0;
    if (tensor->dtype == LT_F32)
        return fill_from_host(backend, tensor, seed_of(tensor, piece), piece->to.data, error);
    backend->ops->randomise(backend, &(lt_randomise_params){.matrix = whole ? piece->to : lt_target_of(piece),
                                                            .seed = seed_of(tensor, piece),
                                                            .deviation = deviation_of(tensor, piece)});
    return 0;
}

int lt_synthesise_weights(lt_backend *backend, const lt_model_source *source, const lt_weights *weights,
                          const lt_runner_options *options, lt_error *error) {
    const lt_piece *end = weights->pieces + weights->piece_count;
    double total = 0;
    for (const lt_piece *piece = weights->pieces; piece < end; piece++)
        total += (double)piece->rows * piece->cols;

    int status = 0;
    double done = 0;
    for (const lt_piece *piece = weights->pieces; piece < end && !status; piece++) {
        const lt_tensor *tensor = &source->inventory.tensors[piece->tensor];
        if (tensor->kind != LT_ROW_TABLE)
            status = fill_piece(backend, tensor, piece, error);
        else if (!lt_is_kept(tensor, options))
            fill_table(backend, piece, source->share.tables_on_host);
        done += (double)piece->rows * piece->cols;
        uint64_t done_bytes = (uint64_t)(done / total * (double)weights->bytes);
        if (!status && options->progress && !options->progress(options->context, done_bytes, weights->bytes))
            status = lt_fail(error, -ECANCELED, "loading was cancelled");
    }
    return status ? status : lt_drain(backend, error);
}
