/* Uploads a checkpoint. Several threads each take the next chunk of rows, read it into pinned memory of their own and
 * copy it to the device, so that reading, repacking and copying overlap. Scales are collected and uploaded last. */
#include "model/weights/load.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "kernels/engram.h"
#include "model/weights/dtypes.h"
#include "model/weights/repack.h"
#include "model/weights/small_uploads.h"

/* More threads than cores still pay: they keep a disk's queue full. */
enum { THREADS = 8 };

/* Some rows of a piece. */
typedef struct job {
    const lt_tensor *tensor;
    lt_piece piece;
} job;

typedef struct cursor {
    size_t piece;
    int32_t row;
} cursor;

typedef struct loader {
    lt_backend *backend;
    const lt_model_source *source;
    const lt_weights *weights;
    const lt_runner_options *options;
    uint64_t total_bytes;
    size_t staging_bytes, scratch_bytes; /* of each thread */
    bool converts;                       /* whether anything is quantised or packed by a kernel */

    lt_small_uploads scales;
    pthread_mutex_t queue_lock; /* the back end's queue takes one thread at a time */
    pthread_mutex_t lock;       /* guards what follows, and the progress callback */
    cursor next;
    uint64_t done_bytes;
    float *input_scales; /* per tensor: the largest of the matrix that it leads */
    int status;
    lt_error *error;
} loader;

typedef struct worker {
    loader *loader;
    pthread_t thread;
    void *staging, *scratch;
    void *device_staging; /* the input of such a kernel */
} worker;

static lt_piece some_rows(lt_piece piece, int32_t first, int32_t most) {
    piece.row += first;
    piece.first_row += first;
    piece.rows = LT_MIN(most, piece.rows - first);
    return piece;
}

static bool needs_global_scale(const lt_tensor *tensor) {
    return tensor->dtype == LT_NVFP4 && lt_is_rounded(tensor);
}

/* A job is a chunk, which ends on a scale block so that it can be quantised alone. Two kinds of piece go whole: a
 * transposed one, which is one head's, and one that is rounded to NVFP4, whose global scale takes a pass over the
 * tensor. */
static bool next_job(const loader *l, cursor *at, job *out) {
    if (at->piece == l->weights->piece_count)
        return false;
    lt_piece piece = l->weights->pieces[at->piece];
    const lt_tensor *tensor = &l->source->inventory.tensors[piece.tensor];
    bool whole = piece.transposed || needs_global_scale(tensor);
    *out = (job){tensor, whole ? piece : some_rows(piece, at->row, lt_chunk_rows(piece.to.cols))};
    at->row += out->piece.rows;
    if (at->row == piece.rows)
        *at = (cursor){.piece = at->piece + 1};
    return true;
}

static lt_dtype staged_dtype(const lt_tensor *tensor) {
    return tensor->dtype == LT_FP8 && lt_is_rounded(tensor) ? LT_BF16 : tensor->dtype;
}

static size_t staged_bytes(const lt_tensor *tensor, const lt_piece *piece) {
    if (lt_is_4bit(tensor->dtype))
        return (size_t)piece->rows * (piece->cols / 2 + piece->cols / lt_fp4_group(tensor->dtype));
    return (size_t)lt_target_rows(piece) * piece->to.cols * lt_dtype_bytes(staged_dtype(tensor));
}

static uint64_t stored_bytes(const job *j) {
    return j->tensor->stored->bytes / j->tensor->rows * j->piece.cols / j->tensor->cols * j->piece.rows;
}

static void measure(loader *l) {
    job j;
    for (cursor at = {0}; next_job(l, &at, &j);) {
        const lt_tensor *tensor = j.tensor;
        lt_piece largest = j.piece.transposed ? j.piece : some_rows(j.piece, 0, lt_chunk_rows(j.piece.to.cols));
        size_t scratch = lt_scratch_bytes(tensor, largest.rows, largest.cols);
        if (needs_global_scale(tensor)) /* whose pass has chunks of its own */
            scratch = LT_MAX(lt_scratch_bytes(tensor, lt_chunk_rows(largest.cols), largest.cols),
                             lt_scratch_bytes(tensor, lt_chunk_rows(tensor->cols), tensor->cols));
        l->total_bytes += stored_bytes(&j);
        l->staging_bytes = LT_MAX(l->staging_bytes, LT_ROUND_UP(staged_bytes(tensor, &largest), 256));
        l->scratch_bytes = LT_MAX(l->scratch_bytes, LT_ROUND_UP(scratch, 256));
        l->converts |= lt_is_4bit(tensor->dtype) || lt_is_rounded(tensor);
    }
}

static int quantise(worker *w, lt_matrix to, lt_error *error) {
    lt_backend *backend = w->loader->backend;
    lt_matrix from = {.data = w->device_staging, .dtype = LT_BF16, .count = 1, .rows = to.rows, .cols = to.cols};
    pthread_mutex_lock(&w->loader->queue_lock);
    backend->ops->quantise(backend, &(lt_quantise_params){.from = from, .to = to});
    int status = lt_drain(backend, error);
    pthread_mutex_unlock(&w->loader->queue_lock);
    return status;
}

