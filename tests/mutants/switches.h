// What the patched copy calls. It goes at the top of csrc/core/bytes.h, which every file includes.
#include <cstring>
#include <exception>

#define SAFEOPS_SWITCH __attribute__((weak, visibility("default")))

extern "C" {
SAFEOPS_SWITCH int safeops_mutant = -1;
SAFEOPS_SWITCH char safeops_differs[MOST_MUTANTS] = {};
// At its mutant's number, the name of each ATen op that the guard covers. The runner fills this in.
SAFEOPS_SWITCH const char* safeops_guarded_ops[MOST_MUTANTS] = {};
}

// Also notes that the mutant would have made a difference, so that only the tests where it does are run.
__attribute__((noinline)) inline bool is_thrown(int number) {
  safeops_differs[number] = 1;
  return number == safeops_mutant;
}

template <class T, class Broken>
inline T mutate(int number, T value, Broken broken) {
  return value != static_cast<T>(broken) && is_thrown(number) ? static_cast<T>(broken) : value;
}

template <class T>
inline T without_marks(int number, T magnitudes, T marks) {
  return mutate(number, marks, marks & magnitudes);
}

template <class Mask>
Mask cleared(int number, const Mask& mask) {
  return is_thrown(number) ? mask.mul(false) : mask;
}

template <class Rule>
auto without_refusal(int number, const Rule& rule) -> decltype(rule()) {
  try {
    return rule();
  } catch (const std::exception&) {
    if (!is_thrown(number)) throw;
  }
  return decltype(rule())();
}

inline bool is_unguarded(const char* op) {
  for (int number = 0; number < MOST_MUTANTS; ++number) {
    if (safeops_guarded_ops[number] && std::strcmp(safeops_guarded_ops[number], op) == 0) return is_thrown(number);
  }
  return false;
}
