#include "model/grammar/budget.h"

#include <ctime>
#include <exception>
#include <malloc.h>

namespace lt {
namespace {

thread_local const Budget *current;

double seconds_on(clockid_t clock) {
    timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

} // namespace

Budget::Budget(int cpu_seconds, int64_t &held_bytes)
    : held_bytes(held_bytes), wall_deadline(seconds_on(CLOCK_MONOTONIC_COARSE) + cpu_seconds),
      cpu_deadline(seconds_on(CLOCK_THREAD_CPUTIME_ID) + cpu_seconds) {
    current = this;
}

Budget::~Budget() {
    current = nullptr;
}

// The limit is on CPU time, so that a busy host fails no schema. Reading that is a system call, so it is done only once
// as much wall-clock time has passed.
void Budget::check(int64_t bytes) const {
    if (bytes > kMaxBytes - held_bytes)
        throw OverBudget{false};
    if (seconds_on(CLOCK_MONOTONIC_COARSE) > wall_deadline && seconds_on(CLOCK_THREAD_CPUTIME_ID) > cpu_deadline)
        throw OverBudget{true};
}

} // namespace lt

// These are operator new(size_t), operator delete(void *) and operator delete(void *, size_t).
extern "C" void *__real__Znwm(size_t bytes);
extern "C" void __real__ZdlPv(void *block);
extern "C" void __real__ZdlPvm(void *block, size_t bytes);

extern "C" void *__wrap__Znwm(size_t bytes) {
    if (lt::current && !std::uncaught_exceptions())
        lt::current->check(static_cast<int64_t>(bytes));
    void *block = __real__Znwm(bytes);
    if (lt::current)
        lt::current->held_bytes += malloc_usable_size(block);
    return block;
}

extern "C" void __wrap__ZdlPv(void *block) {
    if (lt::current)
        lt::current->held_bytes -= malloc_usable_size(block);
    __real__ZdlPv(block);
}

extern "C" void __wrap__ZdlPvm(void *block, size_t bytes) {
    if (lt::current)
        lt::current->held_bytes -= malloc_usable_size(block);
    __real__ZdlPvm(block, bytes);
}
