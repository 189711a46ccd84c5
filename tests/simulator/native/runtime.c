// A pretend CUDA runtime, NVML and NCCL: device memory is host memory; collectives go through a mapped file.
// A collective whose peer is dead, or absent for SIM_PATIENCE s, leaves its stream blocked until
// ncclCommAbort.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <fcntl.h>
#include <signal.h>
#include <time.h>
#include <sys/mman.h>
#include "driver_types.h"
#define MAXR 8
#define SLOT (1 << 22)
typedef struct {
  volatile long arrived[MAXR];
  volatile int pid[MAXR];
  char data[MAXR][SLOT];
} Shared;
typedef struct {
  Shared* s;
  int rank, n;
  long seq;
  volatile int aborted;
} Comm;
typedef struct {
  Comm* volatile blocked;
} Q;  // a stream or an event
static Q deflt;
static __thread int dev;
static int init_pid;
static volatile int sticky;
static long queued;
static Comm* volatile any_blocked;
static int envi(const char* n, int d) {
  char* v = getenv(n);
  return v ? atoi(v) : d;
}
static void note(const char* w) {
  char* p = getenv("SIM_LOG");
  if (!p) return;
  FILE* f = fopen(p, "a");
  fprintf(f, "pid %d ppid %d %s\n", getpid(), getppid(), w);
  fclose(f);
}
static int init(void) {
  if (!init_pid) {
    init_pid = getpid();
    note("CUDA init");
  }
  if (init_pid != getpid()) {
    note("CUDA USED AFTER FORK");
    return 3;
  }
  return 0;
}
static Q* S(void* s) { return (size_t)s <= 2 ? &deflt : s; }
static int stuck(Q* q) {
  Comm* c = q->blocked;
  return c && !c->aborted;
}
static int drain(Q* q) {
  while (stuck(q)) usleep(2000);
  return sticky;
}
static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}
void sim_launch(void) {
  if (stuck(&deflt) && ++queued > envi("SIM_QUEUE", 1024)) {
    note("launch queue full");
    drain(&deflt);
  }
}
int sim_sync(void) {
  if (stuck(&deflt)) note("host sync behind a blocked collective");
  return drain(&deflt);
}
void sim_assert(void) { sticky = 710; }
int cudaGetDeviceCount(int* n) {
  int e = init();
  char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *n = e || (visible && !*visible) ? 0 : envi("SIM_GPUS", 1);
  return envi("SIM_OLD_DRIVER", 0) ? 35 : e;
}
int cudaGetDevice(int* d) {
  *d = dev;
  return init();
}
int cudaSetDevice(int d) {
  dev = d;
  return init();
}
int cudaDriverGetVersion(int* v) {
  *v = envi("SIM_OLD_DRIVER", 0) ? 12020 : 13000;
  return 0;
}
int cudaGetDeviceProperties(struct cudaDeviceProp* p, int d) {
  memset(p, 0, sizeof *p);
  strcpy(p->name, "Simulated GPU");
  int cc = envi("SIM_CAPABILITY", 86);
  p->major = cc / 10;
  p->minor = cc % 10;
  p->totalGlobalMem = 8L << 30;
  p->multiProcessorCount = 8;
  p->warpSize = 32;
  p->maxThreadsPerBlock = 1024;
  p->maxThreadsPerMultiProcessor = 1024;
  return init();
}
int cudaDeviceGetAttribute(int* v, int a, int d) {
  *v = 0;
  return 0;
}
int cudaDeviceGetPCIBusId(char* b, int n, int d) {
  snprintf(b, n, "0000:0%d:00.0", d);
  return 0;
}
int cudaDeviceCanAccessPeer(int* v, int a, int b) {
  *v = 0;
  return 0;
}
int cudaGetLastError(void) { return 0; }
int cudaPeekAtLastError(void) { return 0; }
int cudaMemGetInfo(size_t* f, size_t* t) {
  *f = *t = 8L << 30;
  return 0;
}
int cudaMalloc(void** p, size_t n) { return n > (8L << 30) || posix_memalign(p, 512, n) ? 2 : init(); }
int cudaFree(void* p) {
  free(p);
  return 0;
}
static struct {
  char* p;
  size_t n;
} pins[65536];
static int npins;
int cudaHostAlloc(void** p, size_t n, unsigned f) {
  if (posix_memalign(p, 512, n)) return 2;
  int i = __sync_fetch_and_add(&npins, 1);
  pins[i].p = *p;
  pins[i].n = n;
  return init();
}
int cudaFreeHost(void* p) { return 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes* a, const void* p) {
  memset(a, 0, sizeof *a);
  for (int i = 0; i < npins; i++)
    if ((char*)p >= pins[i].p && (char*)p < pins[i].p + pins[i].n) a->type = cudaMemoryTypeHost;
  return 0;
}
int cudaMemcpyAsync(void* d, const void* s, size_t n, int k, void* q) {
  memmove(d, s, n);
  return sticky;
}
int cudaMemcpy(void* d, const void* s, size_t n, int k) {
  memmove(d, s, n);
  return drain(&deflt);
}
int cudaMemsetAsync(void* d, int v, size_t n, void* q) {
  memset(d, v, n);
  return 0;
}
int cudaDeviceGetStreamPriorityRange(int* l, int* g) {
  *l = 0;
  *g = -3;
  return 0;
}
int cudaStreamCreateWithPriority(void** s, unsigned f, int p) {
  *s = calloc(1, sizeof(Q));
  return 0;
}
int cudaStreamIsCapturing(void* s, int* st) {
  *st = 0;
  return 0;
}
int cudaStreamGetCaptureInfo(void* s, int* st, void* a, void* b, void* c, void* d, void* e) {
  *st = 0;
  return 0;
}
int cudaThreadExchangeStreamCaptureMode(int* m) { return 0; }
int cudaStreamSynchronize(void* s) { return drain(S(s)); }
int cudaStreamQuery(void* s) { return stuck(S(s)) ? 600 : sticky; }
int cudaDeviceSynchronize(void) {
  Q q = {any_blocked};
  drain(&q);
  return drain(&deflt);
}
int cudaEventCreateWithFlags(void** e, unsigned f) {
  *e = calloc(1, sizeof(Q));
  return 0;
}
int cudaEventDestroy(void* e) { return 0; }
int cudaEventRecord(Q* e, void* s) {
  e->blocked = S(s)->blocked;
  return 0;
}
int cudaEventRecordWithFlags(Q* e, void* s, unsigned f) { return cudaEventRecord(e, s); }
int cudaEventQuery(Q* e) { return sticky ? sticky : stuck(e) ? 600 : 0; }
int cudaEventSynchronize(Q* e) { return drain(e); }
int cudaEventElapsedTime(float* ms, void* a, void* b) {
  *ms = 1;
  return 0;
}
int cudaStreamWaitEvent(void* s, Q* e, unsigned f) {
  if (stuck(e) && !stuck(S(s))) S(s)->blocked = e->blocked;
  return 0;
}
// driver and NVML
int cuDevicePrimaryCtxGetState(int d, unsigned* f, int* a) {
  *f = 0;
  *a = init_pid != 0;
  return 0;
}
int cuCtxGetCurrent(void** c) {
  *c = &deflt;
  return 0;
}
int nvmlInit(void) {
  note("NVML init");
  return envi("SIM_NO_NVML", 0);
}
int nvmlDeviceGetCount_v2(int* n) {
  *n = envi("SIM_GPUS", 1);
  return 0;
}
// NCCL
typedef struct {
  char id[128];
} Id;
int ncclGetUniqueId(Id* i) {
  static int k;
  snprintf(i->id, 128, "%s/comm-%d-%d", getenv("SIM_DIR"), getpid(), k++);
  return 0;
}
static int meet(Comm* c) {
  c->s->arrived[c->rank] = ++c->seq;
  double t = now();
  for (int r = 0; r < c->n; r++)
    while (c->s->arrived[r] < c->seq) {
      usleep(200);
      if (c->aborted || (c->s->pid[r] && kill(c->s->pid[r], 0)) || now() - t > envi("SIM_PATIENCE", 120))
        return c->s->arrived[r] >= c->seq;
    }
  return 1;
}
int ncclCommInitRankConfig(Comm** o, int n, Id id, int rank, void* cfg) {
  note("ncclCommInitRank");
  while (envi("SIM_INIT_HANG", 0) && !getenv("NCCL_P2P_DISABLE")) usleep(10000);
  Comm* c = *o = calloc(1, sizeof(Comm));
  int fd = open(id.id, O_RDWR | O_CREAT, 0600);
  if (ftruncate(fd, sizeof(Shared))) return 2;
  c->s = mmap(0, sizeof(Shared), 3, MAP_SHARED, fd, 0);
  close(fd);
  c->rank = rank;
  c->n = n;
  c->s->pid[rank] = getpid();
  c->s->arrived[rank] = ++c->seq;
  for (int r = 0; r < n; r++)
    while (c->s->arrived[r] < 1) usleep(1000);
  unlink(id.id);
  return 0;
}
static const int WIDTH[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
#define SUM(T)                                                    \
  {                                                               \
    T* o = (T*)(out + at);                                        \
    for (size_t i = 0; i < m / sizeof(T); i++) {                  \
      T v = 0;                                                    \
      for (int r = 0; r < c->n; r++) v += ((T*)c->s->data[r])[i]; \
      o[i] = v;                                                   \
    }                                                             \
  }
static int run(int kind, const char* in, char* out, size_t count, int type, int root, Comm* c, void* stream) {
  size_t n = count * WIDTH[type];
  Q* q = S(stream);
  if (getenv("SIM_TRACE")) {
    char b[99];
    snprintf(b, 99, "nccl %s comm %p %s %zu B",
             kind == 0   ? "allreduce"
             : kind == 1 ? "allgather"
                         : "broadcast",
             c, q == &deflt ? "main" : "side", n);
    note(b);
  }
  if (stuck(q)) return 0;
  usleep(1000 * envi("SIM_LATENCY_MS", 0));
  for (size_t at = 0; at < n; at += SLOT) {
    size_t m = n - at < SLOT ? n - at : SLOT;
    memcpy(c->s->data[c->rank], in + at, m);
    if (!meet(c)) {
      any_blocked = q->blocked = c;
      note("collective blocked");
      return 0;
    }
    if (kind == 1)
      for (int r = 0; r < c->n; r++) memcpy(out + r * n + at, c->s->data[r], m);
    else if (kind == 2)
      memcpy(out + at, c->s->data[root], m);
    else if (type == 7)
      SUM(float)
      else if (type == 8) SUM(double) else if (type == 2) SUM(int) else if (type == 4)
          SUM(long) else return 4;
    if (!meet(c)) {
      any_blocked = q->blocked = c;
      return 0;
    }
  }
  return 0;
}
int ncclAllReduce(const void* i, void* o, size_t n, int t, int op, Comm* c, void* s) {
  return op ? 4 : run(0, i, o, n, t, 0, c, s);
}
int ncclAllGather(const void* i, void* o, size_t n, int t, Comm* c, void* s) {
  return run(1, i, o, n, t, 0, c, s);
}
int ncclBcast(void* b, size_t n, int t, int root, Comm* c, void* s) { return run(2, b, b, n, t, root, c, s); }
int ncclBroadcast(const void* i, void* o, size_t n, int t, int root, Comm* c, void* s) {
  return run(2, i, o, n, t, root, c, s);
}
static __thread int depth;
static __thread int groups;
int ncclGroupStart(void) {
  if (!depth++) groups++;
  return 0;
}
int ncclGroupEnd(void) {
  depth--;
  return 0;
}
int ncclCommAbort(Comm* c) {
  if (!c) return 0;
  char b[99];
  snprintf(b, 99, "ncclCommAbort comm %p thread %d group #%d depth %d", c, gettid(), groups, depth);
  note(b);
  c->aborted = 1;
  return 0;
}
int ncclCommGetAsyncError(Comm* c, int* e) {
  *e = 0;
  return 0;
}
int ncclCommFinalize(Comm* c) { return 0; }
int ncclCommDestroy(Comm* c) { return 0; }
int ncclCommCount(Comm* c, int* n) {
  *n = c->n;
  return 0;
}
int ncclCommUserRank(Comm* c, int* r) {
  *r = c->rank;
  return 0;
}
// only so that torch can word its out-of-memory message
static int nothing(void) { return 0; }
int cudaGetDriverEntryPointByVersion(const char* n, void** f, unsigned v, unsigned long long fl, int* st) {
  *f = nothing;
  if (st) *st = 0;
  return 0;
}
#define STUB(n) \
  int n(void) { return 0; }
STUB(nvmlInit_v2)
STUB(nvmlDeviceGetHandleByPciBusId_v2) STUB(nvmlDeviceGetNvLinkRemoteDeviceType)
    STUB(nvmlDeviceGetNvLinkRemotePciInfo_v2)
        STUB(nvmlSystemGetCudaDriverVersion_v2) int nvmlDeviceGetComputeRunningProcesses(void* d, unsigned* n,
                                                                                         void* p) {
  *n = 0;
  return 0;
}
