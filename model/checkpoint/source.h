/* A model folder: its config, the tensors that the config implies and, once matched, where each one is stored. */
#pragma once

#include "model/parallel/shard.h"
#include "model/report.h"
#include "model/weights/layout.h"

typedef struct lt_model_source {
    lt_model_config config;
    lt_checkpoint checkpoint;
    lt_inventory inventory;
    bool has_drafter;    /* whether there is a drafter to load */
    size_t loaded_count; /* the inventory's first so many go to the device; set by lt_source_plan */
    lt_shard_spec share; /* of those tensors; lt_source_plan completes it from its layout and rank */
    void *
        table_memory; /* the host memory in which lt_weights_lay_out puts the row tables, if the share has them there */
} lt_model_source;

/* Given `config` in an otherwise zeroed source, opens the checkpoint and fills the inventory. A tensor that is missing,
 * unexpected, misshapen or of the wrong type is an error that names it; whatever will be converted or left unloaded is
 * reported. A tied config is untied if the checkpoint brings an output head of its own. -ENODATA means that the folder
 * has no weights at all. */
int lt_source_match(lt_model_source *source, const char *model_dir, const lt_reporter *reporter, lt_error *error);

/* Fills the inventory from the folder's configuration alone, with the formats that it announces. */
int lt_source_assume(lt_model_source *source, const char *model_dir, lt_error *error);

/* Lays out the weights of a planned source, as lt_weights_place does. */
int lt_weights_lay_out(lt_weights *weights, const lt_model_source *source, void *memory, lt_error *error);

void lt_source_close(lt_model_source *source);
