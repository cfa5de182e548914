// Device memory, pinned staging memory and uploads: the lt_device_calls of the same names.
#pragma once

#include "kernels/cuda/runtime/context.cuh"

namespace lt {

// Returns nullptr after recording a failure.
Regions *regions_open(Context &ctx);
// Releases whatever is still allocated.
void regions_close(Regions *regions);

size_t free_bytes(lt_backend *);
void *allocate(lt_backend *, size_t bytes);
void release(lt_backend *, void *memory);
int seal(lt_backend *, void *memory, lt_error *);
void *allocate_persistent(lt_backend *, size_t bytes, int *fd);
void *adopt(lt_backend *, int fd, size_t bytes);

int pin_host(lt_backend *, void *host, size_t bytes, lt_error *);
void unpin_host(lt_backend *, void *host);
void *allocate_staging(lt_backend *, size_t bytes);
void release_staging(lt_backend *, void *memory);
int upload(lt_backend *, void *device, const void *host, size_t bytes, lt_error *);
int copy_2d(lt_backend *, const lt_copy_2d *copies, int32_t count, bool to_device, lt_error *);

} // namespace lt
