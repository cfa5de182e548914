/* Stands in for latentd in the opening of GPU 0, and prints which kernels the back end takes. */
#include <stdio.h>

#include "kernels/backend.h"

int main(void) {
    lt_backend *backend;
    lt_error error;
    if (lt_cuda_open(&(lt_backend_options){0}, &backend, &error) < 0) {
        puts(error.message);
        return 1;
    }
    lt_mla_cache cache = {.dtype = LT_FP8, .latent_dim = 512, .rope_dim = 64};
    printf("%s; %s attention; %s\n", backend->options.portable_kernels ? "portable" : "default",
           backend->device->mla_is_tuned(backend, cache) ? "tuned" : "portable", backend->notice);
    backend->device->close(backend);
    return 0;
}
