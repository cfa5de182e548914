/* What the files of DeepSeek V2, V3 and V3.2 share. */
#pragma once

#include "model/arch/arch.h"
#include "model/weights/declare.h"

extern const lt_family lt_v3_families[];
extern const lt_drafter lt_v3_mtp;

/* One layer of the model or of its drafter, which checkpoints give `number`. */
void lt_v3_declare_layer(lt_weight_builder *b, int32_t layer, int32_t number);
