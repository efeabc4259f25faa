"""Proving, inspecting and timing a spec, without a model. Only `loaderspec.verify` is public."""

from loaderspec.diagnostics._bench import recommended, timings
from loaderspec.diagnostics._contract import check_contract
from loaderspec.diagnostics._inspect import batch_at, brief, described_rows, image_grid, previews, spans, summary
from loaderspec.diagnostics._stages import estimate_tokens
from loaderspec.diagnostics._verify import verify
