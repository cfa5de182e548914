/* A shard's header is written first, which gives every tensor its place in the file. Threads then take a tensor each
 * and work through it in chunks, so memory stays at a few chunks a thread whatever the model's size. */
#include "model/tool/convert.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/numbers.h"
#include "model/arch/arch.h"
#include "model/weights/dtypes.h"
#include "model/weights/repack.h"

enum { MAX_THREADS = 32, MAX_PARTS = 4, COPY_BYTES = 8 << 20 };
#define SHARD_BYTES (UINT64_C(4) << 30)

/* ---- What a tensor becomes: its values, then its scales, one after the other in the file ---- */

typedef struct part {
    lt_tensor_name name;
    lt_stored shape;         /* only type, rank, shape and bytes are used */
    const lt_stored *source; /* if it is copied as it is */
} part;

typedef struct parts {
    part part[MAX_PARTS];
    int32_t count;
    uint64_t bytes;
} parts;

static void add_copy(parts *p, const lt_stored *stored) {
    if (!stored)
        return;
    part *added = &p->part[p->count++];
    *added = (part){.shape = *stored, .source = stored};
    snprintf(added->name.text, sizeof added->name.text, "%s", stored->name);
    p->bytes += stored->bytes;
}

/* Without rows, it is a scalar. */
static void add_new(parts *p, lt_tensor_name name, lt_stored_type type, int64_t rows, int64_t cols) {
    uint64_t bytes = (rows ? (uint64_t)(rows * cols) : 1) * (type == LT_STORED_F32 ? sizeof(float) : 1);
    p->part[p->count++] =
        (part){name, {.type = type, .rank = rows ? 2 : 0, .shape = {rows, cols}, .bytes = bytes}, NULL};
    p->bytes += bytes;
}

static parts parts_of(const lt_model_source *source, const lt_tensor *t) {
    parts p = {0};
    if (!t->stored || !lt_is_rounded(t)) {
        add_copy(&p, t->stored);
        add_copy(&p, t->scales);
        add_copy(&p, t->global_scale);
        add_copy(&p, t->input_scale);
    } else if (t->dtype == LT_FP8) {
        add_new(&p, lt_name_of(t), LT_STORED_FP8, t->rows, t->cols);
        add_new(&p, lt_name_of_part(t, source->config.arch->naming->block_scales), LT_STORED_F32,
                lt_scale_rows(t->rows), lt_scale_rows(t->cols));
    } else {
        add_new(&p, lt_name_of(t), LT_STORED_U8, t->rows, t->cols / 2);
        add_new(&p, lt_name_of_part(t, "weight_scale"), LT_STORED_FP8, t->rows, t->cols / LT_NVFP4_GROUP);
        add_new(&p, lt_name_of_part(t, "weight_scale_2"), LT_STORED_F32, 0, 0);
        add_new(&p, lt_name_of_part(t, "input_scale"), LT_STORED_F32, 0, 0);
    }
    return p;
}

uint64_t lt_converted_bytes(const lt_model_source *source) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < source->inventory.count; i++)
        bytes += parts_of(source, &source->inventory.tensors[i]).bytes;
    return bytes;
}

/* ---- Writing tensors ---- */

typedef struct converter {
    const lt_conversion *conversion;
    uint64_t total_bytes;
    size_t buffer_bytes;
    char shard_name[64];
    int shard;

    pthread_mutex_t lock; /* guards what follows, and the progress callback */
    const lt_tensor *next, *end;
    uint64_t next_offset, done_bytes;
    int status;
    lt_error *error;
} converter;

typedef struct worker {
    converter *converter;
    pthread_t thread;
    void *scratch, *widened, *out; /* of buffer_bytes each */
    lt_error error;
} worker;

static int write_at(const converter *c, uint64_t offset, const void *data, size_t bytes, lt_error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t put = pwrite(c->shard, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (put < 0)
            return lt_fail(error, -EIO, "cannot write %s: %s", c->shard_name, strerror(errno));
        done += (size_t)put;
    }
    return 0;
}

/* Writes tensor data and counts it. It fails too once any other thread has. */
static int emit(worker *w, uint64_t offset, const void *data, size_t bytes) {
    converter *c = w->converter;
    int status = write_at(c, offset, data, bytes, &w->error);
    if (status)
        return status;
    pthread_mutex_lock(&c->lock);
    c->done_bytes += bytes;
    if (c->status || !c->conversion->progress(c->conversion->context, c->done_bytes, c->total_bytes))
        status = lt_fail(&w->error, -ECANCELED, "interrupted");
    pthread_mutex_unlock(&c->lock);
    return status;
}

