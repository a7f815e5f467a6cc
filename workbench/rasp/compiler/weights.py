"""Set a transformer's weights from a program's tables."""

from collections import Counter

import numpy as np

from workbench.devices import Device
from workbench.models.affine import Affine, concat, constant
from workbench.models.builder import Builder
from workbench.models.transformer import HookedTransformer
from workbench.rasp.compiler.codes import EPSILON, ValueCode
from workbench.rasp.compiler.lookup import TOLERANCE, staircases
from workbench.rasp.graph import Aggregate, Attend, Op
from workbench.rasp.language import indices, tokens
from workbench.rasp.layout import Head
from workbench.rasp.tables import Refused, Tables
from workbench.rasp.values import identity, mean, numbering

MAX_WEIGHTS = 60_000_000
ONE_HOT_VALUES = 128
# An unselected key scores this much less, and a head's resting place half as much: e⁻⁵⁰ is below rounding.
SHARPNESS = 100.0
CONFIDENCE = 20.0


class TooManyWeights(Refused):
    """The program may still fit with smaller tables, in more layers."""


class Assembly:
    """Position 0 holds BoS, where every variable is zero.

    `raw[op]` is what a head writes, for its own layer's MLP. `clean[op]` is what later layers read.
    """

    def __init__(self, tables: Tables) -> None:
        self.tables, self.layout = tables, tables.layout
        self.builder = Builder(len(tables.vocab) + 1, tables.max_length + 1)
        self.bos = self.builder.store("BoS", self.builder.token()[len(tables.vocab)])
        self.real = 1 - self.bos
        self.raw: dict[Op, ValueCode] = {}
        self.clean: dict[Op, ValueCode] = {}
        self._read_by_heads = {each for op in self.layout.clauses for each in self.layout.operands(op)}
        self._units: Counter[int] = Counter()
        self._d_head = 1
        for stage in range(self.layout.n_layers + 1):
            for head in self.layout.heads:
                if head.layer == stage - 1:
                    self._add_head(head)
            for op in self.layout.variables:
                if self.layout.stage[op] == stage == 0:
                    self._embed(op)
                elif self.layout.stage[op] == stage and self._is_cleaned(op):
                    self._look_up(op)

    def model(self, device: Device) -> HookedTransformer:
        output = self.clean[self.layout.program]
        # For a numbered output x, the logit of class c is −(x − c)², less the x² that all classes share.
        numbered = output.scalar * (2 * output.point_of) - output.point_of**2
        logits = output.gates if output.encoding == "one-hot" else numbered
        return self.builder.build(
            CONFIDENCE * logits, causal=self.tables.causal, dtype="float64", device=str(device)
        )

    def _is_cleaned(self, op: Op) -> bool:
        return op in self.layout.kept or self._is_one_hot(op)

    def _is_one_hot(self, op: Op) -> bool:
        return op in self._read_by_heads or len(self.tables.values[op]) <= ONE_HOT_VALUES

    def _width(self, op: Op) -> int:
        return len(self.tables.values[op]) if self._is_one_hot(op) else 1

    def _rows(self, op: Op, codes: np.ndarray) -> np.ndarray:
        """The vector that stands for each code; zero for -1."""
        return (
            codes[:, None] == np.arange(self._width(op)) if self._is_one_hot(op) else codes[:, None] + 1
        ) * 1.0

    def _store(self, op: Op, output: Affine, error: float = 0.0) -> None:
        vector, codes = (
            self.builder.store(self.layout.names[op], output),
            np.arange(len(self.tables.values[op])),
        )
        if self._is_one_hot(op):
            self.clean[op] = ValueCode("one-hot", vector, codes, constant(0), 0.0 * codes, gate_error=error)
        else:
            self.clean[op] = ValueCode(
                "numbered", self.real, 0 * codes, vector, codes + 1.0, scalar_error=error, floor=0.5
            )

    def _embed(self, op: Op) -> None:
        source = self.layout.sources.get(op, (op,))[0]
        codes = (
            np.arange(len(self.tables.values[op])) if op is tokens or op is indices else self.tables.maps[op]
        )
        self._require_room(op, self._width(op))
        if source is tokens:
            self._store(op, self.builder.token(self._rows(op, np.r_[codes, -1])))
        else:
            self._store(op, self.builder.position(self._rows(op, np.r_[-1, codes])))

    def _look_up(self, op: Op) -> None:
        stage = self.layout.stage[op]
        sources = self.layout.sources.get(op, (op,))
        inputs = [(self.raw if self.layout.stage[each] == stage else self.clean)[each] for each in sources]
        steps = staircases(inputs, self.tables.maps.get(op, np.arange(len(self.tables.values[op]))))
        self._units[stage] += 2 * len(steps)
        self._require_room(op, self._width(op))
        rises = self._rows(op, steps.after) - self._rows(op, steps.before)
        error = steps.error(np.abs(rises).sum(1))
        if not steps.is_exact or error > TOLERANCE:
            raise self.tables.refusal(
                op, "it must tell apart numbers that are too close for double precision"
            )
        out = np.stack([rises, -rises], 1).reshape(2 * len(steps), -1)
        self._store(op, self.builder.relu(stage - 1, steps.units(self.real), out), error)

    def _add_head(self, head: Head) -> None:
        # With no key selected, attention rests on BoS. A head that counts gives BoS a selected key's weight.
        queries, keys = [constant(0 if head.counts else -SHARPNESS / 2)], [self.bos]
        weight_error = 4 * EPSILON * (SHARPNESS + self.tables.max_length)
        for clause in self.layout.clauses[head.ops[0]]:
            query, key = self.clean[clause.queries], self.clean[clause.keys]
            columns, kind_of = np.unique(self.tables.selected[clause], axis=1, return_inverse=True)
            queries.append(query.gates @ (SHARPNESS * (columns - 1.0)))
            keys.append(key.gates @ np.eye(columns.shape[1])[kind_of.reshape(-1)])
            weight_error += 2 * SHARPNESS * (query.gate_error + key.gate_error)
        values = [self._value(op) for op in head.ops]
        key_vector, value_vector = concat(*keys), concat(*values)
        self._d_head = max(self._d_head, key_vector.width, value_vector.width)
        self._require_room(head.ops[0], value_vector.width)
        mixed, start = self.builder.attend(head.layer, concat(*queries), key_vector, value_vector), 0
        for op, value in zip(head.ops, values, strict=True):
            name = self.layout.names[op] + (".head" if self._is_cleaned(op) else "")
            written = self.builder.store(name, mixed[start : start + value.width])
            self.raw[op] = self._head_code(op, written, weight_error)
            start += value.width

    def _spelling(self, op: Aggregate) -> tuple[np.ndarray, np.ndarray]:
        """Each result's gate and point. Numbers that may be averaged share a gate; the rest do not."""
        results, means = self.tables.values[op], numbering(self.tables.means[op])
        mixes = len(means) > 1 and self.tables.widest[op] > 1
        on_line = np.array([mixes and identity(value) in means for value in results])
        gate_of = np.unique(np.where(on_line, -1, np.arange(len(results))), return_inverse=True)[1]
        return gate_of, np.array([float(v) if on else 0.0 for v, on in zip(results, on_line, strict=True)])

    def _value(self, op: Attend) -> Affine:
        if not isinstance(op, Aggregate):
            return self.bos
        (gate_of, point_of), code_of = self._spelling(op), numbering(self.tables.values[op])
        codes = [code_of[identity(mean([value]))] for value in self.tables.values[op.values]]
        codes.append(code_of[identity(op.default)])
        gates, points = np.eye(gate_of.max() + 1)[gate_of[codes]], point_of[codes, None]
        rows = gates if not point_of.any() else np.hstack([gates, points]) if gate_of.any() else points
        return concat(self.clean[op.values].gates, self.bos) @ rows

    def _head_code(self, op: Attend, written: Affine, weight_error: float) -> ValueCode:
        if not isinstance(op, Aggregate):
            counts = np.arange(len(self.tables.values[op]))
            return ValueCode(
                "1 / (count + 1)", self.real, 0 * counts, written, 1 / (counts + 1), 0, weight_error
            )
        gate_of, point_of = self._spelling(op)
        # With one key at most, the weights cannot be uneven.
        widest = max(1, self.tables.widest[op])
        error = (weight_error if widest > 1 else EPSILON) + self.clean[op.values].gate_error
        if not point_of.any():
            return ValueCode("one-hot", written, gate_of, constant(0), point_of, error, shortfall=1 / widest)
        scalar_error = error * np.abs(point_of).max()
        if not gate_of.any():
            return ValueCode("number", self.real, gate_of, written, point_of, 0, scalar_error)
        return ValueCode(
            "number or flag", written[:-1], gate_of, written[-1], point_of, error, scalar_error, 1 / widest
        )

    def _require_room(self, op: Op, width: int) -> None:
        per_dimension = 4 * self.layout.n_heads * self._d_head + 2 * max(self._units.values(), default=0)
        if self.layout.n_layers * (self.builder.d_model + width) * per_dimension > MAX_WEIGHTS:
            reason = f"it takes the model past the limit of {MAX_WEIGHTS:,} weights"
            raise TooManyWeights(*self.tables.refusal(op, reason).args)
