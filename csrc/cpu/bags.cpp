// Bags and segments. A thread owns whole bags, and keeps each total in float32 or wider.
#include "core/bags.h"

#include <vector>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

// Up to here, a loop over the ids for each column beats vectors.
constexpr int64_t kMostScalarColumns = 3;

template <class T>
class BagReducer {
 public:
  BagReducer(const Job& job, const Problem& rows)
      : rows_(rows),
        reduction_(job.reduction),
        bags_(job.bags),
        args_(job.args),
        rule_(rows.rule),
        ids_(rows.index),
        id_stride_(rows.rank == 1 ? rows.axes[0].stride.index : 0),
        stride_(rows.unit.stride.table),
        row_stride_(rows.indexed_stride) {}

  FaultFlags reduce(int64_t first, int64_t last) {
    const int64_t columns = rows_.unit.elements;
    for (int64_t bag = first; bag < last; ++bag) {
      const int64_t begin = bags_.begin(bag), end = bags_.begin(bag + 1);
      for (int64_t column = 0; columns <= kMostScalarColumns && column < columns; ++column) {
        reduce_column(begin, end, rows_.table + column * stride_, bag * columns + column);
      }
      for (int64_t column = 0; columns > kMostScalarColumns && column < columns; column += kTileOf<T>) {
        reduce_tile(begin, end, rows_.table + column * stride_, std::min(kTileOf<T>, columns - column),
                    bag * columns + column);
      }
    }
    found_.bad_value |= rows_.finite.fails(seen_);
    return found_;
  }

 private:
  using W = Wide<T>;

  int64_t index_at(int64_t id) const { return ids_.at(id_stride_ ? id * id_stride_ : rows_.locate(id).index); }
  W scale_at(int64_t id) const { return bags_.scales ? widen(load<T>(bags_.scales + id * sizeof(T))) : 1; }

  // Calls body(id, index) for each id that selects a row, and counts those.
  template <class Body>
  int64_t for_each_member(int64_t begin, int64_t end, const Body& body) {
    int64_t members = end - begin;
    for (int64_t id = begin; id < end; ++id) {
      if (const int64_t index = index_at(id); __builtin_expect(rule_.selects(index), true)) {
        body(id, index);
      } else {
        found_.bad_index |= rule_.offends(index);
        --members;
      }
    }
    return std::max<int64_t>(members, 0);
  }

  void reduce_column(int64_t begin, int64_t end, const char* table, int64_t position) {
    W total = reduction_.identity<W>();
    uint64_t seen = 0;
    int64_t members;
    if (reduction_.action == Action::kSum) {
      members = for_each_member(begin, end, [&](int64_t id, int64_t index) {
        total += scale_at(id) * widen(load<T>(table + index * row_stride_));
      });
    } else {
      members = for_each_member(begin, end, [&](int64_t, int64_t index) {
        const T term = load<T>(table + index * row_stride_);
        seen |= rows_.finite.marks(term);
        total = extreme(total, widen(term), reduction_.action == Action::kMax, true);
      });
    }
    if (args_.data) find_args(begin, end, table, 1, &total, position);
    const T result = narrow<T>(members == 0 ? 0 : bags_.is_mean ? total / members : total);
    seen_ |= seen | rows_.finite.marks(result);
    store(rows_.dense + position * sizeof(T), result);
  }

