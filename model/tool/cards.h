/* The part of `latent-model inspect` that says which GPUs a model fits, and in which layouts. */
#pragma once

#include <jansson.h>

#include "model/parallel/fit.h"

#define LT_QUANTIZE_KINDS (LT_QUANTIZE_NVFP4 + 1)

/* The flags of `inspect` that narrow the search. */
typedef struct lt_question {
    /* With several ranks, only that number is tried, and with --ep or --dp-attention only that layout. Otherwise each
     * card gets the fewest ranks that fit. */
    lt_layout layout;
    lt_quantize quantize;
    bool is_quantize_fixed; /* otherwise narrower formats are tried where the published one does not fit */
} lt_question;

/* " with --quantize fp8" and the like; empty for LT_QUANTIZE_OFF. */
const char *lt_with_quantize(lt_quantize quantize);

/* Both plan the source anew. */
void lt_print_cards(lt_model_source *source, lt_question asked);
/* An array of the layouts of several GPUs that fit, or NULL if memory runs out. */
json_t *lt_list_layouts(lt_model_source *source, lt_question asked);
