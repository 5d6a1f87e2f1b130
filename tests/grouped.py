"""torch-scatter's functions along dimension 0, written with stock ops. The slow tests use the real package."""

import torch

NAMES = ["scatter", "scatter_sum", "scatter_add", "scatter_mul", "scatter_mean", "scatter_min", "scatter_max"]
NAMES += ["scatter_softmax", "scatter_log_softmax", "scatter_logsumexp", "scatter_std"]


def _masked(src, index, dim_size, fill):
    """(group, element, column), with `fill` where the element is not in the group; and the groups' sizes."""
    is_member = (index == torch.arange(dim_size, device=index.device)[:, None])[..., None]
    return torch.where(is_member, src, fill), is_member.sum(1)


def scatter_sum(src, index, dim, dim_size):
    return _masked(src, index, dim_size, 0)[0].sum(1)


scatter = scatter_add = scatter_sum


def scatter_mul(src, index, dim, dim_size):
    members = _masked(src, index, dim_size, 1)[0].unbind(1)
    return members[0] * members[1] * members[2] * members[3]


def scatter_mean(src, index, dim, dim_size):
    members, sizes = _masked(src, index, dim_size, 0)
    return members.sum(1) / sizes.clamp(min=1)


def scatter_max(src, index, dim, dim_size):
    members, sizes = _masked(src, index, dim_size, -1e4)
    return members.max(1).values * (sizes > 0)


def scatter_min(src, index, dim, dim_size):
    return -scatter_max(-src, index, dim, dim_size)


def scatter_logsumexp(src, index, dim, dim_size):
    members, sizes = _masked(src, index, dim_size, -1e4)
    return members.logsumexp(1) * (sizes > 0)


def scatter_log_softmax(src, index, dim, dim_size):
    return src - scatter_logsumexp(src, index, dim, dim_size)[index]


def scatter_softmax(src, index, dim, dim_size):
    return scatter_log_softmax(src, index, dim, dim_size).exp()


def scatter_std(src, index, dim, dim_size):
    members, sizes = _masked((src - scatter_mean(src, index, dim, dim_size)[index]).square(), index, dim_size, 0)
    variances = members.sum(1) / ((sizes - 1).clamp(min=1).double() + 1e-6)
    return (variances.masked_fill(sizes == 0, 1).sqrt() * (sizes > 0)).to(src.dtype)
