"""Which rows each step has. An order holds no data, and all that it gives is a stored format."""

from loaderspec.specs._order.base import ORDER_VERSION, Order, OrderName, OrderRequest, Share, count_steps
from loaderspec.specs._order.blocks import BlockOrder, Blocks, Span, Unit
from loaderspec.specs._order.course import Course, Epochs, Owed, Start, Track
from loaderspec.specs._order.hashing import below, draw, make_key, uniform
from loaderspec.specs._order.lengths import Lengths
from loaderspec.specs._order.mixing import Mixed, MixedOrder, concatenated, mixed, order_of_track
from loaderspec.specs._order.numbering import Mark, Numbering
from loaderspec.specs._order.packing import PACKING_VERSION, plan_packs
from loaderspec.specs._order.permutation import in_chunks, lined_up, permuted_range
from loaderspec.specs._order.plan import Plan, RowWeights
from loaderspec.specs._order.quotas import Dealer, Quotas, Stage
from loaderspec.specs._order.rows import Piece, PieceRows, Rows, Stretch, group_by, part_of
from loaderspec.specs._order.seating import InTurns, spread_turns
from loaderspec.specs._order.stand_ins import StandIns
from loaderspec.specs._order.together import drawn_together
from loaderspec.specs._order.weights import with_weights
