/* Whether two answers in LaTeX are the same. */
#pragma once

#include <stdbool.h>

/* Formatting, units and a leading "x =" are ignored. Expressions are compared by value, tuples, intervals and matrices
 * entry by entry, and bare lists and sets in any order. Anything else is compared as text. */
bool lt_math_equal(const char *given, const char *expected);
