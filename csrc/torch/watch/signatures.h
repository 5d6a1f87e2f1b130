// What an op does with each argument, from its schema.
#pragma once

#include <ATen/record_function.h>

#include "torch/watch/values.h"

namespace safeops::watch {

struct Signature {
  enum Role {
    kRead,
    kUpdated,      // read and written
    kOverwritten,  // its old values do not matter
    kIgnored,      // only its shape or dtype does
  };

  std::string qualified_name, overload_name;
  Text op{};  // with no namespace, and no underscore for in place
  WatchedCall::Kind kind = WatchedCall::kOp;
  std::vector<Role> roles{};
  std::vector<size_t> operands{};  // of an element-wise op
  bool is_for_each = false;        // it pairs the elements of lists
  bool changes_only_metadata = false;
  bool is_view = false;
  bool is_test = false;               // a program may stop at what it says
  bool is_handing_over = false;       // of what `torch.tensor` has filled by hand
  bool is_assignment = false;         // `x[i] = 1.5` gives it the number as a tensor
  bool has_summing_backward = false;  // though it is a view
};

// Null unless the record is of a dispatcher op.
const Signature* signature_of(const at::RecordFunction& record);

}  // namespace safeops::watch
