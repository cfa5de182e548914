/* DFAs for the spellings of the JSON numbers that a schema's keywords allow. */
#pragma once

#include "model/grammar/dfa.h"

/* Any number that a double can hold. */
const lt_dfa *lt_any_number(lt_builder *builder);

/* An integer has no fraction or exponent. The others have at most 15 digits, so that none rounds to an integer. */
const lt_dfa *lt_integers(lt_builder *builder);
const lt_dfa *lt_non_integers(lt_builder *builder);

/* The numbers above the bound if `direction` is 1, and below it if that is -1. */
const lt_dfa *lt_numbers_beyond(lt_builder *builder, const json_t *bound, int direction, bool includes_bound);

/* The multiples of a positive number, or with `is_negated` all others. NULL if that needs too many states. */
const lt_dfa *lt_multiples(lt_builder *builder, const json_t *divisor, bool is_negated);

/* Appends the usual spellings of one number. */
void lt_spell_number(lt_builder *builder, const json_t *number, lt_strings *spellings);
