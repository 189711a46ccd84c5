// What the parts of the library share. Only the CUDA, NVML, NCCL and sim_* functions are exported.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

// process.c: settings, records, and the one lock that guards all streams and communicators.

double setting(const char* name, double otherwise);
double now(void);
void append_line(const char* file_setting, const char* line);
void note(const char* format, ...);    // to SIM_LOG
void report(const char* format, ...);  // to SIM_VIOLATIONS, when the lock is released
void lock(void);
void unlock(void);
void wait_for_change(double seconds);
void announce_change(void);
extern int world_rank;  // the rank in this process's first communicator, or -1

// runtime.c

bool is_pinned(const char* pointer);

// nvml.c

int driver_cuda_version(void);

// order.c: vector clocks. A timeline is a stream or a communicator, and counts its operations.
// A clock says how many operations of each timeline are certain to come before some point.

enum { MAX_TIMELINES = 256 };
typedef struct {
  uint32_t at[MAX_TIMELINES];
} Clock;

typedef struct {
  int index;
  char name[32];
  Clock clock;  // of its latest operation
  struct Access* accesses;
  size_t access_count;
} Timeline;

typedef enum {
  READ,
  WRITE,
  OVERWRITE,  // a write to memory that the allocator may have just handed out again
} Use;

extern Clock host_clock;    // what the program has waited for
extern Clock polled_clock;  // also what torch's allocator and watchdog have seen finish
void add_timeline(Timeline* timeline, const char* name);
void merge(Clock* into, const Clock* other);
void merge_all_timelines(Clock* into);
void advance(Timeline* timeline);
void touch(Timeline* timeline, const char* operation, const void* start, size_t size, Use use);

// streams.c

typedef struct {
  Timeline timeline;
  int queued;  // launches since the stream got stuck
} Stream;

extern long launch_count;
extern bool has_asserted;
extern bool launches_block;
Stream* stream_of(void* handle);
void take_queue_slot(Stream* stream);
int wait_on_host(const Clock* clock);
int synchronize_device(void);

// exchange.c: moves data between ranks through shared memory. It needs no lock.

typedef enum { ALL_REDUCE, ALL_GATHER, BROADCAST, REDUCE, REDUCE_SCATTER } Kind;
typedef struct {
  Kind kind;
  int type, operation, root;
  size_t bytes;  // of one rank's input
} Call;

typedef struct {
  char path[128];
} UniqueId;

typedef struct {
  int rank, size;
  struct Mailbox* mailboxes;
  uint32_t round;
  _Atomic bool has_left;
} Link;

typedef enum { EXCHANGED, PEER_GONE, MISMATCH } Outcome;

bool create_id(UniqueId* id);
bool join(Link* link, const UniqueId* id, int rank, int size);
void leave(Link* link);
Outcome exchange(Link* link, const Call* call, const char* input, char* result, Call* theirs);

// reduce.c

size_t width_of(int type);  // 0 for a type that is not simulated
bool is_known_operation(int operation);
void combine(void* into, const void* other, size_t bytes, int type, int operation);
void finish_reduction(void* values, size_t bytes, int type, int operation, int ranks);

// collectives.c: each communicator's queue of collectives, and the thread that runs them.

typedef struct {
  Timeline timeline;
  Link link;
  int number;  // in order of creation
  struct Collective *first, *last;
  uint32_t finished;
  double* finish_times;
  bool is_stuck;  // nothing more will finish until it is aborted
  bool is_closed;
} Communicator;

Communicator* start_communicator(const Link* link);
void enqueue(Communicator* comm, Call call, const void* input, void* output, Stream* stream);
void close_communicator(Communicator* comm);
void trace(const Communicator* comm, const char* kind, size_t bytes, int group);
bool is_reached(const Clock* clock);
bool is_stuck(const Clock* clock);
void give_up_on(const Clock* clock);
double last_finish_time(const Clock* clock);

#pragma GCC visibility pop
