"""embedding on DTensors: each rank looks up in its own part of the table, and checks ids against the whole."""

from __future__ import annotations

import json
import operator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from safeops import _torch_internals
from safeops._faults.indexing import Indexing
from safeops._faults.settings import CheckConfig
from safeops._ops.arguments import options_and_call_site

_REPLICATED, _BY_ROWS, _BY_COLUMNS = Replicate(), Shard(0), Shard(1)


def embedding(
    ids: Tensor,
    table: Tensor,
    padding_idx: int | None,
    max_norm: float | None,
    by_frequency: bool,
    sparse: bool,
    on_fault: str | None,
    finite: str | None,
) -> Tensor:
    if not (isinstance(ids, DTensor) and isinstance(table, DTensor) and ids.device_mesh == table.device_mesh):
        raise RuntimeError(
            "embedding(): if 'input' or 'weight' is a DTensor, both must be, on one device mesh, but they are "
            f"{type(ids).__name__} and {type(table).__name__}"
        )
    _require_supported(ids, table, max_norm, by_frequency, sparse)
    mesh = table.device_mesh
    # Each part of a table needs all of the ids.
    pairs = zip(table.placements, ids.placements, strict=True)
    wanted = [
        of_ids if of_table == _REPLICATED and type(of_ids) is Shard else _REPLICATED for of_table, of_ids in pairs
    ]
    ids = ids.redistribute(placements=wanted)
    layouts = [_layout(*pair, ids.dim()) for pair in zip(table.placements, wanted, strict=True)]
    local_ids, local_table = ids.to_local(), table.to_local(grad_placements=[gradient for _, gradient in layouts])

    # A fault's position is in this rank's part, and its argument says so.
    ids_name: str | None = _local_name("input", ids)
    options = options_and_call_site(on_fault, finite)
    padding_row = -1 if padding_idx is None else _padding_row(padding_idx, table.shape[0])
    if _BY_ROWS in table.placements:
        first_row, spec = _first_row(table), _spec(ids_name, None, *options)
        local_ids = torch.ops.safeops.sanitize.default(local_ids, table.shape[0], False, spec) - first_row
        padding_row = padding_row - first_row if 0 <= padding_row - first_row < len(local_table) else -1
        ids_name = None  # another rank's id reads zeros, so the parts sum to the result
    spec = _spec(ids_name, _local_name("weight", table), *options)
    rows = torch.ops.safeops.embedding.default(local_table, local_ids, padding_row, by_frequency, False, spec)
    whole = rows.new_empty((*ids.shape, table.shape[1]), device="meta")
    return DTensor.from_local(rows, mesh, [output for output, _ in layouts], shape=whole.shape, stride=whole.stride())


@_torch_internals.constant_when_traced
def _spec(
    ids_name: str | None, table_name: str | None, on_fault: str | None, finite: str | None, call_site: str | None
) -> str:
    check = CheckConfig("embedding", ids_name, table_name, on_fault, finite)._asdict()
    return json.dumps(
        [Indexing(0, 0)._asdict(), {**check, "phase": "forward", "place": json.loads(call_site or "null")}]
    )


def _padding_row(padding_idx: int, rows: int) -> int:
    if padding_idx != 0 and not -rows <= padding_idx < rows:
        raise AssertionError(f"Padding_idx must be within num_embeddings, but is {padding_idx} for {rows} rows")
    return operator.index(padding_idx + rows if padding_idx < 0 else padding_idx)


def _require_supported(ids: DTensor, table: DTensor, max_norm: float | None, by_frequency: bool, sparse: bool) -> None:
    if table.dim() != 2:
        raise RuntimeError(f"embedding(): 'weight' must be 2-D, but has shape {list(table.shape)}")
    if ids.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"embedding(): Expected dtype int32 or int64 for input, but got {ids.dtype}")
    if any(type(placement) not in (Replicate, Shard) for placement in table.placements):
        reason = f"it is placed as {table.placements}, and only Replicate and Shard keep whole values in order"
    elif max_norm is not None:
        reason = "max_norm rewrites rows, which the ranks would not do alike"
    elif sparse:
        reason = "its gradient cannot be sparse"
    elif by_frequency and any(placement != _REPLICATED for placement in ids.placements):
        reason = "scale_grad_by_freq counts all of the ids, and 'input' is sharded"
    else:
        return
    raise NotImplementedError(f"embedding(): 'weight' is a DTensor, and {reason}")


def _layout(table: Placement, ids: Placement, last_dim: int) -> tuple[Placement, Placement]:
    """Along one dimension of the mesh, the placements of the output and of the table's gradient."""
    if table == _BY_ROWS:
        return Partial(), table
    if table == _BY_COLUMNS:
        return Shard(last_dim), table
    return ids, table if ids == _REPLICATED else Partial()


def _first_row(table: DTensor) -> int:
    """Shards are cut as torch.chunk cuts, along one dimension of the mesh after another."""
    first, rows = 0, table.shape[0]
    for dim, placement in enumerate(table.placements):
        if placement == _BY_ROWS:
            chunk = -(-rows // table.device_mesh.size(dim))
            skipped = min(rows, chunk * table.device_mesh.get_local_rank(dim))
            first, rows = first + skipped, min(chunk, rows - skipped)
    return first


def _local_name(name: str, tensor: DTensor) -> str:
    return name if all(placement == _REPLICATED for placement in tensor.placements) else f"{name}.to_local()"
