/* The part of `latent-model inspect` that says which GPUs a model fits, and in which layouts. */
#pragma once

#include <jansson.h>

#include "model/parallel/fit.h"

/* Both plan the source anew. If `asked` has several ranks, they look at that number only, and if it has --ep or
 * --dp-attention, at that layout only. Otherwise each card gets the fewest ranks that fit. */
void lt_print_cards(lt_model_source *source, lt_layout asked);
/* An array of the layouts of several GPUs that fit, or NULL if memory runs out. */
json_t *lt_list_layouts(lt_model_source *source, lt_layout asked);
