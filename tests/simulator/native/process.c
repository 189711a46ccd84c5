// Settings, the files that tests read, and the lock.
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <time.h>

#include "simulator.h"

enum { LINE = 1024 };
int world_rank = -1;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t change = PTHREAD_COND_INITIALIZER;
static __thread char violation[LINE / 2];

// Set from Python. It writes the file and line that the calling thread has reached.
void (*sim_locate)(char* place, size_t size);

double setting(const char* name, double otherwise) {
  const char* value = getenv(name);
  return value && *value ? atof(value) : otherwise;
}

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// All ranks share the file. One write for each line keeps their lines apart.
void append_line(const char* file_setting, const char* line) {
  const char* path = getenv(file_setting);
  int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644) : -1;
  if (file < 0) return;
  dprintf(file, "%s\n", line);
  close(file);
}

void note(const char* format, ...) {
  char line[LINE];
  int used = snprintf(line, LINE, "pid %d ppid %d ", getpid(), getppid());
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line + used, LINE - used, format, arguments);
  va_end(arguments);
  append_line("SIM_LOG", line);
}

void report(const char* format, ...) {
  if (*violation) return;  // one for each operation is enough
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(violation, sizeof violation, format, arguments);
  va_end(arguments);
}

static void write_violation(void) {
  char text[sizeof violation], who[32], place[LINE / 4] = "", line[LINE];
  strcpy(text, violation);
  *violation = 0;
  if (sim_locate) sim_locate(place, sizeof place);
  if (world_rank < 0)
    snprintf(who, sizeof who, "pid %d", getpid());
  else
    snprintf(who, sizeof who, "rank %d", world_rank);
  snprintf(line, LINE, "%s: %s%s%s", who, text, *place ? ", at " : "", place);
  if (getenv("SIM_VIOLATIONS"))
    append_line("SIM_VIOLATIONS", line);
  else
    fprintf(stderr, "Simulated GPU: %s\n", line);
}

void lock(void) { pthread_mutex_lock(&mutex); }

void unlock(void) {
  pthread_mutex_unlock(&mutex);
  if (*violation) write_violation();  // it takes the GIL, which is not safe under the lock
}

void wait_for_change(double seconds) {
  struct timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  long nanoseconds = until.tv_nsec + (long)((seconds < 1 ? seconds : 1) * 1e9);
  until.tv_sec += nanoseconds / 1000000000;
  until.tv_nsec = nanoseconds % 1000000000;
  pthread_cond_timedwait(&change, &mutex, &until);
}

void announce_change(void) { pthread_cond_broadcast(&change); }

// A forked child must not inherit the lock from a thread that it does not have.
__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(lock, unlock, unlock); }