  void reduce_tile(int64_t begin, int64_t end, const char* table, int64_t width, int64_t position) {
    alignas(64) W totals[kTileOf<T>];
    const RowFetcher fetch_row(rows_.unit_bytes());
    std::fill_n(totals, width, reduction_.identity<W>());
    int64_t members = 0;
    for (int64_t first = begin; first < end; first += kRowsAtOnce) {
      const char* batch[kRowsAtOnce];
      W scales[kRowsAtOnce];
      int count = 0;
      members += for_each_member(first, std::min(first + kRowsAtOnce, end), [&](int64_t id, int64_t index) {
        const int64_t ahead = id + kRowsAtOnce < bags_.ids ? index_at(id + kRowsAtOnce) : -1;
        if (rule_.selects(ahead)) fetch_row(table + ahead * row_stride_);
        scales[count] = scale_at(id);
        batch[count++] = table + index * row_stride_;
      });
      if (bags_.scales) {
        combine_rows<T>(totals, batch, count, width, stride_,
                        [&](W total, T term, int r) { return total + scales[r] * widen(term); });
      } else {
        found_.bad_value |= absorb_rows<T>(reduction_, rows_.finite, totals, batch, count, width, stride_);
      }
    }
    if (args_.data) find_args(begin, end, table, width, totals, position);

    char* const out = rows_.dense + position * sizeof(T);
    if (members == 0) std::fill_n(totals, width, 0);
    for (int64_t i = 0; bags_.is_mean && members > 1 && i < width; ++i) totals[i] /= members;
    for (int64_t i = 0; i < width; ++i) store(out + i * sizeof(T), narrow<T>(totals[i]));
    seen_ |= marks_of<T>(rows_.finite, out, width);
  }

  // Backwards, so that the first of equals is the one that stays.
  void find_args(int64_t begin, int64_t end, const char* table, int64_t width, const W* extremes, int64_t position) {
    char* const args = args_.data + 8 * position;
    for (int64_t i = 0; i < width; ++i) store(args + 8 * i, args_.none);
    for (int64_t id = end - 1; id >= begin; --id) {
      const int64_t index = index_at(id);
      if (!rule_.selects(index)) continue;
      const char* const row = table + index * row_stride_;
      for_each_element<T>(width, stride_, [&](int64_t i, int64_t at) {
        const int64_t old = load<int64_t>(args + 8 * i), wins = -int64_t{widen(load<T>(row + at)) == extremes[i]};
        store(args + 8 * i, old ^ ((old ^ index) & wins));
      });
    }
  }

  const Problem& rows_;
  const Reduction& reduction_;
  const Bags bags_;
  const ArgExtremes args_;
  const IndexRule rule_;
  const IndexArray ids_;
  const int64_t id_stride_, stride_, row_stride_;
  FaultFlags found_;
  uint64_t seen_ = 0;
};

FaultFlags reduce_range(const Job& job, const Problem& rows, int64_t first, int64_t last) {
  if (suits_register_sums(job, rows)) return sum_bags_in_registers(job, rows, first, last);
  FaultFlags found;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_floating_point_v<Wide<T>>) {
      found = with_simd([&] { return BagReducer<T>(job, rows).reduce(first, last); });
    }
  });
  return found;
}

// The first bag of each task, and then the end. Bags may be of any length, so tasks get equal sums of ids and bags.
std::vector<int64_t> first_bags(const Bags& bags, int64_t tasks) {
  std::vector<int64_t> firsts{0};
  for (int64_t task = 1; task < tasks; ++task) {
    int64_t low = firsts.back(), high = bags.count;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      bags.begin(middle) + middle < split_point(bags.ids + bags.count, task, tasks) ? low = middle + 1 : high = middle;
    }
    firsts.push_back(low);
  }
  firsts.push_back(bags.count);
  return firsts;
}

}  // namespace

FaultFlags reduce_bags(const Job& job) {
  const Problem rows = as_rows(job.problem);
  const auto reduce = [&](int64_t first, int64_t last) {
    FaultFlags found = reduce_range(job, rows, first, last);
    for (int64_t at = first * rows.unit.elements; found.bad_value && at < last * rows.unit.elements; ++at) {
      const Bits result = load_bits(rows.dense + at * rows.element_size, rows.element_size);
      if (rows.finite.rejects(result)) found.overflow.add({at, 0, result});
    }
    return found;
  };
  const int64_t count = job.bags.count;
  const int64_t tasks = std::min(count, task_count((job.bags.ids + count) * (rows.unit_bytes() + 8)));
  if (tasks <= 1) return reduce(0, count);
  const std::vector<int64_t> firsts = first_bags(job.bags, tasks);
  return merge_over_tasks(tasks, [&](int64_t task) { return reduce(firsts[task], firsts[task + 1]); });
}

}  // namespace safeops::cpu
