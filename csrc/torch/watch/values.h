// Note [Where a NaN was born]
//
// Each floating result of an op gets a census, and becomes a Value. Once its census and those of its inputs are known,
// each kind of non-finite number in it either has the Birth of an input's or gets a new one, and the inputs are
// dropped. So a Value holds no tensor and no history, however far its NaN has come.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/census.h"
#include "runtime/text.h"

namespace safeops::watch {

using at::Tensor;

inline NonFinite kind_of(double number) { return number > 0 ? kPlusInfinity : number < 0 ? kMinusInfinity : kNan; }

// An autograd node. Sequence numbers count on each thread.
struct NodeId {
  uint64_t thread, sequence;
};

struct WatchedCall {
  enum Kind {
    kOp,
    kFunction,    // a torch.autograd.Function
    kUnwritten,   // it allocates and does not fill, so a kernel that we cannot see may be the writer
    kCollective,  // its result may hold other ranks' values
  };

  Text op;
  Kind kind = kOp;
  Text location{};               // as safeops/_watch/locations.py writes it. Empty with no Python on the stack
  std::optional<NodeId> node{};  // in backward
  std::string node_name{};
  at::DimVector input_shape{};
  uint8_t constants = 0;  // a bit for each kind of non-finite number among its scalar arguments
  uint64_t sequence_number = 0;
};
using WatchedCallPtr = std::shared_ptr<const WatchedCall>;

// Where a tensor's elements lie. It does not keep them.
struct Region {
  explicit Region(const Tensor& tensor);

  bool overlaps(const Region& other) const { return begin < other.end && other.begin < end; }
  bool covers(const Region& other) const { return is_dense && begin <= other.begin && other.end <= end; }

  c10::StorageImpl* storage;
  int64_t begin, end;  // in bytes
  bool is_dense;
};

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

struct Description {
  explicit Description(const Tensor& tensor);

  at::DimVector shape;
  at::ScalarType dtype;
  c10::Device device;
  bool is_contiguous;
  Region region;
  WeakStorage storage;  // or its address could come to be another's
};

struct Birth {
  WatchedCallPtr call;  // if `is_foreign`, the first to read it, or null
  bool is_foreign;      // no op that we saw made it
  NonFinite kind;
  Description tensor;
  int64_t count, position;
  std::vector<std::optional<double>> operands{};  // of an element-wise op. One that it wrote over is not known
  std::shared_ptr<const Birth> infinity{};        // which this NaN was made from
  WatchedCallPtr forward{};                       // whose backward this is
  bool is_second_derivative = false;

  bool is_constant() const { return !is_foreign && call->constants >> kind & 1; }
};
using BirthPtr = std::shared_ptr<const Birth>;

struct Value;
using ValuePtr = std::shared_ptr<Value>;  // null for a tensor that is known to be finite

struct Operand {
  enum Source { kSampled, kConstant, kUnknown };

  Source source;
  size_t position;  // among the op's arguments
  int slot = 0;     // in the census
  double constant = 0;
  ValuePtr value{};
};

struct Value {
  enum Kind {
    kResult,
    kLook,    // at memory that its inputs wrote, newest first, or else nobody that we saw
    kUnread,  // with no census: it may hold whatever its inputs do, and anything else
  };

  Value(Kind its_kind, const Tensor& of) : kind(its_kind), tensor(of) {}

  // Its census is there, and its inputs are resolved.
  void resolve();
  bool is_clean() const { return is_resolved && kind != kUnread && census.is_clean(); }

  Kind kind;
  Description tensor;
  WatchedCallPtr call;
  c10::SmallVector<ValuePtr, 3> inputs;
  c10::SmallVector<Operand, kMostOperands> operands;
  int device = 0, slot = -1;  // of a census in flight
  std::atomic<bool> is_resolved = false;
  Census census{};
  BirthPtr births[kNonFiniteKinds];
  BirthPtr rival;           // of other NaNs that it may hold
  BirthPtr infinity_given;  // to a kUnread value
};

}  // namespace safeops::watch