static int copy_parts(worker *w, const parts *p, uint64_t offset) {
    int status = 0;
    for (int32_t i = 0; i < p->count; i++) {
        const lt_stored *stored = p->part[i].source;
        for (uint64_t done = 0; done < stored->bytes && !status; done += COPY_BYTES) {
            size_t bytes = LT_MIN(stored->bytes - done, COPY_BYTES);
            status = lt_stored_read(stored, done, bytes, w->out, &w->error);
            if (!status)
                status = emit(w, offset + done, w->out, bytes);
        }
        offset += stored->bytes;
    }
    return status;
}

static lt_piece chunk_of(const lt_tensor *t, int32_t row) {
    return (lt_piece){
        .row = row, .rows = LT_MIN(lt_chunk_rows(t->cols), t->rows - row), .cols = t->cols, .to.cols = t->cols};
}

static int write_fp8(worker *w, const lt_tensor *t, const parts *p, uint64_t offset) {
    size_t cols = (size_t)t->cols;
    int status = 0;
    for (int32_t row = 0; row < t->rows && !status; row += lt_chunk_rows(t->cols)) {
        lt_piece chunk = chunk_of(t, row);
        status = lt_repack_values(t, &chunk, LT_BF16, w->scratch, w->widened, &w->error);
        float *scales = w->scratch;
        size_t count = 0;
        for (int32_t r = 0; r < chunk.rows && !status; r += LT_SCALE_BLOCK)
            for (int32_t c = 0; c < t->cols; c += LT_SCALE_BLOCK)
                scales[count++] =
                    lt_to_fp8_block((uint16_t *)w->widened + r * cols + c, (uint8_t *)w->out + r * cols + c, t->cols,
                                    LT_MIN(chunk.rows - r, LT_SCALE_BLOCK), LT_MIN(t->cols - c, LT_SCALE_BLOCK));
        size_t scales_before = sizeof *scales * lt_scale_rows(row) * lt_scale_rows(t->cols);
        if (!status)
            status = emit(w, offset + row * cols, w->out, chunk.rows * cols);
        if (!status)
            status = emit(w, offset + p->part[0].shape.bytes + scales_before, scales, sizeof *scales * count);
    }
    return status;
}

static int write_fp4(worker *w, const lt_tensor *t, const parts *p, uint64_t offset) {
    size_t value_bytes = (size_t)t->cols / 2;
    size_t scale_bytes = (size_t)t->cols / LT_NVFP4_GROUP;
    float scalars[] = {0, LT_DEFAULT_INPUT_SCALE};
    uint8_t *out = w->out;
    int status = lt_global_scale(t, NULL, w->scratch, &scalars[0], &w->error);
    for (int32_t row = 0; row < t->rows && !status; row += lt_chunk_rows(t->cols)) {
        lt_piece chunk = chunk_of(t, row);
        status = lt_repack_fp4(t, &chunk, scalars[0], w->scratch, out, &w->error);
        if (!status)
            status = emit(w, offset + row * value_bytes, out, chunk.rows * value_bytes);
        if (!status)
            status = emit(w, offset + p->part[0].shape.bytes + row * scale_bytes, out + chunk.rows * value_bytes,
                          chunk.rows * scale_bytes);
    }
    return status ? status : emit(w, offset + p->bytes - sizeof scalars, scalars, sizeof scalars);
}

