/* How a model is divided among ranks. */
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
