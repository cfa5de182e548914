/* A diagnostic that looks at the output of each operation, and reports the first NaN or infinity of each step. */
#pragma once

#include "model/layers/forward.h"
#include "model/report.h"

typedef struct lt_finite_check lt_finite_check;

/* Puts itself in front of the operations of the model's back end, which then wait for the device and cannot be recorded
 * in graphs. NULL when memory runs out. */
lt_finite_check *lt_finite_check_start(const lt_model *model, lt_reporter reporter);

/* Accepts NULL. */
void lt_finite_check_end(lt_finite_check *check);
