/* Seeded random weights for benchmarks, made on the device in their final format.
 *
 * A benchmark is honest only if routing spreads over the experts as it does in a trained model. So the embedding
 * dominates the residual stream, which makes each token's route its own, and router logits have a deviation near 1. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "model/weights/load.h"

static float deviation_of(const lt_tensor *tensor, const lt_piece *piece) {
    if (tensor->role == LT_EMBEDDING)
        return 1;
    bool feeds_residual = tensor->role == LT_O_PROJ || tensor->role == LT_DOWN_PROJ;
    return (feeds_residual ? 0.1F : 1.0F) / sqrtf((float)piece->cols);
}

static bool is_made_on_host(const lt_tensor *tensor) {
    return tensor->dtype == LT_F32 && (tensor->kind != LT_BIAS_VECTOR || tensor->role == LT_ATTENTION_MHC_SCALE ||
                                       tensor->role == LT_FFN_MHC_SCALE || tensor->role == LT_HEAD_MHC_SCALE);
}

/* A token's experts are evenly spaced from a random one on, which keeps them distinct. */
static void make_table(const lt_tensor *tensor, uint64_t seed, int32_t *table) {
    for (int32_t token = 0; token < tensor->rows; token++) {
        uint64_t bits = lt_mix64(seed + (uint64_t)token);
        uint64_t step = 1 + (bits >> 32) % (uint64_t)(tensor->id_limit / tensor->cols);
        for (int32_t j = 0; j < tensor->cols; j++)
            *table++ = (int32_t)(((uint32_t)bits + j * step) % (uint64_t)tensor->id_limit);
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

/* Padding gets values too, which at worst widens an FFN a little. Biases stay zero. */
static int fill_tensor(lt_backend *backend, const lt_model_source *source, const lt_weights *weights,
                       const lt_tensor *tensor, lt_error *error) {
    uint64_t seed = lt_mix64(lt_mix64(lt_mix64(tensor->role) + (uint64_t)tensor->layer) + (uint64_t)tensor->expert);
    seed += (uint64_t)lt_part_of(&source->share, tensor).first << 32;
    for (int32_t i = 0; i < lt_piece_count(&source->share, tensor); i++) {
        lt_piece piece = lt_piece_of(weights, &source->share, tensor, i);
        if (is_made_on_host(tensor))
            return fill_from_host(backend, tensor, seed, piece.to.data, error);
        bool whole = lt_is_4bit(piece.to.dtype); /* it cannot be cut up, so its first piece stands for all */
        if (tensor->kind == LT_BIAS_VECTOR || (whole && (piece.index || piece.first_row)))
            continue;
        backend->ops->randomise(backend, &(lt_randomise_params){.matrix = whole ? piece.to : lt_target_of(&piece),
                                                                .seed = lt_mix64(seed + (uint64_t)i),
                                                                .deviation = deviation_of(tensor, &piece)});
    }
    return 0;
}

int lt_synthesise_weights(lt_backend *backend, const lt_model_source *source, const lt_weights *weights,
                          const lt_runner_options *options, lt_error *error) {
    const lt_inventory *inventory = &source->inventory;
    double total = 0;
    for (size_t i = 0; i < source->loaded_count; i++)
        total += (double)inventory->tensors[i].rows * inventory->tensors[i].cols;

    int status = 0;
    double done = 0;
    for (size_t i = 0; i < source->loaded_count && !status; i++) {
        const lt_tensor *tensor = &inventory->tensors[i];
        status = fill_tensor(backend, source, weights, tensor, error);
        done += (double)tensor->rows * tensor->cols;
        uint64_t done_bytes = (uint64_t)(done / total * (double)weights->bytes);
        if (!status && options->progress && !options->progress(options->context, done_bytes, weights->bytes))
            status = lt_fail(error, -ECANCELED, "loading was cancelled");
    }
    return status ? status : lt_drain(backend, error);
}
