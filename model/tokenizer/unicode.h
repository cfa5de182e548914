/* UTF-8 that may be cut short or broken, as a model's output is, and NFC for its input. */
#pragma once

#include "base/buffer.h"

#define LT_REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

typedef enum lt_utf8_kind { LT_UTF8_WHOLE, LT_UTF8_BROKEN, LT_UTF8_UNFINISHED } lt_utf8_kind;

/* Measures the first character of non-empty `text`. A broken one is the longest start of a character, at least one
 * byte: the unit that Hugging Face's decoder replaces with one U+FFFD. */
size_t lt_utf8_next(lt_string text, lt_utf8_kind *kind);

/* The number of bytes before the first that is not UTF-8. */
size_t lt_utf8_valid_prefix(lt_string text);

/* Replaces the contents of `output` with the NFC form of valid `text`. */
int lt_normalize_nfc(lt_string text, lt_buffer *output);
