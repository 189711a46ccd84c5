// The NCCL functions that torch calls.
#include "simulator.h"

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { UINT8 = 1, NO_COLOR = -1 };

static _Atomic int group_count;
static __thread int group, group_depth;

int ncclGetUniqueId(UniqueId* id) { return create_id(id) ? SUCCESS : SYSTEM_ERROR; }

int ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
  note("ncclCommInitRank");
  while (setting("SIM_INIT_HANG", 0) && !setting("NCCL_P2P_DISABLE", 0)) sleep(1);
  Link link;
  if (!join(&link, &id, rank, size)) return REMOTE_ERROR;
  lock();
  *comm = start_communicator(&link);
  unlock();
  return SUCCESS;
}

int ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank, void* config) {
  return ncclCommInitRank(comm, size, id, rank);
}

int ncclCommFinalize(Communicator* comm) {
  lock();
  wait_on_host(&comm->timeline.clock);
  unlock();
  return SUCCESS;
}

// torch makes its later groups this way if `init_process_group` was given a device.
int ncclCommSplit(Communicator* parent, int color, int key, Communicator** comm, void* config) {
  struct {
    int color, key;
    UniqueId id;
  } own = {color, key}, all[parent->link.size];
  if (!create_id(&own.id)) return SYSTEM_ERROR;
  ncclCommFinalize(parent);  // its thread must be idle while we use its link
  Call call = {ALL_GATHER, UINT8, .bytes = sizeof own}, theirs;
  if (exchange(&parent->link, &call, (char*)&own, (char*)all, &theirs) != EXCHANGED)
    return REMOTE_ERROR;
  *comm = NULL;
  if (color == NO_COLOR) return SUCCESS;
  int size = 0, rank = 0, first = 0;
  for (int peer = 0; peer < parent->link.size; peer++) {
    if (all[peer].color != color) continue;
    if (!size++) first = peer;
    rank += all[peer].key < key || (all[peer].key == key && peer < parent->link.rank);
  }
  return ncclCommInitRank(comm, size, all[first].id, rank);
}

int ncclCommDestroy(Communicator* comm) {
  ncclCommFinalize(comm);
  lock();
  close_communicator(comm);
  unlock();
  return SUCCESS;
}

int ncclCommAbort(Communicator* comm) {
  if (!comm) return SUCCESS;
  lock();
  note("ncclCommAbort %s", comm->timeline.name);
  trace(comm, "abort", 0, group_depth ? group : 0);
  close_communicator(comm);
  unlock();
  // The real one frees device memory, which can wait for another communicator's stuck kernel.
  if (setting("SIM_ABORT_WAITS", 0)) synchronize_device();
  return SUCCESS;
}

// Within one machine, NCCL does not notice that a peer has died.
int ncclCommGetAsyncError(Communicator* comm, int* error) {
  *error = SUCCESS;
  return SUCCESS;
}

int ncclCommCount(Communicator* comm, int* size) {
  *size = comm->link.size;
  return SUCCESS;
}

int ncclCommUserRank(Communicator* comm, int* rank) {
  *rank = comm->link.rank;
  return SUCCESS;
}

int ncclGroupStart(void) {
  if (!group_depth++) group = ++group_count;
  return SUCCESS;
}

int ncclGroupEnd(void) {
  group_depth--;
  return SUCCESS;
}

static int submit(Call call, size_t count, const void* input, void* output, Communicator* comm,
                  void* stream) {
  if (!width_of(call.type) || !is_known_operation(call.operation)) return INVALID_ARGUMENT;
  call.bytes = count * width_of(call.type);
  lock();
  enqueue(comm, call, input, output, stream_of(stream));
  if (launches_block) wait_on_host(&comm->timeline.clock);
  unlock();
  return SUCCESS;
}

int ncclAllReduce(const void* input, void* output, size_t count, int type, int operation,
                  Communicator* comm, void* stream) {
  return submit((Call){ALL_REDUCE, type, operation}, count, input, output, comm, stream);
}

int ncclReduce(const void* input, void* output, size_t count, int type, int operation, int root,
               Communicator* comm, void* stream) {
  return submit((Call){REDUCE, type, operation, root}, count, input, output, comm, stream);
}

int ncclReduceScatter(const void* input, void* output, size_t count, int type, int operation,
                      Communicator* comm, void* stream) {
  count *= comm->link.size;
  return submit((Call){REDUCE_SCATTER, type, operation}, count, input, output, comm, stream);
}

int ncclAllGather(const void* input, void* output, size_t count, int type, Communicator* comm,
                  void* stream) {
  return submit((Call){ALL_GATHER, type}, count, input, output, comm, stream);
}

int ncclBroadcast(const void* input, void* output, size_t count, int type, int root,
                  Communicator* comm, void* stream) {
  return submit((Call){BROADCAST, type, .root = root}, count, input, output, comm, stream);
}

int ncclBcast(void* buffer, size_t count, int type, int root, Communicator* comm, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

// The real NCCL would crash on our communicators.
#define NOT_SIMULATED(name)                                         \
  int name(void) {                                                  \
    fprintf(stderr, "Simulated GPU: " #name " is not simulated.\n"); \
    return INVALID_USAGE;                                           \
  }
NOT_SIMULATED(ncclSend)
NOT_SIMULATED(ncclRecv)
NOT_SIMULATED(ncclGather)
NOT_SIMULATED(ncclAlltoAll)
NOT_SIMULATED(ncclCommRegister)
NOT_SIMULATED(ncclCommShrink)
NOT_SIMULATED(ncclRedOpCreatePreMulSum)
