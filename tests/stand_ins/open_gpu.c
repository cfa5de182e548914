/* Stands in for latentd in the opening of GPU 0, and prints which kernels the back end takes. */
#include <stdio.h>

#include "kernels/backend.h"
#include "kernels/select/gpu.h"

int main(void) {
    lt_backend *backend;
    lt_error error;
    if (lt_cuda_open(&(lt_backend_options){0}, &backend, &error) < 0) {
        puts(error.message);
        return 1;
    }
    printf("%s; %s kernels; %s\n", backend->options.portable_kernels ? "portable" : "default",
           backend->device->describe(backend).sm90 ? "tuned" : "portable", backend->notice);
    backend->device->close(backend);
    return 0;
}
