// How faults come back from queued streams and from graphs.
#include "cuda/stream_events.cuh"
#include "tensors.h"

namespace kernel_test {
namespace {

Tensors<float> lookup(const std::vector<int64_t>& ids) {
  const int64_t count = ids.size();
  return {{4, count, 1, false},
          DeviceArray(std::vector<float>(4)),
          DeviceArray(std::vector<float>(count)),
          DeviceArray(ids)};
}

std::vector<Fault> drain(int device = 1) { return cuda::gpu().drain({device, current_stream()}); }

void test_queued_streams() {
  const auto clean = lookup({0, 1}), other_clean = lookup({2}), bad = lookup({0, 9, 9}), other_bad = lookup({-5});
  sim_hold(true);
  for (uint64_t launch = 1; launch <= 2000; ++launch) {
    const bool is_bad = launch % 500 == 0;
    (is_bad ? bad : clean).run(Action::kGather, Dtype::kFloat, false, false, {Slot::kDeferred, 7, launch}, 1);
    if (launch % 100 == 0)
      (launch == 1700 ? other_bad : other_clean)
          .run(Action::kGather, Dtype::kFloat, false, false, {Slot::kDeferred, 8, launch}, 2);
  }
  EXPECT(!other_clean.run(Action::kGather, Dtype::kFloat, false, false));  // a waiting call hears only of itself
  EXPECT(cuda::gpu().deferring_devices(true).empty());
  const std::vector<Fault> faults = drain();
  sim_hold(false);
  EXPECT(faults.size() == 2);
  EXPECT(faults[0].context == 500 && faults[0].repeats == 3 && faults[0].tally.count == 2);
  EXPECT(faults[1].context == 1700 && faults[1].repeats == 0 && faults[1].tally.first.index == -5);
  EXPECT(drain().empty());
}

void test_replays_do_not_merge() {
  auto tensors = lookup({0, 0, 0});
  sim_begin_capture(1, 3);
  tensors.run(Action::kGather, Dtype::kFloat, false, false, {Slot::kCaptured, 9, 42}, 3);
  const int graph = sim_end_capture(1, 3);
  for (int round = 0; round < 2; ++round) {
    for (const std::vector<int64_t>& ids : {std::vector<int64_t>{1, 2, 3}, {1, 2, 70}, {80, 80, 80}}) {
      tensors.index.write(ids);
      sim_replay(graph, 1, 0);
    }
    const std::vector<Fault> faults = drain();
    EXPECT(faults.size() == 1 && faults[0].context == 42 && faults[0].repeats == 1);
    EXPECT(faults[0].tally.count == 1 && faults[0].tally.first.position == 2 && faults[0].tally.highest == 70);
  }
}

void test_a_replay_during_a_drain() {
  const auto captured = lookup({70}), launched = lookup({80});
  sim_begin_capture(1, 3);
  captured.run(Action::kGather, Dtype::kFloat, false, false, {Slot::kCaptured, 3, 1}, 3);
  const int graph = sim_end_capture(1, 3);
  launched.run(Action::kGather, Dtype::kFloat, false, false, {Slot::kDeferred, 4, 2});
  sim::after_next_copy([&] { sim_replay(graph, 1, 2); });
  for (const int64_t index : {80, 70}) {
    const std::vector<Fault> faults = drain();
    EXPECT(faults.size() == 1 && faults[0].tally.first.index == index);
  }
}

// On device 0, which has no graph.
void test_a_drain_waits_for_our_launches_alone() {
  const auto clean = lookup({0}), bad = lookup({9});
  const auto defer = [](const Tensors<float>& tensors, int stream, int slot = 5) {
    tensors.run(Action::kGather, Dtype::kFloat, false, false, {Slot::kDeferred, slot, 1}, stream);
  };
  const int64_t device_waits = sim_count("cudaDeviceSynchronize");
  sim_hold(true);

  int others_done = 0;
  for (int launch = 0; launch < 10; ++launch) defer(clean, 1 + launch % 2);
  for (const int stream : {1, 3}) {
    sim::enqueue_kernel({dim3(1), dim3(32), 0, current_stream(stream), nullptr, 0}, 0, [&] { ++others_done; });
  }
  const int64_t event_waits = sim_count("cudaEventSynchronize");
  EXPECT(drain(0).empty() && drain(0).empty());
  EXPECT(others_done == 0 && sim_count("cudaEventSynchronize") == event_waits + 2);
  sim_progress();

  defer(bad, 1);
  sim::replace_stream(0, 1);
  defer(clean, 1);
  EXPECT(drain(0).size() == 1);

  sim_fail_launch_after(1);  // the scan starts, and the write does not
  try {
    bad.run(Action::kAssign, Dtype::kFloat, false, true, {Slot::kDeferred, 5, 1}, 2);
  } catch (const std::runtime_error&) {
  }
  EXPECT(drain(0).size() == 1);

  defer(bad, 1);
  sim_begin_capture(0, 1);
  EXPECT(drain(0).size() == 1);
  sim_end_capture(0, 1);

  const auto defer_on_new_streams = [&](size_t count) {
    while (count-- > 0) {
      sim::replace_stream(0, 1);
      defer(count == 0 ? bad : clean, 1);
    }
  };
  constexpr size_t kMost = cuda::StreamEvents::kMostStreams;
  for (int round = 0; round < 2; ++round) {
    defer_on_new_streams(kMost);
    EXPECT(drain(0).size() == 1 && sim_count("cudaDeviceSynchronize") == device_waits);
  }
  const int64_t events = sim_count("cudaEventCreateWithFlags");
  defer_on_new_streams(kMost + 1);
  EXPECT(drain(0).size() == 1 && sim_count("cudaEventCreateWithFlags") == events);
  EXPECT(drain(0).empty() && sim_count("cudaDeviceSynchronize") == device_waits + 1);
  sim_hold(false);
}

}  // namespace

void test_error_slots() {
  test_replays_do_not_merge();  // first, so that the error buffer opens inside a capture
  test_queued_streams();
  test_a_replay_during_a_drain();
  cudaSetDevice(0);
  test_a_drain_waits_for_our_launches_alone();
}

}  // namespace kernel_test
