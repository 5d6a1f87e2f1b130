// The passes that go before and after a reduction by group. None but the fill reports a fault.
#include "cuda/iterator.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

// `pattern` is the constant, as many times as a unit holds it.
template <class Value>
__global__ __launch_bounds__(kThreads, 3) void fill_kernel(const __grid_constant__ Iterator iter, const Value pattern,
                                                           const __grid_constant__ Sink sink) {
  if (scan_faulted(sink)) return;
  visit(iter, sink, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (batch.is_selected[slot]) store_whole(iter.table + batch.table[slot], pattern);
    }
    return uint64_t{0};
  });
}

template <class T, int kCount>
__global__ __launch_bounds__(kThreads, 2) void spread_kernel(const __grid_constant__ Iterator iter,
                                                             const Spread spread) {
  using Values = Pack<T, kCount>;
  for_each_own_batch(iter, [&](const Batch& batch) {
    Values gathered[kInFlight], firsts[kInFlight], seconds[kInFlight] = {};
    load_batch(iter, batch, iter.table, batch.table, gathered);
    load_batch(iter, batch, spread.first, batch.dense, firsts);
    if (spread.formula == Spread::kLessProduct) load_batch(iter, batch, spread.second, batch.dense, seconds);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      Values results{};
#pragma unroll
      for (int i = 0; i < kCount && batch.is_selected[slot]; ++i) {
        results.values[i] =
            Spread::apply(spread.formula, firsts[slot].values[i], seconds[slot].values[i], gathered[slot].values[i]);
      }
      if (batch.exists[slot]) store_whole(iter.dense + batch.dense[slot], results);
    }
  });
}

// After the extremes are known. A term that equals the identity never got past where its group started.
template <class T>
__global__ __launch_bounds__(kThreads, 3) void args_kernel(const __grid_constant__ Iterator iter,
                                                           const ArgExtremes args, const Wide<T> identity) {
  for_each_own_batch(iter, [&](const Batch& batch) {
    T terms[kInFlight], extremes[kInFlight];
    load_batch(iter, batch, iter.dense, batch.dense, terms);
    load_batch(iter, batch, iter.table, batch.table, extremes);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (!batch.is_selected[slot] || widen(terms[slot]) != widen(extremes[slot]) || widen(terms[slot]) == identity)
        continue;
      atomicMin(reinterpret_cast<Word*>(args.data) + batch.table[slot] / sizeof(T),
                static_cast<Word>(args.of_term(batch.dense[slot])));
    }
  });
}

template <class T>
void spread_as(const Job& job, const Launch& launch) {
  constexpr int kWidest = 16 / sizeof(T);
  const auto addresses = reinterpret_cast<uintptr_t>(job.spread.first) | reinterpret_cast<uintptr_t>(job.spread.second);
  if (splits_into(job.problem, 16) && addresses % 16 == 0) {
    return start_silent_iterator(spread_kernel<T, kWidest>, launch, vectorize(job.problem, kWidest), job.spread);
  }
  start_silent_iterator(spread_kernel<T, 1>, launch, job.problem, job.spread);
}

}  // namespace

void fill(Problem problem, Bits constant, const Launch& launch) {
  // Nothing of `dense` is read, so only the table limits how wide a store can be.
  problem.dense = problem.table;
  problem.finite = {};
  for (int axis = 0; axis < problem.rank; ++axis) problem.axes[axis].stride.dense = problem.axes[axis].stride.table;
  char pattern[sizeof(Bits)];
  for (size_t at = 0; at < sizeof pattern; at += problem.element_size)
    std::memcpy(pattern + at, &constant, problem.element_size);
  const Problem vectorized = vectorize_widest(problem);
  with_word(vectorized.unit_bytes(), [&](auto word) {
    using Value = typename decltype(word)::type;
    start_iterator(fill_kernel<Value>, launch, vectorized, bit_cast<Value>(pattern));
  });
}

void spread(const Job& job, const Launch& launch) {
  Spread::with_type(job.dtype, [&](auto number) { spread_as<typename decltype(number)::type>(job, launch); });
}

void find_args(const Job& job, const Launch& launch) {
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_floating_point_v<Wide<T>>) {
      start_silent_iterator(args_kernel<T>, launch, job.problem, job.args, job.reduction.identity<Wide<T>>());
    }
  });
}

}  // namespace safeops::cuda