static int upload_values(worker *w, const lt_tensor *tensor, const lt_piece *piece, lt_error *error) {
    lt_backend *backend = w->loader->backend;
    lt_matrix to = lt_target_of(piece);
    void *target = lt_is_rounded(tensor) ? w->device_staging : to.data;
    int status = lt_repack_values(tensor, piece, staged_dtype(tensor), w->scratch, w->staging, error);
    if (!status)
        status = backend->device->upload(backend, target, w->staging, staged_bytes(tensor, piece), error);
    if (status || to.dtype != LT_FP8)
        return status;
    if (lt_is_rounded(tensor))
        return quantise(w, to, error);
    status = lt_repack_scales(tensor, piece, w->scratch, w->staging, error);
    size_t bytes = sizeof(float) * lt_fp8_scale_rows(&to) * lt_fp8_scale_stride(&to);
    return status ? status : lt_small_uploads_add(&w->loader->scales, to.scales, w->staging, bytes, error);
}

/* A table in host memory is read straight into its place. */
static int upload_table(worker *w, const lt_tensor *tensor, const lt_piece *piece, lt_error *error) {
    lt_backend *backend = w->loader->backend;
    if (lt_is_kept(tensor, w->loader->options))
        return 0;
    bool is_on_host = w->loader->source->share.tables_on_host;
    size_t bytes = staged_bytes(tensor, piece), row_scales = (size_t)tensor->cols / LT_ENGRAM_SCALE_GROUP;
    char *to = (char *)piece->to.data + bytes / piece->rows * piece->first_row;
    int status = lt_repack_values(tensor, piece, tensor->dtype, w->scratch, is_on_host ? to : w->staging, error);
    if (!status && !is_on_host)
        status = backend->device->upload(backend, to, w->staging, bytes, error);
    if (status || !tensor->scales)
        return status;
    to = (char *)piece->to.scales + row_scales * piece->first_row;
    bytes = row_scales * piece->rows;
    status = lt_stored_read(tensor->scales, row_scales * piece->row, bytes, is_on_host ? to : w->staging, error);
    return status || is_on_host ? status : backend->device->upload(backend, to, w->staging, bytes, error);
}

static int pack(worker *w, const lt_piece *chunk, lt_error *error) {
    lt_backend *backend = w->loader->backend;
    const uint8_t *values = w->device_staging;
    pthread_mutex_lock(&w->loader->queue_lock);
    backend->ops->pack_fp4(backend, &(lt_pack_fp4_params){.rows = chunk->rows,
                                                          .cols = chunk->cols,
                                                          .values = values,
                                                          .scales = values + (size_t)chunk->rows * chunk->cols / 2,
                                                          .value_stride = chunk->cols / 2,
                                                          .scale_stride = chunk->cols / lt_fp4_group(chunk->to.dtype),
                                                          .to = chunk->to,
                                                          .index = chunk->index,
                                                          .first_block_row = chunk->first_row / LT_SCALE_BLOCK});
    int status = lt_drain(backend, error);
    pthread_mutex_unlock(&w->loader->queue_lock);
    return status;
}

static int upload_fp4_chunk(worker *w, const lt_tensor *tensor, const lt_piece *chunk, float global_scale,
                            lt_error *error) {
    lt_backend *backend = w->loader->backend;
    int status = lt_repack_fp4(tensor, chunk, global_scale, w->scratch, w->staging, error);
    if (!status)
        status = backend->device->upload(backend, w->device_staging, w->staging, staged_bytes(tensor, chunk), error);
    if (!status)
        status = pack(w, chunk, error);
    if (status || tensor->dtype == LT_MXFP4)
        return status;
    float *scales = w->staging;
    int32_t blocks = lt_scale_rows(chunk->rows);
    for (int32_t i = 0; i < blocks; i++)
        scales[i] = global_scale;
    size_t first = (size_t)chunk->index * lt_scale_rows(chunk->to.rows) + chunk->first_row / LT_SCALE_BLOCK;
    return lt_small_uploads_add(&w->loader->scales, chunk->to.scales + first, scales, sizeof *scales * blocks, error);
}

static int upload_fp4(worker *w, const lt_tensor *tensor, const lt_piece *piece, lt_error *error) {
    if (tensor->dtype == LT_MXFP4)
        return upload_fp4_chunk(w, tensor, piece, 1, error);
    loader *l = w->loader;
    float global_scale = 0;
    float input_scale = 0;
    int status =
        lt_global_scale(tensor, l->source->share.layout.ranks > 1 ? piece : NULL, w->scratch, &global_scale, error);
    if (!status)
        status = lt_input_scale(tensor, &input_scale, error);
    for (int32_t row = 0; row < piece->rows && !status; row += lt_chunk_rows(piece->to.cols)) {
        lt_piece chunk = some_rows(*piece, row, lt_chunk_rows(piece->to.cols));
        status = upload_fp4_chunk(w, tensor, &chunk, global_scale, error);
    }
    float *largest = &l->input_scales[piece->tensor - (size_t)tensor->lead];
    pthread_mutex_lock(&l->lock);
    *largest = LT_MAX(*largest, input_scale);
    pthread_mutex_unlock(&l->lock);
    return status;
}

