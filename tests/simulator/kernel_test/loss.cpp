// The negative log-likelihood.
#include "core/loss.h"

#include "harness.h"

namespace kernel_test {
namespace {

struct Scores {
  int64_t samples, classes, places;
};

void compare_loss(Dtype dtype, Scores shape, Loss::Kind kind, Plant plant, bool ignores_all = false) {
  const auto [samples, classes, places] = shape;
  const int64_t count = samples * places, ignored = below(2) ? 1 : -100;
  const bool is_weighted = below(2), has_backward = below(2);
  Numbers scores = whole_numbers(count * classes, -4, 0);
  const Numbers weights = whole_numbers(classes, 1, is_weighted ? 3 : 1);
  Indices labels(count);
  for (int64_t& label : labels) label = ignores_all || below(5) == 0 ? ignored : below(classes);
  if (!ignores_all) labels.back() = classes - 1;
  if (plant == Plant::kIndices) plant_bad_indices(labels, classes, Dtype::kInt64);
  if (plant == Plant::kValues) scores.back() = -INFINITY;

  const DeviceTensor device_scores(dtype, scores, {samples, classes, places}),
      device_weights(dtype, weights, {classes});
  const DeviceTensor device_labels(Dtype::kInt64, labels, {count}), sanitized(Dtype::kInt64, {count});
  const DeviceTensor out(dtype, {kind == Loss::kEach ? count : 1}), total_weight(dtype, {1});
  const int size = out.element_size();
  Loss loss{};
  loss.kind = kind;
  loss.count = count;
  loss.places = places;
  loss.by_places = Divider::by(places);
  loss.labels = device_labels.data();
  loss.rule = {classes, ignored, true};
  loss.reports = true;
  loss.finite = finite_test(dtype, Finite::kAll);
  loss.log_probabilities = device_scores.data();
  loss.sample_stride = classes * places * size;
  loss.class_stride = places * size;
  loss.place_stride = size;
  loss.weights = is_weighted ? device_weights.data() : nullptr;
  loss.out = out.data();
  loss.total_weight = has_backward ? total_weight.data() : nullptr;
  loss.sanitized = has_backward ? sanitized.data() : nullptr;
  const std::optional<Fault> fault = run_job(plan_loss(loss, dtype, size));

  Offenders offenders;
  Numbers terms(count), kept(count, ignored);
  double sum = 0, weight = 0;
  for (int64_t at = 0; at < count; ++at) {
    const int64_t label = labels[at];
    const bool is_bad = label != ignored && (label < 0 || label >= classes);
    if (is_bad) offenders.note(kBadIndex, at, label);
    if (is_bad || label == ignored) continue;
    kept[at] = label;
    sum += terms[at] = -weights[label] * scores[(at / places * classes + label) * places + at % places];
    weight += weights[label];
    if (std::isinf(terms[at])) offenders.note(kBadValue, kind == Loss::kEach ? at : 0, 0);
  }
  EXPECT(out.holds(kind == Loss::kEach ? terms : Numbers{kind == Loss::kMean ? sum / weight : sum}));
  EXPECT(!has_backward || (sanitized.holds(kept) && (kind == Loss::kEach || total_weight.holds({weight}))));
  EXPECT(offenders.any() == (plant != Plant::kNothing));
  EXPECT(offenders.match(fault));
}

}  // namespace

void test_loss() {
  // One label; part of a warp; places; a block that loops; several blocks and a second launch.
  for (const Scores& shape : {Scores{1, 3, 1}, {19, 5, 1}, {7, 4, 9}, {1100, 3, 1}, {2, 3, 4100}}) {
    for (const Dtype dtype : {Dtype::kFloat, Dtype::kBFloat16, Dtype::kDouble}) {
      for (const Loss::Kind kind : {Loss::kEach, Loss::kMean, Loss::kSum}) {
        if (shape.places > 1000 && dtype != Dtype::kFloat && kind != Loss::kMean) continue;
        for (const Plant plant : {Plant::kNothing, Plant::kIndices, Plant::kValues}) {
          begin_case("", "dtype, samples, kind, plant", dtype, shape.samples, kind, plant);
          compare_loss(dtype, shape, kind, plant);
        }
      }
    }
    begin_case("", "the mean of no labels: samples", shape.samples);
    compare_loss(Dtype::kFloat, shape, Loss::kMean, Plant::kNothing, true);
  }
}

}  // namespace kernel_test
