"""Grows each kernel from its results toward its operands, by what that costs."""

from chip_worker.hardware import Chip, Gpu
from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.ir.traits import Aliasing, Kind
from chip_worker.ops import kind, traits
from pod_controller.compiler.analysis import graph, recipes
from pod_controller.compiler.analysis.recipes import Recipe
from pod_controller.compiler.analysis.relayouts import Change
from pod_controller.compiler.cost import kernels, mxu, vector, work
from pod_controller.compiler.passes import tile
from pod_controller.compiler.passes.fuse import merges
from pod_controller.compiler.passes.fuse.groups import (
    Group,
    Groups,
    Reach,
    Read,
    Readers,
    can_store,
)

_SAMPLE_RATIO = 1024
# Such an array is not stored beside one that it can be made of, as f32 logits would be beside bf16
# ones. Published runs fit only so.
_HUGE_BYTES = 4 << 30

# A GPU's matmul is a library's kernel. It can widen its operands, and do these to its result.
_EPILOGUE = ("add", "convert", "multiply")


def grow(block: Block, chip: Chip) -> Groups:
    growth = _Growth(block, chip)
    for op in reversed(block.ops):
        growth.place(op)
    for value in block.parameters:
        merges.merge_siblings(growth.groups, value)
    return growth.groups


