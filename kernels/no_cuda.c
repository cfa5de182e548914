/* Stands in for kernels/cuda/ in a build without nvcc. */
#include <errno.h>

#include "kernels/comm/links.h"

int lt_cuda_open(const lt_backend_options *options, lt_backend **backend, lt_error *error) {
    (void)options;
    (void)backend;
    return lt_fail(error, -ENODEV, "this build has no CUDA support: install CUDA 12.9 or later and run make again");
}

int lt_cuda_equip(lt_links *links, lt_error *error) {
    (void)links;
    return lt_fail(error, -ENODEV, "this build has no CUDA support");
}
