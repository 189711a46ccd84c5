// A collective is put in its communicator's queue, and finishes later on that communicator's thread.
// Until then its output holds poison. All of this runs under the lock, except the exchange itself.
#include <pthread.h>
#include <signal.h>

#include "simulator.h"

enum { POISON = 0xff };  // NaN in every float type, and -1 in the signed integers
static const char* const NAMES[] = {"all_reduce", "all_gather", "broadcast", "reduce",
                                    "reduce_scatter"};

typedef struct Collective {
  Call call;
  const char* input;  // NULL on a rank that only receives
  char* output;
  size_t output_bytes;
  Clock after;   // what must finish before it starts
  char* buffer;  // once it has started: a copy of the input, and room for the result
  struct Collective* next;
} Collective;

static Communicator* communicators[MAX_TIMELINES];
static int communicator_count;

static uint32_t needed(const Communicator* comm, const Clock* clock) {
  return clock->at[comm->timeline.index];
}

static uint32_t issued(const Communicator* comm) { return needed(comm, &comm->timeline.clock); }

static bool holds_up(const Communicator* comm, const Clock* clock) {
  return !comm->is_closed && comm->finished < needed(comm, clock);
}

bool is_reached(const Clock* clock) {
  for (int i = 0; i < communicator_count; i++)
    if (holds_up(communicators[i], clock)) return false;
  return true;
}

bool is_stuck(const Clock* clock) {
  for (int i = 0; i < communicator_count; i++)
    if (communicators[i]->is_stuck && holds_up(communicators[i], clock)) return true;
  return false;
}

double last_finish_time(const Clock* clock) {
  double last = 0;
  for (int i = 0; i < communicator_count; i++) {
    uint32_t count = needed(communicators[i], clock);
    if (count && communicators[i]->finish_times[count - 1] > last)
      last = communicators[i]->finish_times[count - 1];
  }
  return last;
}

static void poison(const Collective* collective) {
  memset(collective->output, POISON, collective->output_bytes);
}

// Later kernels now run on garbage, and may reuse the buffers. So the queued collectives must never
// finish, even if the peer comes back, and this is the last time that their memory is touched.
static void get_stuck(Communicator* comm, const char* why) {
  if (comm->is_stuck) return;
  if (why) note("collective blocked on %s: %s", comm->timeline.name, why);
  comm->is_stuck = true;
  for (Collective* queued = comm->first; queued; queued = queued->next) poison(queued);
  leave(&comm->link);
  announce_change();
}

void give_up_on(const Clock* clock) {
  const char* why = is_stuck(clock) ? "behind another one" : "SIM_PATIENCE is over";
  for (int i = 0; i < communicator_count; i++)
    if (holds_up(communicators[i], clock)) get_stuck(communicators[i], why);
}

void close_communicator(Communicator* comm) {
  get_stuck(comm, NULL);
  while (comm->finished < issued(comm)) comm->finish_times[comm->finished++] = now();
  comm->is_closed = true;
  host_clock.at[comm->timeline.index] = issued(comm);  // NCCL waits for its kernels to end
  announce_change();
}

static void start(Collective* collective) {
  size_t bytes = collective->call.bytes;
  size_t gathered = collective->call.kind == ALL_GATHER ? collective->output_bytes : 0;
  collective->buffer = calloc(1, bytes + gathered);
  if (collective->input) memcpy(collective->buffer, collective->input, bytes);
  poison(collective);
}

static void report_mismatch(const Communicator* comm, const Call* ours, const Call* theirs) {
  bool looks_equal = ours->kind == theirs->kind && ours->bytes == theirs->bytes;
  report("%s of %zu bytes on %s meets a peer's %s of %zu bytes%s", NAMES[ours->kind], ours->bytes,
         comm->timeline.name, NAMES[theirs->kind], theirs->bytes,
         looks_equal ? " with another dtype, operation or root" : "");
}

