"""Each argument rule gives its own message. Without it, a later check would refuse less clearly, or none would."""

import re

import pytest
import torch

import safeops
from safeops import torch_scatter

# A call; the error; how its message goes on after the op's name. x is 3 x 4, i is 2 x 2, v is 2, and p is a pointer
# into x's rows. `ops` holds the ops that only the guard calls.
REFUSALS = """
m.gather(x, 0, v); RuntimeError; Index tensor must have the same number of dimensions as input
m.gather(x, 0, i.short()); RuntimeError; Expected dtype int32 or int64 for index
m.gather(x, 0, Z(1, 5).long()); RuntimeError; Size does not match at dimension 1
m.gather(x, 0, i, out=Z(2, 2).double()); RuntimeError; Expected out tensor to have dtype
m.gather(x, 0, i, out=Z(2, 2).requires_grad_()); RuntimeError; functions with out=
m.gather(x, 0, i, out=x[0]); RuntimeError; unsupported operation: some elements
m.gather(x, 0, i, out=x.view(-1)[:4].view(2, 2)); RuntimeError; unsupported operation: some elements
m.index_select(x, 0, v.short()); RuntimeError; Expected dtype int32 or int64 for index
m.index_select(T(1.0), 0, v * 0); RuntimeError; Index to scalar can have only 1 value
m.take_along_dim(x, i.int()); RuntimeError; dtype of indices
m.take_along_dim(x, v, 1); RuntimeError; input and indices should have the same number of dimensions
m.take_along_dim(x, i, 1); RuntimeError; input [3, 4] and indices [2, 2] do not broadcast
m.scatter(x, 0, i, x.double()); RuntimeError; Expected self.dtype to be equal to src.dtype
m.scatter_(y := x[:, ::2], 0, i, y); RuntimeError; unsupported operation: some elements
m.scatter_add(x, 0, i, Z(2, 2).requires_grad_(), out=Z(3, 4)); RuntimeError; functions with out=
m.scatter_reduce(x.bool(), 0, i, x.bool(), "mean"); NotImplementedError; mean is not implemented
m.index_add(x, 0, v, Z(2, 4).double()); RuntimeError; self (torch.float32) and source (torch.float64)
m.index_add(x, 0, v, Z(2, 3)); RuntimeError; source tensor shape must match
m.index_add(Z(3), 0, v[:1], T(1.0)); RuntimeError; source tensor shape must match
m.index_add(x, 0, v, Z(3, 4)); RuntimeError; Number of indices (2)
m.index_copy(x, 0, v, Z(2, 3)); RuntimeError; Source/destination tensor must have same slice shapes
m.index_fill(x, 0, v, Z(1)); RuntimeError; only supports a 0-dimensional value tensor
m.index_fill(x, 0, v, T(1j)); RuntimeError; Converting complex Scalar
m.index_fill_(k := Z(3).long(), 0, k[:1], T(1.0, requires_grad=True)); RuntimeError; unsupported operation: some
m.index_put(x, (v,), Z(3)); RuntimeError; shape mismatch: value tensor
m.index_put(x, (v,), Z(4).double()); RuntimeError; requires the source and destination dtypes match
m.index_put(x, (T(True), v), Z(4)); IndexError; needs an index, and a mask with no dimensions
m.index_put(x, (v, T([0, 1, 2])), T(1.0)); IndexError; shape mismatch: indexing tensors
m.index_put(x, (v, v, v), T(1.0)); IndexError; too many indices
m.index_put_(x[:1].expand(3, 4), (x > 5,), T(1.0)); RuntimeError; unsupported operation: more than one element
m.index_put_(i, (i[0] * 0, i[1]), T(1)); RuntimeError; unsupported operation: some elements
m.index_put_(x, (v,), x[0]); RuntimeError; unsupported operation: some elements
m.one_hot(v[:0]); RuntimeError; Can not infer total number of classes
m.one_hot(v, -2); RuntimeError; num_classes must be positive
m.embedding(v, x[0]); RuntimeError; 'weight' must be 2-D
m.embedding(v.short(), x); RuntimeError; Expected dtype int32 or int64 for input
m.embedding_bag(i, x[0]); ValueError; weight has to be a 2D Tensor
m.embedding_bag(i, x, mode="median"); ValueError; mode has to be one of
m.embedding_bag(i, x.long()); RuntimeError; weight must be floating point
m.embedding_bag(i, x.to(torch.float8_e5m2)); RuntimeError; weight must be floating point
m.embedding_bag(i, x, mode="sum", per_sample_weights=i.double()); RuntimeError; per_sample_weights is torch.float64
m.embedding_bag(i[None], x, v); ValueError; input has to be 1D or 2D
m.embedding_bag(v, x); ValueError; offsets has to be a 1D Tensor
m.embedding_bag(v, x, i); ValueError; offsets has to be a 1D Tensor
m.embedding_bag(v, x, v[:0], include_last_offset=True); RuntimeError; with include_last_offset
m.embedding_bag(v.float(), x, v); RuntimeError; Expected int32 or int64 input and offsets
m.check_range(x, 0, 5); TypeError; expected integers that fit int64
m.check_range(v.to(torch.uint64), 0, 5); TypeError; expected integers that fit int64
m.check_range(v, 5, 0); ValueError; expected low <= high
m.check_range(v, -2**62, 2**62); ValueError; expected low <= high, less than 2**63 apart
g.scatter(x, p, 0, reduce="median"); ValueError; reduce must be
g.scatter_sum(T(1.0), v); IndexError; src must have at least one dimension
g.scatter_sum(x, p.short(), 0); RuntimeError; Expected dtype int32 or int64 for index
g.scatter_sum(x, v, 0); RuntimeError; index [2] does not broadcast
g.scatter_sum(x, p, 0, Z(4, 5)); RuntimeError; out must match src
g.scatter_sum(x, p, 0, Z(4, 4).double()); RuntimeError; out must match src
g.scatter_sum(x, p, 0, dim_size=-1); RuntimeError; dim_size gives a negative dimension
g.scatter_softmax(x.long(), p, 0); ValueError; needs floating point data
g.scatter_log_softmax(x.long(), p, 0); ValueError; needs floating point data
g.scatter_logsumexp(x.long(), p, 0); ValueError; needs floating point data
g.segment_coo(x[0], i); IndexError; index must have from 1 to 1 dimensions
g.gather_coo(x, v.short()); RuntimeError; Expected dtype int32 or int64 for index
g.gather_coo(x, v[0]); RuntimeError; index [] must match the first dimensions
g.gather_coo(x, Z(3, 4, 1).long()); RuntimeError; index [3, 4, 1] must match the first dimensions
g.gather_csr(x[:2], p, Z(3, 5)); RuntimeError; out must be torch.float32 [3, 4]
g.gather_coo(x, i); RuntimeError; index [2, 2] must match the first dimensions
g.gather_coo(x, v, Z(3, 4)); RuntimeError; out must have shape [2, 4]
g.segment_coo(x, v[0]); IndexError; index must have from 1 to 2 dimensions
g.segment_coo(x, p, reduce="mul"); ValueError; reduce must be sum, add, mean, min or max
g.segment_csr(x, p, reduce="mul"); ValueError; reduce must be sum, add, mean, min or max
g.segment_csr(x, p.short()); RuntimeError; Expected dtype int32 or int64 for indptr
g.segment_csr(x, i); RuntimeError; indptr [2, 2] must broadcast
g.segment_csr(x, p, Z(1, 2, 4)); RuntimeError; out must be torch.float32 [2, 4]
g.segment_csr(x, p, Z(1, 4).expand(2, 4)); RuntimeError; unsupported operation: more than one element
g.gather_csr(x, p); RuntimeError; indptr [3] must have one more entry
ops.take(x, v.int()); RuntimeError; Expected a long tensor for index
ops.index_fill(x, 0, v, None, None); TypeError; argument 'value' must be Number
ops.index_reduce(x, 0, v, x[:2], "sum", True); RuntimeError; Expected reduce to be one of
ops.index_reduce(x, 0, i, Z(4, 4), "prod", True); IndexError; Index is supposed to be a vector
ops.index_reduce(x, 0, v, x, "prod", True); RuntimeError; source must have shape [2, 4]
ops.index(x, [], 0); IndexError; needs an index
ops.put(x, v, v, False); RuntimeError; expected self and source to have the same dtype
""".strip().splitlines()

