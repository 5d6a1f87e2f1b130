// The negative log-likelihood on a GPU, where one kernel checks the labels, picks, reduces and checks the loss.
#pragma once

#include "core/job.h"

namespace safeops {

struct Loss {
  enum Kind { kEach, kMean, kSum };

  Kind kind;
  int64_t count;  // of labels: samples times places
  int64_t places;
  Divider by_places;
  const char* labels;  // contiguous int64
  IndexRule rule;
  bool reports;
  MagnitudeTest finite;
  const char* log_probabilities;  // samples by classes by places
  int64_t sample_stride, class_stride, place_stride;
  const char* weights;  // contiguous, or null

  char* out;
  // For stock's backward, or null: the sum of the weights, and the labels with each bad one ignored.
  char* total_weight;
  char* sanitized;
};

}  // namespace safeops
