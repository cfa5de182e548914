// Limits the time and memory of a call into XGrammar, which has no way of its own to give up. The linker sends its
// allocations here (mk/xgrammar.mk), and one that is over budget throws.
#pragma once

#include <cstddef>

namespace lt {

struct OverBudget {
    bool of_time; // or else of memory
};

// Holds on its thread for as long as it lives.
class Budget {
  public:
    // Its tables grow by doubling, so the largest says roughly how much it holds.
    static constexpr size_t kLargestTableBytes = 128 << 20;

    explicit Budget(int cpu_seconds);
    Budget(const Budget &) = delete;
    ~Budget();

    // Throws OverBudget.
    void check(size_t bytes) const;

  private:
    double wall_deadline, cpu_deadline;
};

} // namespace lt