static void *work(void *argument) {
    worker *w = argument;
    loader *l = w->loader;
    const lt_runner_options *options = l->options;
    job j;
    pthread_mutex_lock(&l->lock);
    while (!l->status && next_job(l, &l->next, &j)) {
        pthread_mutex_unlock(&l->lock);
        lt_error cause;
        int status = (j.tensor->kind == LT_ROW_TABLE ? upload_table
                      : lt_is_4bit(j.tensor->dtype)  ? upload_fp4
                                                     : upload_values)(w, j.tensor, &j.piece, &cause);
        pthread_mutex_lock(&l->lock);
        l->done_bytes += stored_bytes(&j);
        if (l->status)
            break;
        if (status)
            l->status = lt_fail(l->error, status, "%s", cause.message);
        else if (options->progress && !options->progress(options->context, l->done_bytes, l->total_bytes))
            l->status = lt_fail(l->error, -ECANCELED, "loading was cancelled");
    }
    pthread_mutex_unlock(&l->lock);
    return NULL;
}

/* The calling thread is the first worker, so a limit on threads only slows the load. */
static void run_workers(loader *l, char *staging, char *scratch, char *device_staging) {
    worker workers[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        workers[i] = (worker){.loader = l,
                              .staging = staging + i * l->staging_bytes,
                              .scratch = scratch + i * l->scratch_bytes,
                              .device_staging = device_staging ? device_staging + i * l->staging_bytes : NULL};
    size_t started = 1;
    while (started < THREADS && pthread_create(&workers[started].thread, NULL, work, &workers[started]) == 0)
        started++;
    work(&workers[0]);
    for (size_t i = 1; i < started; i++)
        pthread_join(workers[i].thread, NULL);
}

static void report_input_scales(const loader *l, size_t matrices, size_t uncalibrated) {
    const lt_reporter reporter = {.log = l->options->log, .context = l->options->context};
    if (l->backend->options.activations != LT_ACTIVATIONS_NVFP4)
        return;
    if (!matrices)
        lt_report(&reporter, "--activations nvfp4 acts as auto: no weights are in NVFP4");
    else if (uncalibrated)
        lt_report(&reporter,
                  "--activations nvfp4: %zu of %zu NVFP4 matrices have no calibrated input scale, and get %g",
                  uncalibrated, matrices, (double)LT_DEFAULT_INPUT_SCALE);
}

static int add_input_scales(loader *l) {
    size_t matrices = 0;
    size_t uncalibrated = 0;
    for (const lt_piece *piece = l->weights->pieces; piece < l->weights->pieces + l->weights->piece_count; piece++) {
        const lt_tensor *tensor = &l->source->inventory.tensors[piece->tensor];
        if (tensor->dtype != LT_NVFP4 || tensor->lead)
            continue;
        float scale = l->input_scales[piece->tensor];
        matrices++;
        uncalibrated += scale == 0;
        scale = scale == 0 ? LT_DEFAULT_INPUT_SCALE : scale;
        int status =
            lt_small_uploads_add(&l->scales, piece->to.input_scales + piece->index, &scale, sizeof scale, l->error);
        if (status)
            return status;
    }
    report_input_scales(l, matrices, uncalibrated);
    return 0;
}

int lt_load_weights(lt_backend *backend, const lt_model_source *source, const lt_weights *weights,
                    const lt_runner_options *options, lt_error *error) {
    loader l = {.backend = backend,
                .source = source,
                .weights = weights,
                .options = options,
                .staging_bytes = 256,
                .scratch_bytes = 256,
                .scales.lock = PTHREAD_MUTEX_INITIALIZER,
                .queue_lock = PTHREAD_MUTEX_INITIALIZER,
                .lock = PTHREAD_MUTEX_INITIALIZER,
                .input_scales = calloc(source->loaded_count, sizeof(float)),
                .error = error};
    measure(&l);
    const lt_device_calls *device = backend->device;
    void *staging = device->allocate_staging(backend, THREADS * l.staging_bytes);
    char *scratch = malloc(THREADS * l.scratch_bytes);
    char *device_staging = l.converts ? device->allocate(backend, THREADS * l.staging_bytes) : NULL;
    if (staging && scratch && l.input_scales && (device_staging || !l.converts))
        run_workers(&l, staging, scratch, device_staging);
    else
        l.status = lt_fail(error, -ENOMEM, "out of memory for the loader's buffers (%s each)",
                           lt_size(THREADS * l.staging_bytes).text);
    if (!l.status)
        l.status = add_input_scales(&l);
    if (!l.status)
        l.status = lt_small_uploads_send(&l.scales, backend, staging, THREADS * l.staging_bytes, error);
    lt_small_uploads_free(&l.scales);
    if (device_staging)
        device->release(backend, device_staging);
    if (staging)
        device->release_staging(backend, staging);
    free(scratch);
    free(l.input_scales);
    return l.status;
}
