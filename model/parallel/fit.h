/* Estimates, without a device, of what a layout takes of each GPU and of the KV cache that it leaves room for. */
#pragma once

#include "model/weights/dtypes.h"

/* The ways to divide a model among so many ranks, in the order of preference. */
enum { LT_LAYOUT_KINDS = 4 };
lt_layout lt_nth_layout(int32_t ranks, int32_t kind);

typedef struct lt_fit {
    uint64_t weight_bytes; /* of the rank that has the most */
    uint64_t table_bytes;  /* of its row tables, which are part of those unless they are on the host */
    bool tables_on_host;
    int64_t rank_tokens; /* in each rank's pool, which bounds a context; 0 if the layout does not fit */
    int64_t tokens;      /* that all the pools can hold together */
} lt_fit;

/* Decides where the row tables of a planned source lie, in source->share. */
int lt_place_tables(lt_model_source *source, const lt_runner_options *options, uint64_t device_bytes, lt_fit *fit,
                    lt_error *error);

/* Plans an opened source anew. It fails, with the reason, if the layout cannot work. */
int lt_layout_fit(lt_model_source *source, const lt_runner_options *options, lt_layout layout, uint64_t device_bytes,
                  lt_fit *fit, lt_error *error);

/* Refuses, with the reason, a layout that cannot work for the model in options->model_dir. It reads no weights. */
int lt_layout_check_folder(const lt_runner_options *options, lt_layout layout, lt_error *error);

/* The best layout for so many devices with `device_bytes` free on each, or -ENOMEM and the figures if none fits.
 * options->layout and options->group are not looked at. */
int lt_layout_choose(const lt_runner_options *options, int32_t ranks, uint64_t device_bytes, lt_layout *layout,
                     lt_error *error);
