#include "model/grammar/budget.h"

#include <ctime>
#include <exception>

namespace lt {
namespace {

thread_local const Budget *current;

double seconds_on(clockid_t clock) {
    timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

} // namespace

Budget::Budget(int cpu_seconds)
    : wall_deadline(seconds_on(CLOCK_MONOTONIC_COARSE) + cpu_seconds),
      cpu_deadline(seconds_on(CLOCK_THREAD_CPUTIME_ID) + cpu_seconds) {
    current = this;
}

Budget::~Budget() {
    current = nullptr;
}

// CPU time keeps a busy host from failing a schema. Reading it is a system call, so the wall's clock is asked first.
void Budget::check(size_t bytes) const {
    if (bytes > kLargestTableBytes)
        throw OverBudget{false};
    if (seconds_on(CLOCK_MONOTONIC_COARSE) > wall_deadline && seconds_on(CLOCK_THREAD_CPUTIME_ID) > cpu_deadline)
        throw OverBudget{true};
}

} // namespace lt

// _Znwm is operator new(size_t).
extern "C" void *__real__Znwm(size_t bytes);

extern "C" void *__wrap__Znwm(size_t bytes) {
    if (lt::current && !std::uncaught_exceptions())
        lt::current->check(bytes);
    return __real__Znwm(bytes);
}
