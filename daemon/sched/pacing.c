/* A newcomer's first token waits for the steps in flight and for its own, which prefill.c keeps to a quarter of the
 * budget. At most one long step is in flight, behind another quarter, so that is 1.5 times step_seconds in all. */
#include "daemon/sched/pacing.h"

#include <math.h>

/* In step_rows. A step full of short prompts is within the first; the second keeps prompts moving on a slow device. */
static const double MOST_WORK = 1.2, LEAST_WORK = 1.0 / 16;

/* The shortest chunk in expanded form runs twice as many rows as absorbed attention would in its time, so it may
 * overrun the budget by this much. */
static const double EXPANDED_OVERRUN = 1.25;

/* Fewer rows would take as long, for reading the weights. */
enum { FEWEST_ROWS = 64 };

static double work_in_form(lt_attention_cost form, double position, double rows) {
    if (form.parity == 0)
        return rows;
    return rows + (rows * (position + rows / 2) + form.setup_rows * (position + rows)) / form.parity;
}

/* The inverse of work_in_form; negative if the setup alone costs more. */
static double rows_in_form(lt_attention_cost form, double position, double work) {
    if (form.parity == 0)
        return work;
    double start = (double)form.parity + position + form.setup_rows;
    return sqrt(start * start + 2 * (form.parity * work - form.setup_rows * position)) - start;
}

double lt_chunk_work(const lt_pacing *pacing, int32_t position, int32_t rows) {
    const lt_prefill_cost *cost = &pacing->cost;
    return work_in_form(cost->expanded_rows && rows >= cost->expanded_rows ? cost->expanded : cost->paged, position,
                        rows);
}

int32_t lt_rows_for_work(const lt_pacing *pacing, int32_t position, double work) {
    const lt_prefill_cost *cost = &pacing->cost;
    int32_t wave = cost->expanded_rows;
    /* So many rows give each multiprocessor one block of the expanded kernel, and part of a wave costs a whole one. */
    if (wave && lt_chunk_work(pacing, position, wave) <= EXPANDED_OVERRUN * work)
        return wave * (int32_t)fmax(1, rows_in_form(cost->expanded, position, work) / wave);
    double rows = rows_in_form(cost->paged, position, fmax(work, 0));
    return (int32_t)fmax(FEWEST_ROWS, wave ? fmin(rows, wave - 1) : rows);
}

double lt_step_budget(const lt_pacing *pacing) {
    double most = MOST_WORK * pacing->step_rows;
    if (pacing->step_seconds == 0 || pacing->seconds_per_work == 0)
        return most;
    return fmax(LEAST_WORK * pacing->step_rows, fmin(most, pacing->step_seconds / pacing->seconds_per_work));
}

/* A step with little work on prompts tells more about the streams that decode in it, so it counts only as a first
 * estimate. */
void lt_pacing_note_step(lt_pacing *pacing, double work, double seconds) {
    bool is_first = pacing->seconds_per_work == 0;
    if (work < lt_step_budget(pacing) / (is_first ? 8 : 2))
        return;
    double weight = is_first ? 1 : 0.25;
    pacing->seconds_per_work += weight * (seconds / work - pacing->seconds_per_work);
}

bool lt_is_long_work(const lt_pacing *pacing, double work) {
    if (pacing->step_seconds == 0)
        return false;
    if (pacing->seconds_per_work == 0)
        return work > lt_step_budget(pacing) / 4;
    return work * pacing->seconds_per_work > pacing->step_seconds / 4;
}
