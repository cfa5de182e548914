// Limits the time and memory of a call into XGrammar, which has no way of its own to give up. The linker sends its
// allocations here (mk/xgrammar.mk), and one that is over budget throws.
#pragma once

#include <cstdint>

namespace lt {

struct OverBudget {
    bool of_time; // or else of memory
};

// Limits the thread that creates it, until it is destroyed.
class Budget {
  public:
    static constexpr int64_t kMaxBytes = 512 << 20;

    // `held_bytes` follows what the thread allocates and frees, and may carry over from earlier calls.
    Budget(int cpu_seconds, int64_t &held_bytes);
    Budget(const Budget &) = delete;
    ~Budget();

    // Throws OverBudget unless there is time left, and room for so many more bytes.
    void check(int64_t bytes) const;

    int64_t &held_bytes;

  private:
    double wall_deadline, cpu_deadline;
};

} // namespace lt
