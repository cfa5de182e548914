/* Throughput per GPU against tokens a second per user, as SVG. The line is the Pareto frontier.
 */
#include "client/measure/bench.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 760, HEIGHT = 500, LEFT = 90, RIGHT = WIDTH - 40, TOP = 80, BOTTOM = HEIGHT - 60 };

typedef struct point {
    double per_user, per_gpu, streams;
} point;

typedef struct axis {
    double step;
    int steps;
} axis;

/* From zero to just beyond `largest`, in steps of 1, 2 or 5 times a power of ten. */
static axis axis_for(double largest) {
    double rough = fmax(largest, 1e-3) / 6, power = pow(10, floor(log10(rough)));
    double step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : 2);
    return (axis){step, (int)(1.02 * largest / step) + 1};
}

static double place(axis along, double value, double from, double to) {
    return from + (to - from) * value / (along.step * along.steps);
}

/* Only printable ASCII is kept, since a path need not be text that XML can hold. */
static void write_escaped(FILE *out, const char *text) {
    for (; *text; text++) {
        if (strchr("<>&", *text))
            fprintf(out, "&#%d;", *text);
        else
            fputc(*text >= ' ' && *text <= '~' ? *text : '?', out);
    }
}

static void draw_titles(FILE *out, const lt_bench *job, const latent_status *status) {
    fprintf(out, "<text x='%d' y='30' font-size='16' font-weight='bold'>", LEFT);
    const char *slash = strrchr(status->model, '/');
    write_escaped(out, slash && slash[1] ? slash + 1 : status->model);
    fputs(" on ", out);
    write_escaped(out, status->device_name[0] ? status->device_name : status->device);
    fprintf(out, "%s%s</text>\n", status->one_rank ? ", one rank without collectives" : "",
            status->synthetic_weights ? ", synthetic weights" : "");
    fprintf(out, "<text x='%d' y='52'>%" PRId64 " tokens in, %" PRId64 " out; ", LEFT, job->input_tokens,
            job->output_tokens);
    write_escaped(out, status->kv_dtype);
    fputs(" cache; InferenceX's method, unofficial. Labels give the concurrency.</text>\n", out);
    fprintf(out, "<text x='%d' y='%d' text-anchor='middle'>tokens a second per user (median)</text>\n",
            (LEFT + RIGHT) / 2, HEIGHT - 16);
    fprintf(out,
            "<text transform='translate(22 %d) rotate(-90)' text-anchor='middle'>"
            "tokens a second per GPU (input and output)</text>\n",
            (TOP + BOTTOM) / 2);
}

static void draw_grid(FILE *out, axis across, axis up) {
    for (int i = 0; i <= across.steps; i++) {
        double x = place(across, i * across.step, LEFT, RIGHT);
        fprintf(out, "<path d='M%.1f %dV%d' stroke='#ddd'/><text x='%.1f' y='%d' text-anchor='middle'>%.9g</text>\n", x,
                TOP, BOTTOM, x, BOTTOM + 18, i * across.step);
    }
    for (int i = 0; i <= up.steps; i++) {
        double y = place(up, i * up.step, BOTTOM, TOP);
        fprintf(out, "<path d='M%d %.1fH%d' stroke='#ddd'/><text x='%d' y='%.1f' text-anchor='end'>%.9g</text>\n", LEFT,
                y, RIGHT, LEFT - 8, y + 4, i * up.step);
    }
}

static int fastest_user_first(const void *left, const void *right) {
    double a = ((const point *)left)->per_user, b = ((const point *)right)->per_user;
    return (a < b) - (a > b);
}

static void draw_points(FILE *out, point *points, size_t count, axis across, axis up) {
    qsort(points, count, sizeof *points, fastest_user_first);
    fputs("<polyline fill='none' stroke='#1f5fbf' stroke-width='2' points='", out);
    double best = 0;
    for (size_t i = 0; i < count; i++) {
        if (points[i].per_gpu > best)
            fprintf(out, "%.1f,%.1f ", place(across, points[i].per_user, LEFT, RIGHT),
                    place(up, points[i].per_gpu, BOTTOM, TOP));
        best = fmax(best, points[i].per_gpu);
    }
    fputs("'/>\n", out);
    for (size_t i = 0; i < count; i++) {
        double x = place(across, points[i].per_user, LEFT, RIGHT), y = place(up, points[i].per_gpu, BOTTOM, TOP);
        fprintf(out, "<circle cx='%.1f' cy='%.1f' r='4' fill='#1f5fbf'/><text x='%.1f' y='%.1f'>%.0f</text>\n", x, y,
                x + 7, y - 7, points[i].streams);
    }
}

void lt_bench_plot(FILE *out, const lt_bench *job, const lt_report *report) {
    const json_t *results = json_object_get(report->json, "results");
    point points[LT_BENCH_MAX_LEVELS], largest = {0};
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(results); i++) {
        const json_t *result = json_array_get(results, i);
        point next = {lt_json_figure_at(result, "median_intvty"), lt_json_figure_at(result, "tput_per_gpu"),
                      lt_json_figure_at(result, "conc")};
        if (isnan(next.per_user)) /* replies of one token */
            continue;
        points[count++] = next;
        largest.per_user = fmax(largest.per_user, next.per_user);
        largest.per_gpu = fmax(largest.per_gpu, next.per_gpu);
    }
    axis across = axis_for(largest.per_user), up = axis_for(largest.per_gpu);
    fprintf(out,
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 %d %d' font-family='sans-serif' font-size='12'>\n"
            "<rect width='100%%' height='100%%' fill='white'/>\n",
            WIDTH, HEIGHT);
    draw_titles(out, job, report->status);
    draw_grid(out, across, up);
    draw_points(out, points, count, across, up);
    fputs("</svg>\n", out);
}
