"""Place a program's operations in layers and heads, and spell them. None of this needs a vocabulary."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from workbench.errors import unknown
from workbench.rasp.graph import (
    PREDICATES,
    Aggregate,
    Attend,
    Comparison,
    Condition,
    Map,
    Op,
    Width,
    function_name,
)

_SYMBOLS = {id(predicate): repr(symbol) for symbol, predicate in PREDICATES.items()}
_LONGEST_SPELLING = 160


@dataclass(frozen=True, eq=False)
class Clause:
    """One of the conditions that a selected key must meet, on one key variable and one query variable.

    A condition on several variables reads their tuple. A head can add up the scores of clauses, but no sum of
    scores gives the same weight to a key that meets one side of an `or` and to a key that meets both.
    """

    condition: Condition
    keys: Op
    queries: Op


@dataclass(frozen=True, eq=False)
class Head:
    """Operations that share a selector, and so one attention pattern."""

    layer: int
    number: int
    ops: tuple[Attend, ...]

    @property
    def counts(self) -> bool:
        """Whether it attends to BoS too, which turns a mean into a count."""
        return isinstance(self.ops[0], Width)


class Joint(Map):
    """The tuple of several variables."""

    def __init__(self, inputs: tuple[Op, ...]) -> None:
        super().__init__(lambda *values: values, inputs, f"({', '.join(['{}'] * len(inputs))})")


class Layout:
    """`stage[op]` is the number of layers that have run when an operation's value is ready."""

    def __init__(self, program: Op, inputs: tuple[Op, ...]) -> None:
        self.program = program
        self.clauses: dict[Attend, tuple[Clause, ...]] = {}
        self.stage: dict[Op, int] = dict.fromkeys(inputs, 0)
        self._joints: dict[tuple[int, ...], Op] = {}
        self._delayed: set[Op] = set()
        self._visit(program)
        self.order = list(self.stage)
        self._place()

    @property
    def n_layers(self) -> int:
        return max(1, self.stage[self.program])

    @property
    def n_heads(self) -> int:
        return max((head.number + 1 for head in self.heads), default=0)

    def operands(self, op: Op) -> tuple[Op, ...]:
        """The variables that an operation reads."""
        if not isinstance(op, Attend):
            return op.inputs
        sides = (side for clause in self.clauses[op] for side in (clause.keys, clause.queries))
        return (*sides, op.values) if isinstance(op, Aggregate) else tuple(sides)

    def variable(self, name: str) -> Op:
        by_name = {self.names[op]: op for op in self.variables}
        if name not in by_name:
            raise unknown("variable", name, by_name)
        return by_name[name]

    def delay(self, op: Op) -> None:
        """Compute a map one layer after its inputs, and not in one table with them."""
        self._delayed.add(op)
        self._place()

    def _visit(self, op: Op) -> None:
        if op in self.stage:
            return
        if isinstance(op, Attend):
            self.clauses[op] = tuple(map(self._clause, _conjuncts(op.selector)))
        for operand in self.operands(op):
            self._visit(operand)
        self.stage[op] = 0

    def _clause(self, condition: Condition) -> Clause:
        keys, queries = zip(*((atom.keys, atom.queries) for atom in condition.comparisons), strict=True)
        return Clause(condition, self._joint(keys), self._joint(queries))

    def _joint(self, ops: tuple[Op, ...]) -> Op:
        ops = tuple(dict.fromkeys(ops))
        return ops[0] if len(ops) == 1 else self._joints.setdefault(tuple(map(id, ops)), Joint(ops))

    def _place(self) -> None:
        # A map's sources are what its table is indexed by: maps of the same stage are folded into it.
        self.sources: dict[Op, tuple[Op, ...]] = {}
        groups: dict[Hashable, list[Attend]] = {}
        for op in self.order[2:]:
            late = isinstance(op, Attend) or op in self._delayed
            self.stage[op] = max(self.stage[operand] for operand in self.operands(op)) + late
            if isinstance(op, Attend):
                groups.setdefault(
                    (self.stage[op], isinstance(op, Width), _structure(op.selector)), []
                ).append(op)
                continue
            # Token and position embeddings are added, so a function of both has to wait for an MLP.
            if self.stage[op] == 0 and len(self._sources(op)) > 1:
                self.stage[op] = 1
            self.sources[op] = self._sources(op)
        self.heads: list[Head] = []
        for ops in sorted(groups.values(), key=lambda ops: self.stage[ops[0]]):
            layer = self.stage[ops[0]] - 1
            self.heads.append(Head(layer, sum(head.layer == layer for head in self.heads), tuple(ops)))
        self.kept = self._kept()
        self.variables = [op for op in self.order if op in self.kept or not isinstance(op, Map)]
        self.names = self._name_all()

    def folded(self, op: Op, into: Op) -> bool:
        """Whether one table computes a map together with the map that reads it."""
        return isinstance(op, Map) and self.stage[op] == self.stage[into]

    def _sources(self, op: Op) -> tuple[Op, ...]:
        groups = (self.sources[each] if self.folded(each, op) else (each,) for each in op.inputs)
        return tuple(dict.fromkeys(source for group in groups for source in group))

    def _kept(self) -> set[Op]:
        """The operations whose values are wanted after their own layer, or by name."""
        kept = {self.program}
        for op in reversed(self.order):
            if isinstance(op, Attend):
                kept.update(self.operands(op))
            elif op.name or op in kept:
                kept.add(op)
                kept.update(each for each in self.sources.get(op, ()) if self.stage[each] < self.stage[op])
        return kept

    def _name_all(self) -> dict[Op, str]:
        names: dict[Op, str] = {}
        taken = {"BoS"}
        for op in sorted(
            self.order, key=lambda op: (op.name is None, isinstance(op, Map) and op not in self.kept)
        ):
            stem = op.name or ("output" if op is self.program else type(op).__name__.lower())
            name, copies = stem, 1
            while name in taken:
                copies += 1
                name = f"{stem}_{copies}"
            names[op] = name
            taken.add(name)
        return names

    def spell(self, op: Op) -> str:
        """An operation as source text, in terms of the program's variables."""
        if isinstance(op, Map):
            text = op.template.format(*map(self._mention, op.inputs))
            return text if len(text) <= _LONGEST_SPELLING else f"{text[:_LONGEST_SPELLING]}…"
        if isinstance(op, Aggregate):
            default = "" if repr(op.default) == "0" else f", default={op.default!r:.40}"
            return f"aggregate({self.spell_selector(op.selector)}, {self._mention(op.values)}{default})"
        return (
            f"selector_width({self.spell_selector(op.selector)})" if isinstance(op, Width) else self.names[op]
        )

    def spell_selector(self, selector: Condition) -> str:
        if isinstance(selector, Comparison):
            predicate = _SYMBOLS.get(id(selector.predicate)) or function_name(selector.predicate)
            return f"select({self._mention(selector.keys)}, {self._mention(selector.queries)}, {predicate})"
        parts = [
            self.spell_selector(part)
            if part.symbol in ("", "~", selector.symbol)
            else f"({self.spell_selector(part)})"
            for part in selector.parts
        ]
        return f"~{parts[0]}" if selector.symbol == "~" else f" {selector.symbol} ".join(parts)

    def _mention(self, op: Op) -> str:
        # Spelling a shared operation at each use would double the text at every level.
        shared = sum(each is op for reader in self.order for each in reader.inputs) > 1
        inline = isinstance(op, Map) and op not in self.kept and not (shared and op.depth > 8)
        return self.spell(op) if inline else self.names[op]

    def definition(self, op: Op) -> str:
        """Its spelling, without the brackets around an operator."""
        text = self.spell(op)
        bracketed = type(op) is Map and op.template[0] == "(" and text[-1] == ")"
        return text[1:-1] if bracketed else text if op.inputs else ""

    def describe(self, op: Op) -> str:
        """An operation in an error message."""
        return f"{op.name} = {self.definition(op)}" if op.name and op.inputs else self.spell(op)

    def listing(self) -> str:
        lines = []
        for stage in range(self.n_layers + 1):
            ops = [op for op in self.variables if self.stage[op] == stage and op.inputs]
            if ops:
                lines.append(f"# layer {stage - 1}" if stage else "# embedding")
            lines += [f"{self.names[op]} = {self.definition(op)}" for op in ops]
        return "\n".join(lines) or self.names[self.program]


def _conjuncts(selector: Condition) -> Iterator[Condition]:
    if selector.symbol == "&":
        for part in selector.parts:
            yield from _conjuncts(part)
    elif selector.symbol == "~" and selector.parts[0].symbol == "|":
        for part in selector.parts[0].parts:
            yield from _conjuncts(~part)
    else:
        yield selector


def _structure(selector: Condition) -> Hashable:
    """Equal for selectors that were written out twice."""
    if isinstance(selector, Comparison):
        return id(selector.keys), id(selector.queries), id(selector.predicate)
    return selector.symbol, frozenset(map(_structure, selector.parts))
