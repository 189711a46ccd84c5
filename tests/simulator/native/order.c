// Reports two uses of the same memory, at least one a write, that nothing puts in order.
// Only events, stream waits and host syncs give order, so the result does not depend on timing.
#include "simulator.h"

enum { HISTORY = 1 << 14 };  // accesses remembered for each timeline
typedef struct Access {
  const char *start, *end;
  const char* operation;
  uint32_t tick;
  bool writes;
} Access;

Clock host_clock, polled_clock;
static Timeline* timelines[MAX_TIMELINES];
static int timeline_count;

void add_timeline(Timeline* timeline, const char* name) {
  if (timeline_count == MAX_TIMELINES) {
    fprintf(stderr, "Simulated GPU: more than %d streams and communicators.\n", MAX_TIMELINES);
    abort();
  }
  snprintf(timeline->name, sizeof timeline->name, "%s", name);
  timeline->accesses = calloc(HISTORY, sizeof(Access));
  timeline->index = timeline_count;
  timelines[timeline_count++] = timeline;
}

void merge(Clock* into, const Clock* other) {
  for (int i = 0; i < timeline_count; i++)
    if (into->at[i] < other->at[i]) into->at[i] = other->at[i];
}

void merge_all_timelines(Clock* into) {
  for (int i = 0; i < timeline_count; i++) merge(into, &timelines[i]->clock);
}

void advance(Timeline* timeline) {
  merge(&timeline->clock, &host_clock);
  timeline->clock.at[timeline->index]++;
}

// Steps back through the accesses of `other` that overlap a range and are not before `clock`.
static Access* next_unordered(Timeline* other, size_t* age, const Clock* clock, const char* start,
                              size_t size) {
  while (++*age <= other->access_count && *age <= HISTORY) {
    Access* access = &other->accesses[(other->access_count - *age) % HISTORY];
    if (access->tick <= clock->at[other->index]) break;
    if (access->start < start + size && start < access->end) return access;
  }
  return NULL;
}

// Memory gets a new owner once torch has seen the work on it finish. That orders the new owner
// after the old one, but must not count as a wait by the program, which would hide its mistakes.
static void forget(const char* start, size_t size, const Clock* finished, const Timeline* own) {
  for (int i = 0; i < timeline_count; i++) {
    if (timelines[i] == own) continue;
    const Clock* known = own ? &own->clock : &host_clock;
    Access* access;
    for (size_t age = 0; (access = next_unordered(timelines[i], &age, known, start, size));)
      if (!finished || access->tick <= finished->at[i]) access->end = NULL;
  }
}

static void check(const Clock* clock, const char* who, const char* operation, const char* start,
                  size_t size, bool writes) {
  for (int i = 0; i < timeline_count; i++) {
    Access* access;
    for (size_t age = 0; (access = next_unordered(timelines[i], &age, clock, start, size));) {
      if (!writes && !access->writes) continue;
      report("%s on %s %s memory that %s on %s %s, and does not wait for it", operation, who,
             writes ? "writes" : "reads", access->operation, timelines[i]->name,
             access->writes ? "writes" : "reads");
      access->end = NULL;  // so that it is reported once
    }
  }
}

void touch(Timeline* timeline, const char* operation, const void* start, size_t size, Use use) {
  if (!size) return;
  if (use == OVERWRITE) forget(start, size, &polled_clock, timeline);
  check(&timeline->clock, timeline->name, operation, start, size, use != READ);
  timeline->accesses[timeline->access_count++ % HISTORY] = (Access){
      start, (const char*)start + size, operation, timeline->clock.at[timeline->index], use != READ};
}

// The rest is called from Python.

void sim_allocated(void* stream, const char* start, size_t size) {
  lock();
  forget(start, size, &polled_clock, &stream_of(stream)->timeline);
  unlock();
}

// torch's own copies tell the pinned allocator when a block is free again. Ours do not.
void sim_allocated_pinned(const char* start, size_t size) {
  lock();
  forget(start, size, NULL, NULL);
  unlock();
}

void sim_touch_on_host(const char* operation, const char* start, size_t size, bool writes) {
  lock();
  if (size && is_pinned(start)) check(&host_clock, "the host", operation, start, size, writes);
  unlock();
}
