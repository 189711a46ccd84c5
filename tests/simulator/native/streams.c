// Streams, events and launches.
//
// A kernel runs at once, on the thread that launches it, so only collectives can be unfinished.
// A kernel behind one waits for it. If the collective is stuck, or takes longer than SIM_PATIENCE,
// the kernel runs on garbage, and the host goes on until the queue is full or it synchronises.
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/prctl.h>

#include "simulator.h"

typedef struct {
  Clock clock;
  double recorded_at;
} Event;

typedef struct {
  const char* start;
  size_t size;
  long use;
} Range;

long launch_count;
bool has_asserted, launches_block;
static bool assert_has_surfaced;  // from then on, launches fail too

Stream* stream_of(void* handle) {
  static Stream default_stream;
  static int side_streams;
  Stream* stream = (uintptr_t)handle <= (uintptr_t)cudaStreamPerThread ? &default_stream : handle;
  // torch creates a pool of streams, and uses few of them.
  if (!stream->timeline.accesses) {
    char name[32] = "the default stream";
    if (stream != &default_stream) snprintf(name, sizeof name, "side stream %d", ++side_streams);
    add_timeline(&stream->timeline, name);
  }
  return stream;
}

static Clock* clock_of(void* stream) { return &stream_of(stream)->timeline.clock; }

static void block_until_reached(const Clock* clock, const char* reason) {
  bool has_noted = false;
  while (!is_reached(clock) && !has_asserted) {
    if (!has_noted && (has_noted = is_stuck(clock))) note("%s", reason);
    wait_for_change(1);
  }
}

int wait_on_host(const Clock* clock) {
  Clock wanted = *clock;  // other threads may add to the original meanwhile
  block_until_reached(&wanted, "host sync behind a blocked collective");
  if (has_asserted) {
    assert_has_surfaced = true;
    return cudaErrorAssert;
  }
  merge(&host_clock, &wanted);
  return cudaSuccess;
}

int synchronize_device(void) {
  Clock everything = {0};
  lock();
  merge_all_timelines(&everything);
  int error = wait_on_host(&everything);
  unlock();
  return error;
}

void take_queue_slot(Stream* stream) {
  const Clock* clock = &stream->timeline.clock;
  launch_count++;
  if (!is_stuck(clock))
    stream->queued = 0;
  else if (++stream->queued > setting("SIM_QUEUE", 1024))
    block_until_reached(clock, "launch queue full");
}

static void wait_for_inputs(const Clock* clock) {
  if (is_reached(clock)) return;
  double deadline = now() + setting("SIM_PATIENCE", 120);
  while (!is_reached(clock) && !is_stuck(clock) && !has_asserted && now() < deadline)
    wait_for_change(deadline - now());
  give_up_on(clock);
}

static void touch_all(Stream* stream, const char* name, const Range* ranges, int count) {
  for (int i = 0; i < count; i++)
    touch(&stream->timeline, name, ranges[i].start, ranges[i].size, ranges[i].use);
}

// Call this before a kernel runs. `name` must stay valid.
int sim_launch(void* handle, const char* name, const Range* ranges, int count) {
  lock();
  Stream* stream = stream_of(handle);
  if (launches_block) wait_on_host(&stream->timeline.clock);
  wait_for_inputs(&stream->timeline.clock);
  take_queue_slot(stream);
  advance(&stream->timeline);
  touch_all(stream, name, ranges, count);
  int error = assert_has_surfaced ? cudaErrorAssert : cudaSuccess;
  unlock();
  return error;
}

// Call this afterwards, with the tensors that the kernel has made.
int sim_finish(void* handle, const char* name, const Range* ranges, int count) {
  lock();
  Stream* stream = stream_of(handle);
  touch_all(stream, name, ranges, count);
  int error = launches_block ? wait_on_host(&stream->timeline.clock) : cudaSuccess;
  unlock();
  return error;
}

void sim_assert(void) {
  lock();
  note("device-side assert");
  has_asserted = true;
  announce_change();
  unlock();
}

static __thread bool ignores_real_kernels;
void sim_ignore_real_kernels(bool ignores) { ignores_real_kernels = ignores; }

// Only C++ code that bypasses Python dispatch gets here. To do nothing would give wrong numbers.
int cudaLaunchKernel(void) {
  lock();
  if (!ignores_real_kernels) report("a real CUDA kernel was launched, which the simulator cannot run");
  unlock();
  return cudaSuccess;
}
int __cudaLaunchKernel(void) __attribute__((alias("cudaLaunchKernel")));
int cudaLaunchKernelExC(void) __attribute__((alias("cudaLaunchKernel")));

