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
struct RowCopier {
  MagnitudeTest finite;
  int64_t bytes;
  Words seen_wide{};
  uint64_t seen = 0;

  template <bool kWrites>
  void copy(char* to, const char* from) {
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
    if ((bytes & sizeof(Word)) == 0) return;
    const Word word = load<Word>(from + done);
    seen |= finite.marks(word);
    if constexpr (kWrites) store(to + done, word);
    done += sizeof(Word);
  }

  void clear(char* to) const { std::memset(to, 0, bytes); }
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
  Findings findings() const { return {false, copier.saw_bad_value(), {}}; }
};

struct Sanitizer {
  int64_t replacement;

  void visit(char*, char* dense, int64_t index) { store(dense, index); }
  void skip(char* dense) { store(dense, replacement); }
  Findings findings() const { return {}; }
};

template <Action kAction, class Kernel>
Findings on_every_share(const Problem& problem, const Kernel& kernel) {
  if constexpr (kAction == Action::kAssign) return on_every_writer(Writers(problem), kernel);
  return on_every_reader(problem, kernel);
}

template <Action kAction>
Findings move_as(const Problem& problem) {
  if (has_contiguous_rows(problem)) {
    const auto move_rows = [](const Share& share) {
      const RowCopier copier{share.problem.finite, share.problem.unit_bytes()};
      return vectorised(
          [&] { return walk_rows<kAction == Action::kGather>(share, Mover<kAction, RowCopier>{copier}); });
    };
    const int64_t width = row_width(problem),
                  tasks = std::min(task_count(problem.units * problem.element_size), width / 2);
    if (problem.units / width >= tasks) return on_every_share<kAction>(fold(problem, width), move_rows);
    // Too few rows to go round: each thread takes some columns of all of them.
    return gather_findings(tasks, [&](int64_t task) {
      const Problem part = slice(problem, 0, split_point(width, task, tasks), split_point(width, task + 1, tasks));
      return move_rows(whole(fold(part, row_width(part))));
    });
  }
  Findings findings;
  if constexpr (kAction != Action::kScan)
    with_word(problem.element_size, [&](auto word) {
      using Word = typename decltype(word)::type;
      findings = on_every_share<kAction>(problem, [&](const Share& share) {
        return walk_elements(share, Mover<kAction, ElementCopier<Word>>{{problem.finite}});
      });
    });
  return findings;
}

}  // namespace

Findings move(const Problem& problem, Action action) {
  if (action == Action::kGather) return move_as<Action::kGather>(problem);
  if (action == Action::kAssign) return move_as<Action::kAssign>(problem);
  const bool has_rows = problem.finite.enabled() && has_contiguous_rows(problem);
  return has_rows ? move_as<Action::kScan>(problem) : scan_lines(problem);
}

Findings sanitize(const Job& job) {
  return on_every_reader(job.problem,
                         [&](const Share& share) { return walk_elements(share, Sanitizer{job.problem.rule.skipped}); });
}

}  // namespace safeops::cpu
