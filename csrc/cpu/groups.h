// Sorts units by their destination, so that one thread can own each sum.
#pragma once

#include <vector>

#include "core/problem.h"

namespace safeops::cpu {

struct Groups {
  struct Run {
    int64_t table_offset;
    int64_t end;  // in dense_offsets; a run begins where the one before it ends
  };

  std::vector<Run> runs;
  std::vector<int64_t> dense_offsets;  // within a run, in the order of the index
  bool bad_index = false;
};

// Leaves out the units whose index selects nothing. Reads each index once, so an index that
// another thread changes meanwhile cannot break the counts.
Groups group_by_destination(const Problem& problem);

}  // namespace safeops::cpu