# A call, and the name of the argument in S(), which makes it sparse.
SPARSE = """
m.gather(S(x), 0, i); input
m.gather(x, 0, i, out=S(Z(2, 2))); out
m.index_select(x, 0, S(v)); index
m.take_along_dim(x, S(i)); indices
m.scatter(x, 0, i, S(x)); src
m.scatter(S(x), 0, i, 2.0, reduce="add"); input
m.index_add(x, 0, v, S(x[:2])); source
m.index_fill(x, 0, S(v), 1); index
m.index_put(S(x), (), T(1.0)); input
ops.index(S(x), [], 0); input
m.index_put(x, (S(v),), T(1.0)); indices
m.one_hot(S(v), 3); input
m.embedding(v, S(x)); weight
m.embedding_bag(v, x, S(v)); offsets
m.nll_loss(x, S(p)); target
m.check_range(S(v), 0, 3); t
g.scatter_sum(S(x), p, 0); src
g.gather_coo(x, S(v)); index
g.segment_csr(x, S(p)); indptr
ops.take(x, S(v)); index
""".strip().splitlines()


def evaluate(call, device):
    with torch.device(device):
        names = {"x": torch.arange(12.0).view(3, 4), "i": torch.tensor([[0, 1], [2, 0]]), "v": torch.tensor([0, 2])}
        names |= {"p": torch.tensor([0, 1, 3]), "T": torch.tensor, "Z": torch.zeros, "S": torch.Tensor.to_sparse}
        return eval(call, names | {"torch": torch, "m": safeops, "g": torch_scatter, "ops": torch.ops.safeops})


