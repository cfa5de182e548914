/* Writes the tensors of a planned source as safetensors shards, quantising those that the plan rounds. */
#pragma once

#include <jansson.h>

#include "model/checkpoint/source.h"

typedef struct lt_conversion {
    const lt_model_source *source;
    int folder; /* an open directory */
    /* Called one at a time, from any thread, with bytes of the output. Returns false to give up (-ECANCELED). */
    bool (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
} lt_conversion;

/* Of all the tensors that will be written. */
uint64_t lt_converted_bytes(const lt_model_source *source);

/* Enters each tensor's shard in the object `weight_map`. The shards are on the disk when it returns. */
int lt_convert(const lt_conversion *conversion, json_t *weight_map, lt_error *error);
