"""The global batch and its outputs, joined from every rank's microbatches. A tensor travels only if it is read."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec.specs._batch import PaddedFields, is_dense, leaves, map_leaves
from loaderspec.trainer._scope.deferred import Deferred, Unreadable
from loaderspec.trainer._scope.layout import Kind, Layout, Path, are_alike, fields_of, with_fields

# What is not a tensor cannot wait until it is read, so it is sent only if it is small.
_MOST_BYTES_A_ROW = 1024
_ALIGNMENT = 16
_PLAIN = (type(None), bool, int, float, str, bytes, np.generic, np.ndarray, list, tuple, dict)
_FROM_FORWARD = (
    "Have forward return a tensor with one entry for each row, and let rows meet only in loss. A mean over tokens, "
    "such as a Hugging Face model's own loss, needs no loss_scope, and at most a count_loss_tokens(batch) method."
)


class Part(NamedTuple):
    """One of this rank's microbatches. `value` is {"batch": ..., "outputs": ...}."""

    slot: int
    rows: int
    is_filler: bool
    value: dict[str, Any]


class _Stub:
    """Stands for the `index`th tensor of a field in what ranks tell each other."""

    def __init__(self, index: int, tensor: torch.Tensor) -> None:
        self.index, self.shape, self.dtype = index, tuple(tensor.shape), tensor.dtype
        self.nbytes = tensor.nbytes


class _Piece(NamedTuple):
    """What all ranks know of one microbatch's field. `outline` is the field with stubs in place of its tensors."""

    kind: int | Kind
    outline: Any
    stubs: list[_Stub]


class _Member(NamedTuple):
    """One of the global batch's microbatches: the `place`th of that rank."""

    slot: int
    rank: int
    place: int
    rows: int
    pieces: dict[Path, _Piece]


# Where one of a member's tensors lies in a joined one: the member's number, the tensor's, and the index.
_Spot = tuple[int, int, tuple[slice, ...]]


class _UnjoinableError(Exception):
    """A field cannot be joined. The message completes the sentence "The field is read, but"."""


