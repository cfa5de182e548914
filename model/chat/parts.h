/* The fields of lt_text, for this folder and for the grammar. */
#pragma once

#include "model/chat/format.h"
#include "model/chat/template_check.h"

struct lt_text {
    lt_tokenizer tokenizer;
    lt_format format;
    lt_template_differences template_differences;
    lt_generation generation;
    uint64_t fingerprint;
    int32_t raw_bos; /* goes before a raw prompt; -1 if the model wants none */
};
