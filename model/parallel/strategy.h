/* How a model is divided among ranks: which ways can work, which fit, and which one to take. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* All zero is the same as one rank. */
typedef struct lt_layout {
    int32_t ranks;        /* --tp */
    bool expert_parallel; /* --ep: a rank holds some experts whole, instead of a part of each one's width */
    bool dp_attention;    /* a rank has requests and a KV pool of its own, and shares only the routed experts */
} lt_layout;

/* As flags, such as "--tp 8 --ep 8 --dp-attention". */
typedef struct lt_layout_name {
    char text[48];
} lt_layout_name;

lt_layout_name lt_name_of_layout(lt_layout layout);

struct lt_runner_options;

/* Refuses, with the reason, a layout that cannot work for the model in options->model_dir. It reads no weights. */
int lt_layout_check_folder(const struct lt_runner_options *options, lt_layout layout, lt_error *error);

/* The best layout for so many devices with `device_bytes` free on each, or -ENOMEM and the figures if none fits.
 * options->layout and options->group are not looked at. */
int lt_layout_choose(const struct lt_runner_options *options, int32_t ranks, uint64_t device_bytes, lt_layout *layout,
                     lt_error *error);
