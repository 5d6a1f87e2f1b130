// Gather, scatter without a reduction, and the scan that only looks.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

// One element at a time, at any stride.
template <class Word>
struct ElementCopier {
  MagnitudeTest finite;
  uint64_t seen = 0;

  template <bool kWrites>
  void copy(char* to, const char* from) {
    const Word word = load<Word>(from);
    seen |= finite.marks(word);
    if constexpr (kWrites) store(to, word);
  }
  void clear(char* to) const { store(to, Word{}); }
  bool saw_bad_value() const { return finite.fails(seen); }
};

// One contiguous row at a time, of any dtype: every step is a whole number of elements from its start.
// kBytes is 0, or a row size so small that a loop would cost more than the copy.
template <int64_t kBytes>
struct RowCopier {
  MagnitudeTest finite;
  int64_t any_bytes;
  Words seen_wide{};
  uint64_t seen = 0;

  template <bool kWrites>
  void copy(char* to, const char* from) {
    const int64_t bytes = size();
    int64_t done = 0;
#pragma GCC unroll 2
    for (; done + 32 <= bytes; done += 32) {
      Words vector;
      std::memcpy(&vector, from + done, 32);
      finite.mark(vector, seen_wide);
      if constexpr (kWrites) std::memcpy(to + done, &vector, 32);
    }
    if (done == bytes) return;
    copy_piece<kWrites, Bits>(to, from, done);
    copy_piece<kWrites, uint64_t>(to, from, done);
    copy_piece<kWrites, uint32_t>(to, from, done);
    copy_piece<kWrites, uint16_t>(to, from, done);
    copy_piece<kWrites, uint8_t>(to, from, done);
  }

  template <bool kWrites, class Word>
  void copy_piece(char* to, const char* from, int64_t& done) {
    if ((size() & sizeof(Word)) == 0) return;
    const Word word = load<Word>(from + done);
    seen |= finite.marks(word);
    if constexpr (kWrites) store(to + done, word);
    done += sizeof(Word);
  }

  int64_t size() const { return kBytes ? kBytes : any_bytes; }
  void clear(char* to) const { std::memset(to, 0, size()); }
  bool saw_bad_value() const { return finite.fails(seen | seen_wide[0] | seen_wide[1] | seen_wide[2] | seen_wide[3]); }
};

template <Action kAction, class Copier>
struct Mover {
  static constexpr bool kUsesTable = kAction != Action::kScan;

  Copier copier;

  void visit(char* table, char* dense, int64_t) {
    if constexpr (kAction == Action::kGather) {
      copier.template copy<true>(dense, table);
    } else {
      copier.template copy<kAction == Action::kAssign>(table, dense);
    }
  }
  void skip([[maybe_unused]] char* dense) {
    if constexpr (kAction == Action::kGather) copier.clear(dense);
  }
  FaultFlags flags() const { return {false, copier.saw_bad_value(), {}}; }
};

// The hardware takes several lines to notice that a new row has begun. So each row is copied one step late, while
// the next one is fetched line by line.
template <int kVectorBytes>
struct WideRowGatherer {
  using Wordwise = Vector<uint64_t, kVectorBytes>;

  RowCopier<0> rest;  // of a row, after its whole lines
  int64_t bytes;
  char* to = nullptr;
  const char* from = nullptr;
  Wordwise seen{};

  WideRowGatherer(const MagnitudeTest& finite, int64_t row_bytes)
      : rest{finite, row_bytes % kLineBytes}, bytes(row_bytes) {}

  void visit(const char* next_from, char* next_to, int64_t) {
    const int64_t whole = from ? bytes - rest.size() : 0;
    for (int64_t line = 0; line < whole; line += kLineBytes) {
      prefetch(next_from, line);
      for (int64_t at = line; at < line + kLineBytes; at += kVectorBytes) {
        Wordwise vector;
        std::memcpy(&vector, from + at, kVectorBytes);
        rest.finite.mark(vector, seen);
        std::memcpy(to + at, &vector, kVectorBytes);
      }
    }
    if (from) rest.template copy<true>(to + whole, from + whole);
    from = next_from;
    to = next_to;
  }
  void skip(char* dense) const { std::memset(dense, 0, bytes); }
  FaultFlags flags() {
    visit(from, nullptr, 0);
    return {false, rest.saw_bad_value() || rest.finite.fails(marks_in(seen)), {}};
  }
};

struct Sanitizer {
  int64_t replacement;

  void visit(char*, char* dense, int64_t index) { store(dense, index); }
  void skip(char* dense) { store(dense, replacement); }
  FaultFlags flags() const { return {}; }
};

template <Action kAction, class Kernel>
FaultFlags on_every_partition(const Problem& problem, const Kernel& kernel) {
  if constexpr (kAction == Action::kAssign) return on_every_writer(problem, kernel);
  return on_every_reader(problem, kernel);
}

