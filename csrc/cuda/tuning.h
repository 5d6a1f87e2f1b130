// Every threshold that picks a CUDA path or a launch shape. None has been measured on a GPU yet:
// `scripts/gpu-check sweep` reads this file, and times other values of each.
#pragma once

#include <cstdint>
#include <string_view>

namespace safeops::cuda {

// These two are compiled in, since they size the kernels' registers.
inline constexpr int kThreads = 256;
inline constexpr int kInFlight = 4;  // loads that a thread issues before it uses the first

// X(name, default, lowest, highest). Results are right at any value in the range.
#define SAFEOPS_THRESHOLDS(X)                                                                       \
  /* The grid is capped and strides, which also bounds the atomics of a launch where all is bad. */ \
  X(blocks_per_multiprocessor, 12, 1, 1024)                                                         \
  /* An iterator over at most this many units finds its offsets by 32-bit division. */              \
  X(narrow_iterator_units, 2147483647, 0, 2147483647)                                               \
  /* Rows aligned to at most this many bytes are gathered into 16-byte stores. */                   \
  X(unaligned_gather_alignment, 4, 0, 4)                                                            \
  /* An atomic scatter of this many rows looks for a hot one. */                                    \
  X(hot_search_rows, 4096, 1, 1099511627776)                                                        \
  /* A row is hot if this many of 32 samples go to it. */                                           \
  X(hot_samples, 4, 1, 33)                                                                          \
  /* The grid's cap while it looks: each warp adds its own total to the hot row. */                 \
  X(hot_blocks_per_multiprocessor, 6, 1, 1024)                                                      \
  /* An ordered assignment needs no sort if it has at most this many destinations for each row. */  \
  X(last_writer_keys_per_row, 4, 0, 1024)                                                           \
  /* An ordered sum of at most this many rows ranks them by counting, and needs no sort. */         \
  X(ranked_rows, 3072, 0, 4096)                                                                     \
  /* There, a block shares a run of more than this many equal indices. */                           \
  X(long_run, 32, 1, 4096)                                                                          \
  /* A sorted reduction cuts its terms into chunks for about this many threads, */                  \
  X(sorted_threads, 131072, 1, 16777216)                                                            \
  /* but none shorter than this. */                                                                 \
  X(shortest_chunk, 8, 4, 1024)                                                                     \
  /* The length of a chunk on its later levels. */                                                  \
  X(later_chunk, 32, 4, 1024)                                                                       \
  /* Several lanes share each long bag until there are this many threads. */                        \
  X(bag_threads, 131072, 0, 16777216)

struct Tuning {
#define SAFEOPS_FIELD(name, value, lowest, highest) int64_t name = value;
  SAFEOPS_THRESHOLDS(SAFEOPS_FIELD)
#undef SAFEOPS_FIELD

  // The defaults, with changes such as "hot_samples=8,later_chunk=16". Throws at a wrong one.
  static Tuning parse(std::string_view changes);
};

// The defaults with the changes in SAFEOPS_CUDA_TUNING, which is read once. Only tests write to it.
Tuning& tuning();

}  // namespace safeops::cuda