class _Growth:
    def __init__(self, block: Block, chip: Chip) -> None:
        self.groups = Groups(block)
        self._chip = chip
        self._recipes = recipes.recipes(block, self._vector_seconds)
        self._parameters = set(block.parameters)
        self._uses = graph.use_counts(block)

    def place(self, op: Op) -> None:
        """All that read its results have been placed."""
        readers = self.groups.readers(op.results)
        if len(readers) > 1 and self._uses[op.results[0]] > 1:
            self.groups.shared.update(op.results)
        if not self._can_fuse(op, readers):
            self._stand_alone(op, readers)
        elif self._is_sample(op):
            self._take_sample(op, readers)
        elif kind(op) is Kind.VIEW:
            self._place_view(op, readers)
        elif self._is_better_inside(op, readers):
            for group, read in readers.items():
                self._join(op, group, read)
                if read.times > 1:
                    added = self._recipe(op).bytes - op.result.packed_bytes
                    group.reread_bytes += read.times * max(0, added)
        else:
            self._store(op, readers)

    def _can_fuse(self, op: Op, readers: Readers) -> bool:
        if kind(op) is Kind.VIEW:
            return all(value.space is not Space.HOST for value in op.operands + op.results)
        if kind(op) is Kind.COPY:
            return self._can_fuse_copy(op, readers)
        if kind(op) is Kind.MOVE:
            return traits(op).aliasing is Aliasing.NONE
        return kind(op) in (Kind.ELEMENTWISE, Kind.MATMUL, Kind.REDUCTION)

    def _can_fuse_copy(self, op: Op, readers: Readers) -> bool:
        """Only a matmul rearranges what it loads and stores, and never across lanes."""
        change = Change(op.get("moves", ""))
        matmuls = [group.matmul if read.times else None for group, read in readers.items()]
        if change is Change.TILES:
            return all(matmuls) or self._recipe(op).product is not None
        # Loading rows one by one keeps up only with an MXU that has little to do with each.
        is_narrow = (x and min(mxu.product_of(x)[1::2]) < self._chip.mxu_side for x in matmuls)
        return change is Change.ROWS and all(is_narrow)

    def _stand_alone(self, op: Op, readers: Readers) -> None:
        for value in op.results:
            merges.merge_siblings(self.groups, value)
        group = self.groups.add(readers, is_kernel=False)
        group.ops.append(op)
        for value in op.operands:
            self.groups.note_read(value, group, Read(Reach.VIEWS))

    def _is_sample(self, op: Op) -> bool:
        """A tiny view of a large temporary would keep all of that alive until it is read."""
        if kind(op) is not Kind.VIEW or not op.operands or op.operands[0] in self._parameters:
            return False
        whole = op.operands[0].packed_bytes
        return whole > max(self._chip.kernel_vmem_bytes, _SAMPLE_RATIO * op.result.packed_bytes)

    def _take_sample(self, op: Op, readers: Readers) -> None:
        group = self.groups.add(readers)
        group.stored.append(op.result)
        self._join(op, group, Read(Reach.VIEWS))

    def _place_view(self, op: Op, readers: Readers) -> None:
        """It costs nothing, so every kernel has its own."""
        for group, read in readers.items():
            if group.is_kernel:
                self._join(op, group, read)
        if others := {group: read for group, read in readers.items() if not group.is_kernel}:
            self._stand_alone(op, others)

    def _is_better_inside(self, op: Op, readers: Readers) -> bool:
        """Whether each of its readers should compute it, so that it is never stored."""
        if not readers or min(read.reach for read in readers.values()) is Reach.VIEWS:
            return False
        if not all(self._can_take(group, op) for group in readers):
            return False
        if kind(op) in (Kind.MATMUL, Kind.REDUCTION):
            (group, read), *others = readers.items()
            return not others and read.reach is Reach.ANY and self._has_room(group, op)
        # Under windows that overlap, as a stencil's do, work would multiply with each step back.
        if op.name != "convert" and any(read.coverage > 1.01 for read in readers.values()):
            return False
        (group, read), *others = readers.items()
        if not others and not group.matmul:
            return True
        size, has_matmul = op.result.packed_bytes, any(group.matmul for group in readers)
        if size >= _HUGE_BYTES and self._recipe(op).bytes < 1.01 * size and not has_matmul:
            return True
        return self._seconds_inside(op, readers) < self._seconds_stored(op, readers)

    def _can_take(self, group: Group, op: Op) -> bool:
        if not isinstance(self._chip, Gpu):
            return True
        if kind(op) is Kind.MATMUL:
            return all(kind(x) is Kind.VIEW or x.name in _EPILOGUE for x in group.ops)
        is_widening = op.name == "convert" and op.result.packed_bytes > op.operands[0].packed_bytes
        return not group.matmul or is_widening

    def _has_room(self, group: Group, op: Op) -> bool:
        if kind(op) is Kind.MATMUL:
            return not group.matmul
        # A sum of many scalars, such as a norm of all gradients, must not hold any of them back.
        if group.matmul or op.results[0].size == 1:
            return False
        return not group.reduced or not group.reduced.isdisjoint(self._sources(op))

    def _sources(self, reduction: Op) -> frozenset[Value]:
        operand = reduction.operands[0]
        ingredients = self._recipes.get(operand, recipes.stored(operand)).ingredients
        return frozenset([operand, *(x for x in ingredients if x.size >= operand.size)])

    def _recipe(self, op: Op) -> Recipe:
        return self._recipes[op.result]

    def _vector_seconds(self, op: Op) -> float:
        if kind(op) is not Kind.ELEMENTWISE:
            return 0
        return vector.cycles(op, self._chip) / (self._chip.clock_ghz * 1e9)

    def _reading(self, size: int) -> float:
        return work.hbm_seconds(size, 0, self._chip)

    def _seconds_inside(self, op: Op, readers: Readers) -> float:
        recipe, seconds = self._recipe(op), 0.0
        for group, read in readers.items():
            seconds += max(self._streaming(recipe.bytes, group, read), recipe.seconds)
        return seconds

    def _seconds_stored(self, op: Op, readers: Readers) -> float:
        recipe, size = self._recipe(op), op.result.packed_bytes
        if recipe.product:  # That matmul's kernel would store this in place of its own result.
            making = self._reading(
                recipe.bytes + size - 2 * min(recipe.product.packed_bytes, recipe.bytes)
            )
        elif len(readers) > 1 and size <= self._chip.on_chip_bytes and size < 2 * recipe.bytes:
            return max(self._reading(recipe.bytes), recipe.seconds)  # It may well stay on the chip.
        else:
            making = max(self._reading(recipe.bytes + size), recipe.seconds)
        host = self._host(op, readers)
        others = (self._streaming(size, x, read) for x, read in readers.items() if x not in host)
        return making + sum(others)

    def _streaming(self, size: int, group: Group, read: Read) -> float:
        """What reading an array adds to a kernel. A busy MXU hides all but the first time."""
        if read.times <= 1 or not group.matmul:
            return self._reading(size)
        busy = kernels.mxu_seconds(group.matmul, self._chip)
        left = max(0, busy - self._reading(group.reread_bytes))
        hidden = min(busy / 2, left)  # The other side needs some.
        return max(self._reading(size), self._reading(size * read.times) - hidden)

    def _host(self, op: Op, readers: Readers) -> list[Group]:
        """The first kernels to need an op's result, if as one they could store it for the rest."""
        top = max((group.height for group in readers), default=0)
        first = [group for group in readers if group.height == top]
        if any(readers[group].reach is not Reach.ANY for group in first):
            return []
        if sum(group.matmul is not None for group in first) > 1:
            return []
        if not can_store(first, *op.results) or not all(self._can_take(x, op) for x in first):
            return []
        if kind(op) in (Kind.MATMUL, Kind.REDUCTION):
            return first if all(self._has_room(group, op) for group in first) else []
        # A kernel that has a matmul could not take in the one that this follows.
        follows_matmul = self._recipe(op).product and any(group.matmul for group in first)
        return [] if follows_matmul else first

    def _store(self, op: Op, readers: Readers) -> None:
        if hosts := self._host(op, readers):
            group = self.groups.merge_all(hosts)
        else:
            for value in op.results:
                merges.merge_siblings(self.groups, value)
            group = self.groups.add(readers)
        if any(reader.find() is not group for reader in readers):
            group.stored += op.results
        self._join(op, group, Read(Reach.ANY))

    def _join(self, op: Op, group: Group, read: Read) -> None:
        group.ops.append(op)
        reads = [_before(op, at, read, self._chip) for at in range(len(op.operands))]
        if kind(op) is Kind.MATMUL:
            group.matmul = op
            for side, times in enumerate(tile.rereads(op, self._chip)):
                reads[side] = Read(Reach.PIECEWISE, times, index_map=id(op))
        elif kind(op) is Kind.REDUCTION:
            group.reduced |= self._sources(op)
        for value, its_read in zip(op.operands, reads, strict=True):
            self.groups.note_read(value, group, its_read)


