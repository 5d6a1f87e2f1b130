// Note [Counts]
//
// A mean divides each destination once, by the number of its terms, and an in-place op may spend only O(indices) on
// that. So destinations are counted under their keys in a hash table, which is a plain array if there are few enough
// keys. A pass over its slots then meets each destination that an index names exactly once, and no other.
#pragma once

#include "core/layout.h"

namespace safeops {

struct Counts {
  using Count = unsigned long long;  // what CUDA's 64-bit atomics take
  static constexpr int64_t kMostKeysPerUnit = 4;

  Count* counts;
  Count* keys;  // each slot's key plus one, or null if a key is its own slot
  int64_t slots;
  int shift;  // 0 without keys
  int64_t bytes_per_key;
  Divider to_key;

  // For a problem whose units are rows. It has no memory yet.
  static Counts of(const Problem& rows) {
    const KeySpace space = key_space(rows);
    Counts table{nullptr, nullptr, space.count, 0, space.bytes_per_key, Divider::by(space.bytes_per_key)};
    if (space.count <= kMostKeysPerUnit * rows.units) return table;
    for (table.slots = 2, table.shift = 63; table.slots < 2 * rows.units; table.slots *= 2) --table.shift;
    return table;
  }
  // Those that a kDivide job was given. They are only read.
  static Counts given(const Problem& rows) {
    return {
        reinterpret_cast<Count*>(const_cast<char*>(rows.index.data)), nullptr, rows.units, 0, rows.unit_bytes(), {}};
  }
  int64_t words() const { return shift ? 2 * slots : slots; }
  // `memory` holds that many zeros.
  Counts in(Count* memory) const {
    return {memory, shift ? memory + slots : nullptr, slots, shift, bytes_per_key, to_key};
  }

  // `claim(word, key)` stores the key if the word is 0, and returns what was there. Half of the slots stay free.
  template <class Claim>
  SAFEOPS_INLINE Count* of_destination(int64_t offset, const Claim& claim) const {
    const Count key = to_key.divide(offset);
    if (keys == nullptr) return counts + key;
    for (Count slot = key * 0x9E3779B97F4A7C15 >> shift;; slot = (slot + 1) & (slots - 1)) {
      const Count found = claim(keys + slot, key + 1);
      if (found == 0 || found == key + 1) return counts + slot;
    }
  }
  SAFEOPS_INLINE int64_t offset_in(int64_t slot) const { return (keys ? keys[slot] - 1 : slot) * bytes_per_key; }
};

// Integers round down.
template <class T>
SAFEOPS_INLINE T divided(T sum, int64_t count, [[maybe_unused]] bool is_signed) {
  if constexpr (std::is_floating_point_v<Wide<T>>) {
    return narrow<T>(widen(sum) / static_cast<Wide<T>>(count));
  } else if constexpr (std::is_integral_v<T>) {
    const bool is_negative = sum & sign_bit<T>(is_signed);
    const T quotient = static_cast<T>(static_cast<T>(is_negative ? ~sum : sum) / static_cast<uint64_t>(count));
    return static_cast<T>(is_negative ? ~quotient : quotient);
  } else if constexpr (std::is_same_v<T, Bool>) {
    return sum;
  } else {
    return {divided(sum.real, count, true), divided(sum.imag, count, true)};
  }
}

// What an element starts from if it starts afresh.
inline Bits identity_of(const Job& job) {
  Bits bits{};
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    bits = bits_of(narrow<T>(job.reduction.identity<Wide<T>>()));
  });
  return bits;
}

}  // namespace safeops
