/* Reads the source of a Jinja chat template. */
#pragma once

#include <stdbool.h>

/* Whether `name` occurs as a whole word. */
bool lt_template_mentions(const char *template, const char *name);