static void *work(void *argument) {
    worker *w = argument;
    converter *c = w->converter;
    pthread_mutex_lock(&c->lock);
    while (!c->status && c->next < c->end) {
        const lt_tensor *t = c->next++;
        parts p = parts_of(c->conversion->source, t);
        uint64_t offset = c->next_offset;
        c->next_offset += p.bytes;
        pthread_mutex_unlock(&c->lock);
        int status = !p.count || p.part[0].source ? copy_parts(w, &p, offset)
                     : t->dtype == LT_FP8         ? write_fp8(w, t, &p, offset)
                                                  : write_fp4(w, t, &p, offset);
        pthread_mutex_lock(&c->lock);
        if (status && !c->status)
            c->status = lt_fail(c->error, status, "%s", w->error.message);
    }
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

/* The calling thread is the first worker, so a limit on threads only slows the work. */
static int run_workers(converter *c) {
    cpu_set_t cores;
    size_t count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? (size_t)CPU_COUNT(&cores) : MAX_THREADS;
    count = LT_MAX(LT_MIN(count, MAX_THREADS), 2);
    char *memory = malloc(3 * count * c->buffer_bytes);
    if (!memory)
        return lt_fail(c->error, -ENOMEM, "out of memory");
    worker workers[MAX_THREADS];
    for (size_t i = 0; i < count; i++) {
        char *own = memory + 3 * i * c->buffer_bytes;
        workers[i] = (worker){c, .scratch = own, .widened = own + c->buffer_bytes, .out = own + 2 * c->buffer_bytes};
    }
    size_t started = 1;
    while (started < count && pthread_create(&workers[started].thread, NULL, work, &workers[started]) == 0)
        started++;
    work(&workers[0]);
    for (size_t i = 1; i < started; i++)
        pthread_join(workers[i].thread, NULL);
    free(memory);
    return c->status;
}

/* ---- Shards ---- */

static json_t *describe(const lt_stored *stored, uint64_t offset) {
    json_t *shape = json_array();
    for (int32_t i = 0; i < stored->rank; i++) {
        if (json_array_append_new(shape, json_integer(stored->shape[i]))) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{s:s, s:o, s:[II]}", "dtype", lt_stored_type_name(stored->type), "shape", shape, "data_offsets",
                     (json_int_t)offset, (json_int_t)offset + (json_int_t)stored->bytes);
}

/* Returns NULL if memory runs out. */
static char *header_text(const converter *c, json_t *weight_map) {
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    uint64_t offset = 0;
    int failed = 0;
    for (const lt_tensor *t = c->next; t < c->end; t++) {
        parts p = parts_of(c->conversion->source, t);
        for (const part *each = p.part; each < p.part + p.count; each++) {
            failed |= json_object_set_new(header, each->name.text, describe(&each->shape, offset));
            failed |= json_object_set_new(weight_map, each->name.text, json_string(c->shard_name));
            offset += each->shape.bytes;
        }
    }
    char *text = failed ? NULL : json_dumps(header, JSON_COMPACT);
    json_decref(header);
    return text;
}

/* Spaces pad the header, so that the data is aligned. */
static int write_header(converter *c, json_t *weight_map) {
    char *text = header_text(c, weight_map);
    if (!text)
        return lt_fail(c->error, -ENOMEM, "out of memory");
    size_t length = strlen(text);
    uint64_t prefix = htole64(LT_ROUND_UP(length, 8));
    c->next_offset = sizeof prefix + LT_ROUND_UP(length, 8);
    int status = write_at(c, 0, &prefix, sizeof prefix, c->error);
    if (!status)
        status = write_at(c, c->next_offset - 8, "        ", 8, c->error);
    if (!status)
        status = write_at(c, sizeof prefix, text, length, c->error);
    free(text);
    return status;
}

static int write_shard(converter *c, json_t *weight_map) {
    c->shard = openat(c->conversion->folder, c->shard_name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (c->shard < 0)
        return lt_fail(c->error, -EIO, "cannot create %s: %s", c->shard_name, strerror(errno));
    int status = write_header(c, weight_map);
    if (!status)
        status = run_workers(c);
    if (!status && fsync(c->shard) != 0)
        status = lt_fail(c->error, -EIO, "cannot write %s: %s", c->shard_name, strerror(errno));
    close(c->shard);
    return status;
}

static const lt_tensor *end_of_shard(const lt_model_source *source, const lt_tensor *at, const lt_tensor *end) {
    for (uint64_t bytes = 0; at < end && (bytes < SHARD_BYTES || !at->stored); at++)
        bytes += parts_of(source, at).bytes;
    return at;
}

int lt_convert(const lt_conversion *conversion, json_t *weight_map, lt_error *error) {
    const lt_tensor *first = conversion->source->inventory.tensors;
    const lt_tensor *end = first + conversion->source->inventory.count;
    converter c = {.conversion = conversion,
                   .total_bytes = lt_converted_bytes(conversion->source),
                   .buffer_bytes = COPY_BYTES,
                   .lock = PTHREAD_MUTEX_INITIALIZER,
                   .next = first,
                   .error = error};
    for (const lt_tensor *t = first; t < end; t++) {
        if (!t->stored || !lt_is_rounded(t))
            continue;
        size_t bytes = LT_MAX(lt_scratch_bytes(t, lt_chunk_rows(t->cols), t->cols),
                              sizeof(uint16_t) * lt_chunk_rows(t->cols) * t->cols);
        c.buffer_bytes = LT_MAX(c.buffer_bytes, LT_ROUND_UP(bytes, 256));
    }
    int shards = 0;
    for (const lt_tensor *t = first; t < end; t = end_of_shard(conversion->source, t, end))
        shards++;

    int status = 0;
    for (int number = 1; number <= shards && !status; number++) {
        snprintf(c.shard_name, sizeof c.shard_name, "model-%05d-of-%05d.safetensors", number, shards);
        c.end = end_of_shard(conversion->source, c.next, end);
        status = write_shard(&c, weight_map);
    }
    return status;
}