@pytest.mark.parametrize("row", REFUSALS)
def test_the_message_names_the_op_and_the_rule(row, device):
    call, error, text = row.split("; ")
    op = re.match(r"\w+\.(\w+)", call)[1]
    with pytest.raises(eval(error), match=rf"^{op.rstrip('_')}_?\(\): {re.escape(text)}"):
        evaluate(call, device)


@pytest.mark.parametrize("row", SPARSE)
def test_a_sparse_argument_is_named(row, device):
    call, name = row.split("; ")
    with pytest.raises(NotImplementedError, match=f"takes dense tensors, but '{name}' has layout torch.sparse_coo"):
        evaluate(call, device)


def test_an_out_that_shares_memory_with_the_index_is_refused_before_it_is_resized(device):
    index = torch.zeros(2, dtype=torch.long, device=device)
    with pytest.raises(RuntimeError, match="single memory location"):
        safeops.index_select(index.new_ones(3, 4), 0, index, out=index)
    assert index.shape == (2,)


def test_a_sparse_gradient_is_not_scaled_by_frequency(device):
    table, ids = torch.ones(3, 2, device=device, requires_grad=True), torch.tensor([1, 1], device=device)
    loss = safeops.embedding(ids, table, scale_grad_by_freq=True, sparse=True).sum()
    with pytest.raises(RuntimeError, match="scale_grad_by_freq not supported with sparse gradients"):
        loss.backward()


def test_complex_numbers_have_no_maximum(device):
    with pytest.raises(TypeError, match="complex64 has no order"):
        evaluate("g.scatter_max(x.cfloat(), p, 0)", device)


def test_no_output_is_large_enough_for_the_largest_index(device):
    with pytest.raises(RuntimeError, match="no tensor is large enough"):
        torch_scatter.scatter_sum(torch.ones(1, device=device), torch.tensor([2**63 - 1], device=device))
