// The CUDA runtime's devices and memory. Device memory is host memory.
#include <driver_types.h>

#include "simulator.h"

static const size_t MEMORY = 8L << 30;
enum { ALIGNMENT = 512 };

typedef struct Pinned {
  const char *start, *end;
  struct Pinned* next;
} Pinned;

static Pinned* pinned;
static pid_t initialised_in;
static __thread int current_device;

static int initialise(void) {
  if (!initialised_in) {
    initialised_in = getpid();
    launches_block = setting("CUDA_LAUNCH_BLOCKING", 0);
    note("CUDA init");
  }
  if (initialised_in == getpid()) return cudaSuccess;
  note("CUDA USED AFTER FORK");
  return cudaErrorInitializationError;
}

static int visible_devices(void) {
  int installed = setting("SIM_GPUS", 1), count = 0;
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return installed;
  // As in CUDA, the list ends at its first invalid entry.
  for (char* end;; list = end + 1) {
    long index = strtol(list, &end, 10);
    if (end == list || index < 0 || index >= installed) return count;
    count++;
    if (*end != ',') return count;
  }
}

int cudaGetDeviceCount(int* count) {
  *count = 0;
  int error = initialise();
  if (error) return error;
  if (driver_cuda_version() / 1000 < RUNTIME_VERSION / 1000) return cudaErrorInsufficientDriver;
  *count = visible_devices();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

int cudaGetDevice(int* device) {
  *device = current_device;
  return initialise();
}

int cudaSetDevice(int device) {
  if (device >= visible_devices()) return cudaErrorInvalidDevice;
  current_device = device;
  return initialise();
}

int cudaDriverGetVersion(int* version) {
  *version = driver_cuda_version();
  return cudaSuccess;
}

int cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  int capability = setting("SIM_CAPABILITY", 86);
  *properties = (struct cudaDeviceProp){
      .name = "Simulated GPU",
      .major = capability / 10,
      .minor = capability % 10,
      .totalGlobalMem = MEMORY,
      .multiProcessorCount = 8,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 1024,
  };
  return initialise();
}
// Its name in CUDA 12.
int cudaGetDeviceProperties_v2(struct cudaDeviceProp*, int)
    __attribute__((alias("cudaGetDeviceProperties")));

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  *value = 0;
  return cudaSuccess;
}

int cudaDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "0000:%02d:00.0", device);
  return cudaSuccess;
}

int cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = 0;
  return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

int cudaGetLastError(void) { return cudaSuccess; }
int cudaPeekAtLastError(void) { return cudaSuccess; }

int cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = MEMORY;
  return cudaSuccess;
}

int cudaMalloc(void** pointer, size_t size) {
  if (size > MEMORY || posix_memalign(pointer, ALIGNMENT, size)) return cudaErrorMemoryAllocation;
  return initialise();
}

int cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  int error = synchronize_device();  // as the real one does
  if (!error) free(pointer);
  return error;
}

int cudaHostRegister(void* pointer, size_t size, unsigned flags) {
  Pinned* block = malloc(sizeof *block);
  lock();
  *block = (Pinned){pointer, (char*)pointer + size, pinned};
  pinned = block;
  unlock();
  return initialise();
}

int cudaHostUnregister(void* pointer) {
  lock();
  for (Pinned* block = pinned; block; block = block->next)
    if (block->start == pointer) block->end = NULL;
  unlock();
  return cudaSuccess;
}

int cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  if (posix_memalign(pointer, ALIGNMENT, size)) return cudaErrorMemoryAllocation;
  return cudaHostRegister(*pointer, size, flags);
}

// The block is kept, so that an ordinary tensor never inherits the history of a pinned one.
int cudaFreeHost(void* pointer) { return cudaSuccess; }

bool is_pinned(const char* pointer) {
  for (Pinned* block = pinned; block; block = block->next)
    if (block->start <= pointer && pointer < block->end) return true;
  return false;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const char* pointer) {
  memset(attributes, 0, sizeof *attributes);
  lock();
  if (is_pinned(pointer)) attributes->type = cudaMemoryTypeHost;
  unlock();
  return cudaSuccess;
}

// The few driver functions that torch calls directly.

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = initialised_in != 0;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &initialised_in;  // any address will do
  return 0;
}

static int do_nothing(void) { return 0; }

// torch looks up a table of driver functions before it words an out-of-memory error.
// torch 2.6 finds them by name.
#define DRIVER_FUNCTION(name) \
  int name(void) { return do_nothing(); }
DRIVER_FUNCTION(cuDeviceGetAttribute)
DRIVER_FUNCTION(cuGetErrorString)
DRIVER_FUNCTION(cuMemAddressFree)
DRIVER_FUNCTION(cuMemAddressReserve)
DRIVER_FUNCTION(cuMemCreate)
DRIVER_FUNCTION(cuMemExportToShareableHandle)
DRIVER_FUNCTION(cuMemGetAllocationGranularity)
DRIVER_FUNCTION(cuMemImportFromShareableHandle)
DRIVER_FUNCTION(cuMemMap)
DRIVER_FUNCTION(cuMemRelease)
DRIVER_FUNCTION(cuMemSetAccess)
DRIVER_FUNCTION(cuMemUnmap)
DRIVER_FUNCTION(cuMemsetD32Async)
DRIVER_FUNCTION(cuStreamWriteValue32)

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                     unsigned long long flags, int* status) {
  *function = do_nothing;
  if (status) *status = 0;
  return cudaSuccess;
}
