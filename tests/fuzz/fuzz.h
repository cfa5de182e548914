/* What the libFuzzer targets share. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "model/tokenizer/token_list.h"

typedef struct lt_text lt_text;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Unlike assert, it stays under NDEBUG. */
#define REQUIRE(condition)                                                                                             \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

/* Takes the next byte of an input, or 0 at its end. */
uint8_t fuzz_take_byte(lt_string *input);

/* Takes `size` bytes, or as many as are left. */
lt_string fuzz_take(lt_string *input, size_t size);

bool fuzz_is_utf8(lt_string text);

/* A private folder, removed at exit. */
const char *fuzz_folder(void);
void fuzz_write_file(const char *name, const void *data, size_t size);

/* Fills that folder from a JSON object whose keys are among `names`, which ends with NULL. A safetensors file is given
 * by its header. Any other input becomes the first of the files as it is. */
void fuzz_write_folder(const uint8_t *data, size_t size, const char *const *names);

/* Changes one value of a JSON input, so that the result gets past the parser. For LLVMFuzzerCustomMutator. */
size_t fuzz_mutate_json(uint8_t *data, size_t size, size_t max_size, unsigned seed);

/* The tokenizer that seeds.py wrote to $LATENT_FUZZ_MODEL, with one of the prompt formats. */
enum { FUZZ_FORMATS = 10 };
lt_text *fuzz_text(unsigned format);