class Gathering:
    """Joins all ranks' microbatches into `value`. Ranks make it together, and must read its fields in one order.

    Gradients flow back to this rank's own tensors, times `scale`.
    """

    def __init__(
        self, parts: list[Part], layout: Layout, padding: PaddedFields, device: torch.device, scale: int = 1
    ) -> None:
        self._padding, self._device, self._scale, self._is_open = padding, device, scale, True
        self._own = [{path: rest for path, *rest in fields_of(part.value, part.rows, layout)} for part in parts]
        told = [
            _Member(part.slot, dist.get_global_rank(), place, part.rows, _pieces_of(fields, part.rows))
            for place, (part, fields) in enumerate(zip(parts, self._own))
            if not part.is_filler
        ]
        self._by_rank: list[list[_Member]] = dist.all_gather_object(told)
        # Under tensor parallelism several ranks have each microbatch. A rank takes its own.
        by_slot = {member.slot: member for member in chain(*self._by_rank, told)}
        self._members = [by_slot[slot] for slot in sorted(by_slot)]
        self.microbatch_count = len(self._members)
        self._fetched: dict[Path, list[list[torch.Tensor]]] = {}
        self.value = with_fields(parts[0].value, {path: self._joined(path) for path in self._own[0]})

    @property
    def own_span(self) -> range:
        """The indices of this rank's microbatches in the global batch, if they are consecutive."""
        own = [at for at, member in enumerate(self._members) if member.rank == dist.get_global_rank()]
        return range(own[0], own[-1] + 1) if own else range(0)

    def close(self) -> None:
        """Refuses all later fetches, since from now on ranks may act differently."""
        self._is_open, self._fetched = False, {}

    def _joined(self, path: Path) -> Any:
        try:
            return self._join(path)
        except _UnjoinableError as error:
            return Unreadable(f"{_name_of(path)} is read, but {error}")

    def _join(self, path: Path) -> Any:
        if isinstance(own := self._own[0][path][1], Unreadable):
            return own
        if not all(path in member.pieces for member in self._members):
            raise _UnjoinableError(
                f"some microbatches lack it, or it cannot be sent: it is not a dense tensor, nor plain data of at most "
                f"{_MOST_BYTES_A_ROW} bytes a row. Make it a tensor."
            )
        pieces = [member.pieces[path] for member in self._members]
        kind, first = pieces[0].kind, pieces[0].outline
        if kind is Kind.MIXED or any(piece.kind != kind for piece in pieces):
            raise _UnjoinableError(
                f"it has no one axis of rows along which microbatches could be joined. {_FROM_FORWARD}"
            )
        if kind is Kind.LIST:
            items = (self._with_tensors(path, at, piece.outline) for at, piece in enumerate(pieces))
            return type(first)(chain(*items))
        if kind is Kind.SHARED:
            return self._shared(path, pieces)
        if kind is Kind.OFFSETS:
            return self._offsets(path, pieces)
        axis = 0 if kind is Kind.VALUES else kind
        assert isinstance(axis, int)
        if isinstance(first, np.ndarray):
            with suppress(ValueError):
                return np.concatenate([piece.outline for piece in pieces], axis)
        return self._stacked(path, [piece.outline for piece in pieces], axis, has_rows=kind is not Kind.VALUES)

    def _with_tensors(self, path: Path, at: int, outline: Any) -> Any:
        """Returns one microbatch's field, with deferred tensors in place of its stubs."""

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, _Stub):
                return leaf
            spots: list[_Spot] = [(at, leaf.index, ())]
            return self._linked(path, partial(self._assemble, path, leaf, spots), leaf, spots, is_an_item=True)

        return map_leaves(filled, outline)

    def _shared(self, path: Path, pieces: list[_Piece]) -> Any:
        """Returns a field that all microbatches have alike. Its gradient flows through the first one's alone."""
        first, fault = pieces[0].outline, f"it differs between microbatches without having their rows. {_FROM_FORWARD}"
        if len({pickle.dumps(piece.outline) for piece in pieces}) > 1:
            raise _UnjoinableError(fault)
        if not isinstance(first, _Stub):
            return self._own[0][path][1]

        def checked() -> torch.Tensor:
            [value], *others = self._tensors_of(path)
            if not all(are_alike(value, other) for [other] in others):
                Unreadable(f"{_name_of(path)} is read, but {fault}").fetch()
            return value.clone()

        return self._linked(path, checked, first, [(0, 0, ())])

    def _offsets(self, path: Path, pieces: list[_Piece]) -> torch.Tensor:
        def joined() -> torch.Tensor:
            lengths = torch.cat([offsets.diff() for [offsets] in self._tensors_of(path)])
            return torch.nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))

        rows = sum(member.rows for member in self._members)
        return Deferred(joined, [rows + 1], pieces[0].outline.dtype, self._device)

    def _stacked(self, path: Path, stubs: list[Any], axis: int, has_rows: bool) -> torch.Tensor:
        if len({(type(stub), len(getattr(stub, "shape", ())), getattr(stub, "dtype", None)) for stub in stubs}) > 1:
            raise _UnjoinableError("its type or its number of axes differs between microbatches. Make them alike.")
        lengths = [stub.shape[axis] for stub in stubs]
        if has_rows and lengths != [member.rows for member in self._members]:
            raise _UnjoinableError(f"its axis {axis} does not always count the rows. {_FROM_FORWARD}")
        shape = [max(sizes) for sizes in zip(*(stub.shape for stub in stubs))]
        is_padded = len({stub.shape[:axis] + stub.shape[axis + 1 :] for stub in stubs}) > 1
        pad, is_left = self._padding_of(path) if is_padded or not isinstance(stubs[0], _Stub) else (None, False)
        spots: list[_Spot] = []
        for at, (stub, stop) in enumerate(zip(stubs, accumulate(lengths))):
            index = [slice(most - size, most) if is_left else slice(size) for size, most in zip(stub.shape, shape)]
            index[axis] = slice(stop - lengths[at], stop)
            spots.append((at, 0, tuple(index)))
        shape[axis] = sum(lengths)
        like = torch.empty(shape, dtype=stubs[0].dtype, device="meta")
        return self._linked(path, partial(self._assemble, path, like, spots, pad), like, spots)

    def _padding_of(self, path: Path) -> tuple[float, bool]:
        """Returns a field's pad value, and whether it goes on the left. Outputs get zeros on the batch's side."""
        name, sides = ".".join(map(str, path[1:])), {group.left for group in self._padding.groups}
        if path[0] == "batch" and name in self._padding.pad_values:
            return self._padding.pad_values[name], self._padding.is_left(name)
        if path[0] == "outputs" and len(sides) == 1:
            return 0, sides.pop()
        raise _UnjoinableError(
            "its size differs between microbatches, and how it is padded is not known. Give the dataset pad_values, "
            "or pad to a fixed size."
        )

    def _assemble(self, path: Path, like: Any, spots: list[_Spot], pad: float | None = None) -> torch.Tensor:
        """Fetches a field's tensors, and lays them at their `spots` in one with the shape and the dtype of `like`."""
        tensors, whole = self._tensors_of(path), torch.empty(like.shape, dtype=like.dtype, device=self._device)
        if pad is not None:
            whole.fill_(pad)
        for at, index, spot in spots:
            whole[spot] = tensors[at][index]
        return whole

    def _linked(
        self, path: Path, make: Callable[[], torch.Tensor], like: Any, spots: list[_Spot], is_an_item: bool = False
    ) -> torch.Tensor:
        """Returns a deferred tensor whose gradient flows back to this rank's own tensors at their `spots`.

        Those without a spot get zeros, since under FSDP all ranks must run the same backward passes.
        """
        rank = dist.get_global_rank()
        placed = {(self._members[at].place, index): spot for at, index, spot in spots if self._members[at].rank == rank}
        real = {member.place for member in self._members if member.rank == rank} if is_an_item else ()
        links = [
            (tensor, placed.get((place, index)))
            for place, fields in enumerate(self._own)
            for index, tensor in enumerate(_tensors_in(fields[path][1]) if path in fields else ())
            if tensor.requires_grad and ((place, index) in placed or place not in real)
        ]
        if not links:
            return Deferred(make, like.shape, like.dtype, self._device)
        tensors, own_spots = zip(*links)

        def link(result: Callable[[], torch.Tensor]) -> torch.Tensor:
            with torch.enable_grad():
                return _Link.apply(result, own_spots, self._scale, *tensors)

        # A custom autograd Function is given the deferred tensor itself, so that is linked too.
        return link(lambda: Deferred(partial(link, make), like.shape, like.dtype, self._device))

    def _tensors_of(self, path: Path) -> list[list[torch.Tensor]]:
        """Returns every microbatch's tensors in that field. The first call for a field is a collective."""
        if not self._is_open:
            raise DataError(
                f'With loss_scope="batch", {_name_of(path)} is gathered only if loss reads it, and it was first read '
                "afterwards. Read it in loss."
            )
        if path not in self._fetched:
            found = self._exchanged(path) if dist.get_world_size() > 1 else {}
            for member in self._by_rank[dist.get_global_rank()]:
                own = _tensors_in(self._own[member.place][path][1])
                found[member.rank, member.place] = [tensor.detach().to(self._device) for tensor in own]
            self._fetched[path] = [found[member.rank, member.place] for member in self._members]
        return self._fetched[path]

    def _exchanged(self, path: Path) -> dict[tuple[int, int], list[torch.Tensor]]:
        """Returns all ranks' tensors in that field, by rank and place. Each rank's travel as one message of bytes."""

        def slots(members: list[_Member]) -> Iterator[tuple[_Member, _Stub, int]]:
            stubs = [(member, stub) for member in members for stub in member.pieces[path].stubs]
            starts = accumulate((stub.nbytes + -stub.nbytes % _ALIGNMENT for _, stub in stubs), initial=0)
            return ((member, stub, start) for (member, stub), start in zip(stubs, starts))

        def view(message: torch.Tensor, stub: _Stub, start: int) -> torch.Tensor:
            return message[start : start + stub.nbytes].view(stub.dtype).view(stub.shape)

        size = max((start + stub.nbytes for each in self._by_rank for _, stub, start in slots(each)), default=0)
        sent = torch.zeros(size + _ALIGNMENT - size % _ALIGNMENT, dtype=torch.uint8, device=self._device)
        for member, stub, start in slots(self._by_rank[dist.get_global_rank()]):
            view(sent, stub, start).copy_(_tensors_in(self._own[member.place][path][1])[stub.index].detach())
        found: dict[tuple[int, int], list[torch.Tensor]] = {}
        for members, message in zip(self._by_rank, dist.all_gather(sent)):
            found |= {(member.rank, member.place): [] for member in members}
            for member, stub, start in slots(members):
                found[member.rank, member.place].append(view(message, stub, start))
        return found


