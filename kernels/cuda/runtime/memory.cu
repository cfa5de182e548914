// Device memory comes from the driver's virtual memory calls, because only such memory can be made read-only or be
// handed to another process as a file descriptor. Staging and uploads may be called from any thread.
#include "kernels/cuda/runtime/memory.cuh"

#include <cuda.h>

#include <cerrno>
#include <cstdint>
#include <map>

namespace lt {

namespace {

constexpr CUmemAllocationHandleType kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

struct Region {
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr address = 0;
    size_t bytes = 0;
    bool created = false, mapped = false;
};

// The calling thread's own stream, for work that must not wait behind the back end's queue.
class SideStream {
  public:
    ~SideStream() { drop(); }

    // Makes `device` current, lets `queue` add work to the stream and waits for it.
    template <typename Queue>
    cudaError_t run(int device, Queue queue) {
        cudaError_t status = cudaSetDevice(device);
        if (status == cudaSuccess && device != device_) {
            drop();
            status = cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
            device_ = status == cudaSuccess ? device : -1;
        }
        if (status == cudaSuccess)
            status = queue(stream_);
        if (status == cudaSuccess)
            status = cudaStreamSynchronize(stream_);
        if (status != cudaSuccess)
            cudaGetLastError();
        return status;
    }

  private:
    void drop() {
        if (device_ >= 0)
            cudaStreamDestroy(stream_);
        device_ = -1;
    }

    cudaStream_t stream_ = nullptr;
    int device_ = -1;
};

thread_local SideStream side_stream;

// The DMA engines take pitches below 2 GiB, which a layer of a large KV pool exceeds. Its rows go one by one.
cudaError_t queue_2d(const lt_copy_2d &copy, bool to_device, cudaStream_t stream) {
    size_t rows_per_call = copy.device_pitch > INT32_MAX ? 1 : copy.rows;
    size_t device_pitch = rows_per_call > 1 ? copy.device_pitch : copy.row_bytes;
    cudaError_t status = cudaSuccess;
    for (size_t row = 0; row < copy.rows && status == cudaSuccess; row += rows_per_call) {
        char *device = static_cast<char *>(copy.device) + row * copy.device_pitch;
        char *host = static_cast<char *>(copy.host) + row * copy.host_pitch;
        status = to_device ? cudaMemcpy2DAsync(device, device_pitch, host, copy.host_pitch, copy.row_bytes,
                                               rows_per_call, cudaMemcpyHostToDevice, stream)
                           : cudaMemcpy2DAsync(host, copy.host_pitch, device, device_pitch, copy.row_bytes,
                                               rows_per_call, cudaMemcpyDeviceToHost, stream);
    }
    return status;
}

template <typename Function>
bool find_driver_function(Context &ctx, const char *name, Function *&function) {
    function = reinterpret_cast<Function *>(driver_function(ctx, name));
    return function != nullptr;
}

} // namespace

struct Regions {
    decltype(cuGetErrorString) *error_string;
    decltype(cuMemCreate) *create;
    decltype(cuMemRelease) *destroy;
    decltype(cuMemAddressReserve) *reserve;
    decltype(cuMemAddressFree) *unreserve;
    decltype(cuMemMap) *map;
    decltype(cuMemUnmap) *unmap;
    decltype(cuMemSetAccess) *set_access;
    decltype(cuMemExportToShareableHandle) *to_descriptor;
    decltype(cuMemImportFromShareableHandle) *from_descriptor;

    CUmemAllocationProp properties;
    size_t granule_bytes;
    std::map<void *, Region> live;

    const char *describe(CUresult status) const {
        const char *text = nullptr;
        error_string(status, &text);
        return text ? text : "unknown driver error";
    }

    CUresult protect(const Region &region, CUmemAccess_flags flags) const {
        CUmemAccessDesc access{properties.location, flags};
        return set_access(region.address, region.bytes, &access, 1);
    }