static void run_first(Communicator* comm) {
  Collective* collective = comm->first;
  const Call* call = &collective->call;
  if (!collective->buffer) start(collective);
  char* result = collective->buffer + (call->kind == ALL_GATHER ? call->bytes : 0);
  double due = now() + setting("SIM_LATENCY_MS", 0) / 1000;
  while (now() < due && !comm->is_stuck) wait_for_change(due - now());
  if (comm->is_stuck) return;

  Call theirs;
  unlock();
  Outcome outcome = exchange(&comm->link, call, collective->buffer, result, &theirs);
  lock();
  if (outcome == PEER_GONE && setting("SIM_PARTIAL_SUMS", 0)) outcome = EXCHANGED;
  if (outcome == MISMATCH) report_mismatch(comm, call, &theirs);
  if (outcome != EXCHANGED) get_stuck(comm, outcome == MISMATCH ? "a mismatch" : "a peer is gone");
  if (comm->is_stuck) return;

  if (call->kind == REDUCE_SCATTER) result += comm->link.rank * collective->output_bytes;
  memcpy(collective->output, result, collective->output_bytes);
  comm->finish_times[comm->finished++] = now();
  comm->first = collective->next;
  free(collective->buffer);
  free(collective);
  announce_change();
}

static void* work(void* argument) {
  Communicator* comm = argument;
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, NULL);  // they are meant for the program's own threads
  lock();
  while (!comm->is_stuck) {
    if (comm->first && is_reached(&comm->first->after))
      run_first(comm);
    else
      wait_for_change(1);
  }
  unlock();
  return NULL;
}

Communicator* start_communicator(const Link* link) {
  Communicator* comm = calloc(1, sizeof *comm);
  comm->link = *link;
  comm->number = communicator_count;
  char name[32];
  snprintf(name, sizeof name, "communicator %d", comm->number);
  add_timeline(&comm->timeline, name);
  communicators[communicator_count++] = comm;
  if (world_rank < 0) world_rank = link->rank;
  pthread_t thread;
  pthread_create(&thread, NULL, work, comm);
  pthread_detach(thread);
  return comm;
}

void trace(const Communicator* comm, const char* kind, size_t bytes, int group) {
  char line[256];
  snprintf(line, sizeof line,
           "{\"pid\": %d, \"rank\": %d, \"communicator\": %d, \"kind\": \"%s\", \"bytes\": %zu, "
           "\"group\": %d, \"launches\": %ld}",
           getpid(), world_rank, comm->number, kind, bytes, group, launch_count);
  append_line("SIM_TRACE", line);
}

// If two ranks' devices start such a pair in opposite orders, NCCL can deadlock.
static void check_other_communicators(const Communicator* comm, const char* name) {
  for (int i = 0; i < communicator_count; i++) {
    const Communicator* other = communicators[i];
    if (comm->link.size > 1 && other->link.size > 1 &&
        needed(other, &comm->timeline.clock) < issued(other))
      report("%s on %s is not ordered after the last collective on %s", name, comm->timeline.name,
             other->timeline.name);
  }
}

static Collective* describe(const Link* link, Call call, const void* input, void* output) {
  bool is_root = link->rank == call.root;
  size_t bytes = call.bytes;
  if (call.kind == ALL_GATHER) bytes *= link->size;
  if (call.kind == REDUCE_SCATTER) bytes /= link->size;
  if (call.kind == REDUCE && !is_root) bytes = 0;
  if (call.kind == BROADCAST && is_root && input == output) bytes = 0;
  if (call.kind == BROADCAST && !is_root) input = NULL;
  Collective* collective = malloc(sizeof *collective);
  *collective = (Collective){call, input, output, bytes};
  return collective;
}

void enqueue(Communicator* comm, Call call, const void* input, void* output, Stream* stream) {
  const char* name = NAMES[call.kind];
  Timeline* timeline = &comm->timeline;
  Collective* collective = describe(&comm->link, call, input, output);
  take_queue_slot(stream);
  trace(comm, name, call.bytes, 0);

  // NCCL runs the collectives of one communicator in order, even on different streams.
  merge(&timeline->clock, &stream->timeline.clock);
  collective->after = timeline->clock;
  advance(timeline);
  merge(&stream->timeline.clock, &timeline->clock);
  comm->finish_times = realloc(comm->finish_times, issued(comm) * sizeof(double));
  comm->finish_times[issued(comm) - 1] = 0;
  check_other_communicators(comm, name);
  if (collective->input) touch(timeline, name, input, call.bytes, READ);
  touch(timeline, name, output, collective->output_bytes, OVERWRITE);

  if (has_asserted) get_stuck(comm, "a device-side assert");
  if (comm->is_stuck) {
    poison(collective);
    free(collective);
    return;
  }
  if (is_reached(&collective->after)) start(collective);
  *(comm->first ? &comm->last->next : &comm->first) = collective;
  comm->last = collective;
  announce_change();
}