class _Link(torch.autograd.Function):
    """Makes a joined tensor the result of this rank's own, each of which gets the gradient of its spot."""

    @staticmethod
    def forward(context: Any, result: Callable[[], torch.Tensor], spots: Any, scale: int, *own: torch.Tensor) -> Any:
        context.spots, context.scale, context.shapes = spots, scale, [tensor.shape for tensor in own]
        return result()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        own = (
            gradient.new_zeros(shape) if spot is None else (gradient[spot] * context.scale).contiguous()
            for spot, shape in zip(context.spots, context.shapes)
        )
        return None, None, None, *own


def _tensors_in(field: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(field) if is_dense(leaf)]


def _pieces_of(fields: dict[Path, list[Any]], rows: int) -> dict[Path, _Piece]:
    """Outlines the fields that can be sent. An object among the outputs cannot: it may hide trained tensors."""
    pieces = {}
    for path, (kind, field) in fields.items():
        stubs: list[_Stub] = []

        def outlined(leaf: Any, stubs: list[_Stub] = stubs) -> Any:
            if not is_dense(leaf):
                return leaf
            stubs.append(_Stub(len(stubs), leaf))
            return stubs[-1]

        if isinstance(field, Unreadable):
            continue
        piece = _Piece(kind, map_leaves(outlined, field), stubs)
        if is_dense(field) or _can_be_sent(piece, rows, takes_objects=path[0] == "batch"):
            pieces[path] = piece
    return pieces


def _can_be_sent(piece: _Piece, rows: int, takes_objects: bool) -> bool:
    others = [leaf for _, leaf in leaves(piece.outline) if not isinstance(leaf, _Stub)]
    if any(torch.is_tensor(leaf) or not (takes_objects or isinstance(leaf, _PLAIN)) for leaf in others):
        return False
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        return len(pickle.dumps(piece.outline)) <= _MOST_BYTES_A_ROW * (rows + len(piece.stubs))
    return False


def _name_of(path: Path) -> str:
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])
