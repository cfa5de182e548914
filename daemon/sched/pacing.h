/* What a chunk of a prompt costs, and how much of that a step may take while other requests wait for its end. Work is
 * counted in rows at the start of a prompt; a later row is more work, since it attends to more. */
#pragma once

#include "model/runner.h"

typedef struct lt_pacing {
    lt_prefill_cost cost;
    int32_t step_rows;
    double step_seconds;     /* that a step with prompts should take at most; 0 to go by work alone */
    double seconds_per_work; /* a moving average; 0 until a step has been timed */
} lt_pacing;

double lt_chunk_work(const lt_pacing *pacing, int32_t position, int32_t rows);

/* The rows from `position` on that about so much work buys; at least a few. */
int32_t lt_rows_for_work(const lt_pacing *pacing, int32_t position, double work);

/* The work on prompts that one step may take. */
double lt_step_budget(const lt_pacing *pacing);

void lt_pacing_note_step(lt_pacing *pacing, double work, double seconds);

/* Whether so much work in flight keeps the device busy for long, so that the next step is better planned after it. */
bool lt_is_long_work(const lt_pacing *pacing, double work);
