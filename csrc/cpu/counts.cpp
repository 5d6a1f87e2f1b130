// See Note [Counts].
#include <utility>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

using Count = Counts::Count;

// A thread counts into an array of its own, if it has this many terms for each slot.
constexpr int64_t kLeastTermsPerCopiedSlot = 2;

// Where the index alone is the key, it needs no division.
template <bool kIsByIndex>
struct Counter {
  Counts counts;
  const char* table;

  void visit(char* destination, char*, int64_t index) {
    const auto claim = [](Count* word, Count key) { return *word != 0 ? *word : std::exchange(*word, key); };
    ++*(kIsByIndex ? counts.counts + index : counts.of_destination(destination - table, claim));
  }
  void skip(char*) {}
  FaultFlags flags() const { return {}; }
};

}  // namespace

CountedRows::CountedRows(const Job& job) : job_(job), rows_(job.problem), counts_(Counts::given(rows_)) {}

CountedRows::CountedRows(const Job& job, const Problem& rows) : job_(job), rows_(rows), counts_(Counts::of(rows)) {
  const int64_t words = counts_.words();
  const int64_t most_copies = counts_.shift ? 1 : rows.units / (kLeastTermsPerCopiedSlot * words);
  const int64_t copies = std::clamp<int64_t>(most_copies, 1, task_count(rows.units * 16));
  const bool is_by_index = !counts_.shift && words == rows.rule.size && counts_.bytes_per_key == rows.indexed_stride;
  memory_ = new_scratch<Count>(copies * words);
  parallel(copies, [&](int64_t copy) {
    const Counts own = counts_.in(memory_.get() + copy * words);
    std::fill_n(own.counts, words, 0);
    const Partition partition = reader_partition(rows, copy, copies);
    is_by_index ? iterate<false>(partition, Counter<true>{own, rows.table})
                : iterate<false>(partition, Counter<false>{own, rows.table});
  });
  counts_ = counts_.in(memory_.get());
  if (copies == 1) return;
  parallel(copies, [&](int64_t part) {
    const int64_t begin = split_point(words, part, copies), end = split_point(words, part + 1, copies);
    Count* const totals = counts_.counts;
    for (const Count* other = totals + words; other != totals + copies * words; other += words) {
      for (int64_t slot = begin; slot < end; ++slot) totals[slot] += other[slot];
    }
  });
}

// Calls change(row, count) once for each row that an index names, or for all if they come from another tensor.
template <class Change>
void CountedRows::change_named(const Change& change) const {
  const int64_t tasks = task_count(counts_.slots * 8 + std::min(counts_.slots, rows_.units) * rows_.unit_bytes());
  parallel(tasks, [&](int64_t task) {
    with_simd([&] {
      const Counts counts = counts_;
      const Change own = change;
      char* const table = rows_.table;
      const bool is_copy = job_.dividends() != table;
      const int64_t end = split_point(counts.slots, task + 1, tasks);
      for (int64_t slot = split_point(counts.slots, task, tasks); slot < end; ++slot) {
        if (counts.counts[slot] != 0 || is_copy)
          own(table + counts.offset_in(slot), static_cast<int64_t>(counts.counts[slot]));
      }
    });
  });
}

void CountedRows::reset() const {
  with_word(rows_.element_size, [&](auto word) {
    using Word = typename decltype(word)::type;
    change_named([identity = bit_cast<Word>(identity_of(job_)), unit = rows_.unit](char* row, int64_t) {
      for_each_element<Word>(unit.elements, unit.stride.table, [&](int64_t, int64_t at) { store(row + at, identity); });
    });
  });
}

void CountedRows::divide() const {
  const int64_t self = job_.divisor == Divisor::kTermsAndSelf;
  with_number(job_.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    const int64_t to_sums = job_.dividends() - rows_.table;
    change_named([self, to_sums, is_signed = job_.reduction.is_signed, unit = rows_.unit](char* row, int64_t count) {
      const int64_t divisor = std::max<int64_t>(count + self, 1);
      const auto divide = [&](int64_t at) {
        store(row + at, divided(load<T>(row + to_sums + at), divisor, is_signed));
      };
      if (std::is_floating_point_v<Wide<T>> && unit.stride.table == sizeof(T)) {
        return for_each_lane<Wide<T>>(unit.elements, [&](int64_t i) { divide(i * sizeof(T)); });
      }
      for (int64_t i = 0; i < unit.elements; ++i) divide(i * unit.stride.table);
    });
  });
}

}  // namespace safeops::cpu