template <Action kAction, int64_t kBytes>
FaultFlags move_rows_of(const Partition& partition) {
  const Mover<kAction, RowCopier<kBytes>> mover{{partition.problem.finite, partition.problem.unit_bytes()}};
  return with_simd([&] {
    if constexpr (kAction == Action::kAssign) return iterate_written_rows(partition, mover);
    return iterate<kAction == Action::kGather>(partition, mover);
  });
}

template <Action kAction>
FaultFlags move_rows_as(const Partition& partition) {
  if constexpr (kAction == Action::kGather) {
    const int64_t bytes = partition.problem.unit_bytes();
    if (bytes > kPrefetchedBytes) {
      return with_widest_vectors(bytes, [&](auto vector_bytes) {
        return iterate<true>(partition, WideRowGatherer<vector_bytes>(partition.problem.finite, bytes));
      });
    }
    switch (bytes) {
      case 16: return move_rows_of<kAction, 16>(partition);
      case 32: return move_rows_of<kAction, 32>(partition);
      case 64: return move_rows_of<kAction, 64>(partition);
    }
  }
  return move_rows_of<kAction, 0>(partition);
}

// Assigns rows that are not contiguous on both sides. The source may be one value for the whole row.
template <class Word>
struct StridedRowWriter {
  MagnitudeTest finite;
  Unit unit;
  uint64_t seen = 0;

  template <bool>
  void copy(char* to, const char* from) {
    const auto [elements, stride] = unit;
    if (stride.dense == 0) {
      const Word word = load<Word>(from);
      seen |= finite.marks(word);
      return for_each_element<Word>(elements, stride.table, [&](int64_t, int64_t at) { store(to + at, word); });
    }
    seen |= marks_of<Word>(finite, from, elements, stride.dense);
#pragma GCC unroll 4
    for (int64_t i = 0; i < elements; ++i) store(to + i * stride.table, load<Word>(from + i * stride.dense));
  }
  bool saw_bad_value() const { return finite.fails(seen); }
};

FaultFlags write_strided_rows(const Problem& problem) {
  const Problem rows = as_rows(problem);
  FaultFlags flags;
  with_word(rows.element_size, [&](auto word) {
    using Writer = Mover<Action::kAssign, StridedRowWriter<typename decltype(word)::type>>;
    flags = on_every_writer(rows, [&](const Partition& partition) {
      return iterate_written_rows(partition, Writer{{rows.finite, partition.problem.unit}});
    });
  });
  return flags;
}

template <Action kAction>
FaultFlags move_as(const Problem& problem) {
  if (has_contiguous_rows(problem)) {
    const auto move_rows = move_rows_as<kAction>;
    const int64_t width = row_width(problem),
                  tasks = std::min(task_count(problem.units * problem.element_size), width / 2);
    if (problem.units / width >= tasks) return on_every_partition<kAction>(vectorize(problem, width), move_rows);
    // Too few rows to go round: each thread takes some columns of all of them.
    return merge_over_tasks(tasks, [&](int64_t task) {
      const Problem part = slice(problem, 0, split_point(width, task, tasks), split_point(width, task + 1, tasks));
      return move_rows(whole(as_rows(part)));
    });
  }
  FaultFlags flags;
  if constexpr (kAction != Action::kScan)
    with_word(problem.element_size, [&](auto word) {
      using Word = typename decltype(word)::type;
      flags = on_every_partition<kAction>(problem, [&](const Partition& partition) {
        const Mover<kAction, ElementCopier<Word>> mover{{problem.finite}};
        if constexpr (kAction == Action::kAssign) {
          if (partition.owners) return iterate_owned(partition, mover);
        }
        return iterate<false>(partition, mover);
      });
    });
  return flags;
}

}  // namespace

FaultFlags move(const Problem& problem, Action action) {
  if (action == Action::kGather) return move_as<Action::kGather>(problem);
  // With few rows, threads would rather share their columns.
  const int64_t width = row_width(problem);
  const bool has_strided_rows =
      width > 1 && !has_contiguous_rows(problem) && problem.units / width >= reader_tasks(problem);
  if (action == Action::kAssign)
    return has_strided_rows ? write_strided_rows(problem) : move_as<Action::kAssign>(problem);
  const bool has_rows = problem.finite.enabled() && has_contiguous_rows(problem);
  return has_rows ? move_as<Action::kScan>(problem) : scan_lines(problem);
}

FaultFlags sanitize(const Job& job) {
  return on_every_reader(job.problem, [&](const Partition& partition) {
    return iterate<false>(partition, Sanitizer{job.problem.rule.skipped});
  });
}

}  // namespace safeops::cpu