    // Of new memory, or of that behind `fd`. On failure, `region` holds what dismantle() must undo.
    CUresult build(Region &region, int fd = -1) const {
        void *shareable = reinterpret_cast<void *>(static_cast<intptr_t>(fd));
        if (CUresult status = fd < 0 ? create(&region.handle, region.bytes, &properties, 0)
                                     : from_descriptor(&region.handle, shareable, kDescriptor))
            return status;
        region.created = true;
        if (CUresult status = reserve(&region.address, region.bytes, 0, 0, 0))
            return status;
        if (CUresult status = map(region.address, region.bytes, 0, region.handle, 0))
            return status;
        region.mapped = true;
        return protect(region, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    }

    void dismantle(const Region &region) const {
        if (region.mapped)
            unmap(region.address, region.bytes);
        if (region.address)
            unreserve(region.address, region.bytes);
        if (region.created)
            destroy(region.handle);
    }

    // Builds and drops one granule. A sandbox may forbid what the device itself supports.
    CUresult try_out() const {
        Region region;
        region.bytes = granule_bytes;
        CUresult status = build(region);
        dismantle(region);
        return status;
    }
};

Regions *regions_open(Context &ctx) {
    Regions r{};
    decltype(cuMemGetAllocationGranularity) *granularity;
    if (!find_driver_function(ctx, "cuGetErrorString", r.error_string) ||
        !find_driver_function(ctx, "cuMemGetAllocationGranularity", granularity) ||
        !find_driver_function(ctx, "cuMemCreate", r.create) || !find_driver_function(ctx, "cuMemRelease", r.destroy) ||
        !find_driver_function(ctx, "cuMemAddressReserve", r.reserve) ||
        !find_driver_function(ctx, "cuMemAddressFree", r.unreserve) || !find_driver_function(ctx, "cuMemMap", r.map) ||
        !find_driver_function(ctx, "cuMemUnmap", r.unmap) ||
        !find_driver_function(ctx, "cuMemSetAccess", r.set_access) ||
        !find_driver_function(ctx, "cuMemExportToShareableHandle", r.to_descriptor) ||
        !find_driver_function(ctx, "cuMemImportFromShareableHandle", r.from_descriptor))
        return nullptr;

    r.properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    r.properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    r.properties.location.id = ctx.options.device_index;
    CUresult status = CUDA_SUCCESS;
    for (CUmemAllocationHandleType handles : {kDescriptor, CU_MEM_HANDLE_TYPE_NONE}) {
        r.properties.requestedHandleTypes = handles;
        status = granularity(&r.granule_bytes, &r.properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
        if (status == CUDA_SUCCESS)
            status = r.try_out();
        if (status == CUDA_SUCCESS)
            return new Regions(r);
    }
    fail(ctx, "mapping device memory", r.describe(status));
    return nullptr;
}

void regions_close(Regions *regions) {
    if (!regions)
        return;
    for (const auto &[memory, region] : regions->live)
        regions->dismantle(region);
    delete regions;
}

size_t free_bytes(lt_backend *backend) {
    Context &ctx = enter(backend);
    size_t available = 0, total = 0;
    check(ctx, cudaMemGetInfo(&available, &total), "measuring free memory");
    return available;
}

void *allocate(lt_backend *backend, size_t bytes) {
    Regions &regions = *enter(backend).regions;
    if (bytes > SIZE_MAX / 2)
        return nullptr;
    Region region;
    region.bytes = LT_ROUND_UP(LT_MAX(bytes, 1), regions.granule_bytes);
    bool built = regions.build(region) == CUDA_SUCCESS;
    void *memory = reinterpret_cast<void *>(region.address);
    auto zero = [&](cudaStream_t stream) { return cudaMemsetAsync(memory, 0, region.bytes, stream); };
    if (!built || side_stream.run(backend->options.device_index, zero) != cudaSuccess) {
        regions.dismantle(region);
        return nullptr;
    }
    regions.live[memory] = region;
    return memory;
}

void *allocate_persistent(lt_backend *backend, size_t bytes, int *fd) {
    void *memory = allocate(backend, bytes);
    Regions &regions = *context(backend).regions;
    if (memory && regions.to_descriptor(fd, regions.live[memory].handle, kDescriptor, 0) != CUDA_SUCCESS)
        *fd = -1;
    return memory;
}

void *adopt(lt_backend *backend, int fd, size_t bytes) {
    Regions &regions = *enter(backend).regions;
    Region region;
    region.bytes = LT_ROUND_UP(bytes, regions.granule_bytes);
    if (regions.build(region, fd) != CUDA_SUCCESS) {
        regions.dismantle(region);
        return nullptr;
    }
    void *memory = reinterpret_cast<void *>(region.address);
    regions.live[memory] = region;
    return memory;
}

void release(lt_backend *backend, void *memory) {
    Context &ctx = enter(backend);
    auto found = ctx.regions->live.find(memory);
    if (found == ctx.regions->live.end())
        return;
    // Unlike cudaFree, unmapping does not wait for the kernels that still use the memory.
    check(ctx, cudaStreamSynchronize(ctx.stream), "finishing queued work");
    ctx.regions->dismantle(found->second);
    ctx.regions->live.erase(found);
}

int seal(lt_backend *backend, void *memory, lt_error *error) {
    Context &ctx = enter(backend);
    auto found = ctx.regions->live.find(memory);
    if (found == ctx.regions->live.end())
        return lt_fail(error, -EINVAL, "only a whole allocation can be made read-only");
    check(ctx, cudaStreamSynchronize(ctx.stream), "finishing queued work");
    if (int code = report_failure(ctx, error))
        return code;
    if (CUresult status = ctx.regions->protect(found->second, CU_MEM_ACCESS_FLAGS_PROT_READ))
        return lt_fail(error, -EIO, "cannot make GPU memory read-only: %s", ctx.regions->describe(status));
    return 0;
}

int pin_host(lt_backend *backend, void *host, size_t bytes, lt_error *error) {
    enter(backend);
    void *mapped = nullptr;
    cudaError_t status = cudaHostRegister(host, bytes, cudaHostRegisterMapped);
    if (status == cudaSuccess && cudaHostGetDevicePointer(&mapped, host, 0) == cudaSuccess && mapped == host)
        return 0;
    if (status == cudaSuccess)
        cudaHostUnregister(host);
    cudaGetLastError();
    return lt_fail(error, -ENOMEM, "cannot pin %zu bytes of host memory for %s: %s", bytes, backend->name,
                   status == cudaSuccess ? "the GPU sees it at another address" : cudaGetErrorString(status));
}

void unpin_host(lt_backend *backend, void *host) {
    Context &ctx = enter(backend);
    check(ctx, cudaStreamSynchronize(ctx.stream), "finishing queued work");
    check(ctx, cudaHostUnregister(host), "unpinning host memory");
}

void *allocate_staging(lt_backend *backend, size_t bytes) {
    void *memory = nullptr;
    if (cudaSetDevice(backend->options.device_index) == cudaSuccess &&
        cudaHostAlloc(&memory, LT_MAX(bytes, 1), cudaHostAllocPortable) == cudaSuccess)
        return memory;
    cudaGetLastError();
    return nullptr;
}

void release_staging(lt_backend *backend, void *memory) {
    if (memory && cudaSetDevice(backend->options.device_index) == cudaSuccess)
        cudaFreeHost(memory);
}

int upload(lt_backend *backend, void *device, const void *host, size_t bytes, lt_error *error) {
    cudaError_t status = side_stream.run(backend->options.device_index, [&](cudaStream_t stream) {
        return cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream);
    });
    if (status != cudaSuccess)
        return lt_fail(error, -EIO, "cannot copy %zu bytes to %s: %s", bytes, backend->name,
                       cudaGetErrorString(status));
    return 0;
}

int copy_2d(lt_backend *backend, const lt_copy_2d *copies, int32_t count, bool to_device, lt_error *error) {
    cudaError_t status = side_stream.run(backend->options.device_index, [&](cudaStream_t stream) {
        cudaError_t queued = cudaSuccess;
        for (int32_t i = 0; i < count && queued == cudaSuccess; i++)
            queued = queue_2d(copies[i], to_device, stream);
        return queued;
    });
    if (status != cudaSuccess)
        return lt_fail(error, -EIO, "a copy on %s failed: %s", backend->name, cudaGetErrorString(status));
    return 0;
}

} // namespace lt
