// Moves the data of a collective between ranks. In each round, every rank posts a piece in its own
// mailbox, waits for the others to post theirs, and reads them all.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

#include "simulator.h"

enum { PIECE = 1 << 20 };
typedef struct {
  Call call;
  _Alignas(64) char data[PIECE];
} Post;

typedef struct Mailbox {
  _Atomic uint32_t round;
  _Atomic pid_t pid;
  _Atomic bool has_left;
  Post posts[2];  // used in turn, because a rank can be one round ahead of a reader
} Mailbox;

// The memory has no name on any disk, so a killed job leaves nothing behind.
bool create_id(UniqueId* id) {
  int file = memfd_create("simulated-nccl", MFD_CLOEXEC);
  snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), file);
  return file >= 0;
}

bool join(Link* link, const UniqueId* id, int rank, int size) {
  size_t bytes = size * sizeof(Mailbox);
  int file = open(id->path, O_RDWR | O_CLOEXEC);
  if (file < 0) return false;
  Mailbox* mailboxes = MAP_FAILED;
  if (!ftruncate(file, bytes))
    mailboxes = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (mailboxes == MAP_FAILED) return false;
  *link = (Link){.rank = rank, .size = size, .mailboxes = mailboxes};
  mailboxes[rank].pid = getpid();
  for (int peer = 0; peer < size; peer++)
    while (!mailboxes[peer].pid) usleep(1000);
  return true;
}

void leave(Link* link) { link->has_left = link->mailboxes[link->rank].has_left = true; }

static bool is_dead(pid_t pid) {
  char path[32], status[512] = "";
  snprintf(path, sizeof path, "/proc/%d/stat", pid);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return access(path, F_OK) != 0;  // we may only have run out of descriptors
  ssize_t length = read(file, status, sizeof status - 1);
  close(file);
  const char* after_name = length > 0 ? strrchr(status, ')') : NULL;
  return !after_name || after_name[2] == 'Z' || after_name[2] == 'X';
}

static bool wait_for_round(const Link* link, Mailbox* peer) {
  static const struct timespec PAUSE = {.tv_nsec = 20 * 1000 * 1000};
  for (uint32_t seen; (seen = peer->round) < link->round;) {
    syscall(SYS_futex, &peer->round, FUTEX_WAIT, seen, &PAUSE);
    if (peer->round < link->round && (link->has_left || peer->has_left || is_dead(peer->pid)))
      return peer->round >= link->round;  // it may have posted just before it went
  }
  return true;
}

static Post* post_of(const Link* link, int rank) {
  return &link->mailboxes[rank].posts[link->round % 2];
}

static Outcome swap(Link* link, const Call* call, const char* piece, size_t size, Call* theirs) {
  Mailbox* own = &link->mailboxes[link->rank];
  link->round++;
  post_of(link, link->rank)->call = *call;
  memcpy(post_of(link, link->rank)->data, piece, size);
  own->round = link->round;
  syscall(SYS_futex, &own->round, FUTEX_WAKE, link->size);
  for (int peer = 0; peer < link->size; peer++) {
    if (!wait_for_round(link, &link->mailboxes[peer])) return PEER_GONE;
    *theirs = post_of(link, peer)->call;
    if (memcmp(theirs, call, sizeof *call)) return MISMATCH;
  }
  return EXCHANGED;
}

// `result` has the size of the input, or of all inputs for a gather. It may be `input` itself.
Outcome exchange(Link* link, const Call* call, const char* input, char* result, Call* theirs) {
  size_t done = 0;
  do {
    size_t size = call->bytes - done < PIECE ? call->bytes - done : PIECE;
    Outcome outcome = swap(link, call, input + done, size, theirs);
    if (outcome != EXCHANGED) return outcome;
    if (call->kind == ALL_GATHER) {
      for (int peer = 0; peer < link->size; peer++)
        memcpy(result + peer * call->bytes + done, post_of(link, peer)->data, size);
    } else if (call->kind == BROADCAST) {
      memcpy(result + done, post_of(link, call->root)->data, size);
    } else {
      memcpy(result + done, post_of(link, 0)->data, size);
      for (int peer = 1; peer < link->size; peer++)
        combine(result + done, post_of(link, peer)->data, size, call->type, call->operation);
      finish_reduction(result + done, size, call->type, call->operation, link->size);
    }
    done += size;
  } while (done < call->bytes);
  return EXCHANGED;
}