def _before(op: Op, at: int, read: Read, chip: Chip) -> Read:
    """How a kernel reads an op's operand, given how it reads the result."""
    read = read._replace(reach=_reach(op, at, read.reach, chip))
    if kind(op) not in (Kind.MOVE, Kind.VIEW) or traits(op).aliasing is Aliasing.FORWARDS:
        return read
    share = min(1, op.result.size / max(op.operands[at].size, 1))
    return read._replace(
        index_map=hash((read.index_map, id(op), at)), coverage=read.coverage * share
    )


def _reach(op: Op, at: int, reach: Reach, chip: Chip) -> Reach:
    """What a kernel could take in before an operand, given what it could before the result."""
    operand = op.operands[at]
    if kind(op) is Kind.ELEMENTWISE or traits(op).aliasing is Aliasing.FORWARDS:
        return reach
    if graph.repeats(op):  # What is small is better made once, by a kernel of its own.
        is_small = operand.packed_bytes <= chip.kernel_vmem_bytes
        return Reach.VIEWS if is_small else min(reach, Reach.PIECEWISE)
    if not operand.shape or kind(op) is Kind.MATMUL:
        return Reach.VIEWS
    if kind(op) in (Kind.COPY, Kind.REDUCTION):
        return reach
    if kind(op) is Kind.VIEW and op.name not in ("reverse", "slice"):
        return Reach.VIEWS
    return min(reach, Reach.PIECEWISE)