int cudaStreamSynchronize(void* stream) {
  lock();
  int error = wait_on_host(clock_of(stream));
  unlock();
  return error;
}

int cudaDeviceSynchronize(void) { return synchronize_device(); }

int cudaMemcpyAsync(void* to, const void* from, size_t size, int direction, void* stream) {
  // Host memory is left out: only the Python side knows when it gets a new owner.
  Range ranges[] = {{from, direction == cudaMemcpyHostToDevice ? 0 : size, READ},
                    {to, direction == cudaMemcpyDeviceToHost ? 0 : size, OVERWRITE}};
  int error = sim_launch(stream, "memcpy", ranges, 2);
  memmove(to, from, size);
  return error;
}

int cudaMemcpy(void* to, const void* from, size_t size, int direction) {
  cudaStreamSynchronize(NULL);
  cudaMemcpyAsync(to, from, size, direction, NULL);
  return cudaStreamSynchronize(NULL);
}

int cudaMemsetAsync(void* to, int value, size_t size, void* stream) {
  int error = sim_launch(stream, "memset", &(Range){to, size, OVERWRITE}, 1);
  memset(to, value, size);
  return error;
}

int cudaStreamCreateWithPriority(void** stream, unsigned flags, int priority) {
  *stream = calloc(1, sizeof(Stream));
  return cudaSuccess;
}

int cudaStreamGetPriority(void* stream, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

int cudaStreamWaitEvent(void* stream, Event* event, unsigned flags) {
  lock();
  merge(clock_of(stream), &event->clock);
  unlock();
  return cudaSuccess;
}

int cudaEventCreateWithFlags(Event** event, unsigned flags) {
  *event = calloc(1, sizeof(Event));
  return cudaSuccess;
}

int cudaEventDestroy(Event* event) {
  free(event);
  return cudaSuccess;
}

int cudaEventRecord(Event* event, void* stream) {
  lock();
  *event = (Event){*clock_of(stream), now()};
  unlock();
  return cudaSuccess;
}

int cudaEventRecordWithFlags(Event* event, void* stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

int cudaEventSynchronize(Event* event) {
  lock();
  int error = wait_on_host(&event->clock);
  unlock();
  return error;
}

// The NCCL watchdog and the caching allocator poll events, at moments that depend on timing.
static bool is_torch_polling(void* caller) {
  char thread[16] = "";
  prctl(PR_GET_NAME, thread);
  if (!strncmp(thread, "pt_nccl", strlen("pt_nccl"))) return true;
  Dl_info library;
  return dladdr(caller, &library) && strstr(library.dli_fname, "libc10_cuda");
}

static int query(const Clock* clock, bool is_polling) {
  if (has_asserted) return cudaErrorAssert;
  if (!is_reached(clock)) return cudaErrorNotReady;
  merge(is_polling ? &polled_clock : &host_clock, clock);
  return cudaSuccess;
}

int cudaEventQuery(Event* event) {
  bool is_polling = is_torch_polling(__builtin_return_address(0));
  lock();
  int error = query(&event->clock, is_polling);
  unlock();
  return error;
}

int cudaStreamQuery(void* stream) {
  lock();
  int error = query(clock_of(stream), false);
  unlock();
  return error;
}

static double reached_at(const Event* event) {
  double finished = last_finish_time(&event->clock);
  return finished > event->recorded_at ? finished : event->recorded_at;
}

int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  if (!start->recorded_at || !end->recorded_at) return cudaErrorInvalidResourceHandle;
  lock();
  bool is_ready = is_reached(&start->clock) && is_reached(&end->clock);
  if (is_ready) *milliseconds = 1000 * (reached_at(end) - reached_at(start));
  unlock();
  return is_ready ? cudaSuccess : cudaErrorNotReady;
}

// CUDA graphs are not simulated, so no stream is ever capturing.

int cudaStreamIsCapturing(void* stream, int* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
int cudaStreamGetCaptureInfo(void*, int*) __attribute__((alias("cudaStreamIsCapturing")));
int cudaStreamGetCaptureInfo_v2(void*, int*) __attribute__((alias("cudaStreamIsCapturing")));

int cudaThreadExchangeStreamCaptureMode(int* mode) { return cudaSuccess; }
