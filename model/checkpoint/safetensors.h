/* The safetensors files of a model folder. Once open, a checkpoint may be read from any number of threads. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef enum lt_stored_type {
    LT_STORED_F32,
    LT_STORED_BF16,
    LT_STORED_F16,
    LT_STORED_FP8,
    LT_STORED_U8,
    LT_STORED_I8,
    LT_STORED_I64,
    LT_STORED_E8M0,
    LT_STORED_OTHER,
} lt_stored_type;

enum { LT_MAX_RANK = 8 };

typedef struct lt_shard {
    char *name;
    int fd;
} lt_shard;

/* Its bytes lie within its file and, unless the type is LT_STORED_OTHER, are as many as its shape needs. */
typedef struct lt_stored {
    char *name;
    const lt_shard *shard;
    lt_stored_type type;
    char type_name[16];
    int32_t rank;
    int64_t shape[LT_MAX_RANK];
    uint64_t offset, bytes;
} lt_stored;

typedef struct lt_checkpoint {
    lt_shard *shards;
    size_t shard_count;
    lt_stored *tensors; /* sorted by name */
    size_t count;
} lt_checkpoint;

/* Reads the headers of the shards that the index names or, without one, of model.safetensors or else of every
 * *.safetensors. -ENODATA means that the folder has no weights at all. */
int lt_checkpoint_open(const char *model_dir, lt_checkpoint *checkpoint, lt_error *error);
void lt_checkpoint_close(lt_checkpoint *checkpoint);

const lt_stored *lt_checkpoint_find(const lt_checkpoint *checkpoint, const char *name);

/* `offset` counts from the tensor's first byte. */
int lt_stored_read(const lt_stored *tensor, uint64_t offset, size_t bytes, void *out, lt_error *error);

/* As headers spell it. */
const char *lt_stored_type_name(lt_stored_type type);
