/* Loads one rank's share of a checkpoint onto a device, with no daemon and no other ranks, and prints as JSON how long
 * that took and how many uploads it made. tests/bench/load.py runs it. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "model/weights/dtypes.h"
#include "model/weights/load.h"

static const lt_device_calls *real_device;
static atomic_long uploads;

static int counted_upload(lt_backend *backend, void *device, const void *host, size_t bytes, lt_error *error) {
    uploads++;
    return real_device->upload(backend, device, host, bytes, error);
}

/* Reading the headers counts as loading, and allocating the device's memory does not. */
static int load(lt_backend *backend, const lt_runner_options *options, lt_error *error) {
    lt_model_source source = {0};
    lt_weights weights = {0};
    double began = lt_now_seconds();
    int status = lt_source_open(&source, options, &(lt_reporter){0}, error);
    if (!status)
        status = lt_weights_lay_out(&weights, &source, NULL, error);
    double header_seconds = lt_now_seconds() - began;
    void *memory = status ? NULL : backend->device->allocate(backend, weights.bytes);
    if (!status && !memory)
        status = lt_fail(error, -ENOMEM, "the weights do not fit");
    began = lt_now_seconds();
    if (!status)
        status = lt_weights_lay_out(&weights, &source, memory, error);
    if (!status)
        status = lt_load_weights(backend, &source, &weights, options, error);
    if (!status)
        printf("{\"seconds\": %.4f, \"device_bytes\": %zu, \"uploads\": %ld}\n",
               header_seconds + lt_now_seconds() - began, weights.bytes, (long)uploads);
    if (memory)
        backend->device->release(backend, memory);
    lt_weights_free(&weights);
    lt_source_close(&source);
    return status;
}

int main(int argc, char **argv) {
    lt_group group = {0};
    if (argc == 5) {
        group.rank = (int32_t)strtol(argv[3], NULL, 10);
        group.ranks = (int32_t)strtol(argv[4], NULL, 10);
    }
    if (group.rank < 0 || group.rank >= group.ranks || group.ranks > LT_MAX_RANKS) {
        fputs("Usage: loader DIR cpu|cuda RANK RANKS\n", stderr);
        return 2;
    }
    lt_error error;
    lt_backend *backend = NULL;
    int status = (strcmp(argv[2], "cpu") == 0 ? lt_cpu_open : lt_cuda_open)(&(lt_backend_options){0}, &backend, &error);
    if (!status) {
        real_device = backend->device;
        lt_device_calls counting = *real_device;
        counting.upload = counted_upload;
        backend->device = &counting;
        status = load(backend, &(lt_runner_options){.model_dir = argv[1], .layout.ranks = group.ranks, .group = &group},
                      &error);
        backend->device = real_device;
        backend->device->close(backend);
    }
    if (status)
        fprintf(stderr, "loader: %s\n", error.message);
    return status != 0;
}
