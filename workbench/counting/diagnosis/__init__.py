"""Name a counting model's mechanism, and forecast its failures from it."""

from typing import Any, cast

from torch import nn

from workbench.counting.counting_heads import CountingHeads
from workbench.counting.diagnosis.decoder_only import DecoderOnlyDiagnosis, examine_decoder_only
from workbench.counting.diagnosis.fitting import fit_formulas
from workbench.counting.diagnosis.forecast import FIT_SEED, SCORE_SEED, FormulaRun
from workbench.counting.diagnosis.result import Diagnosis, Faithfulness
from workbench.counting.instruments.bias import BiasTokens, find_bias_tokens
from workbench.counting.requirements import counting_subject, readable
from workbench.counting.samples import draw, share, shift_sample
from workbench.counting.task import Counting
from workbench.diagnosis import UNDETERMINED
from workbench.errors import InputError, Unsupported
from workbench.models.encoder_decoder import EncoderDecoder
from workbench.subject import Subject

__all__ = ["Diagnosis", "diagnose", "measure"]

LEAST_FAITHFULNESS = 0.9


def diagnose(model: nn.Module, task: Counting) -> Diagnosis | DecoderOnlyDiagnosis:
    """Diagnose a model from its weights and from samples of `task`. It is run on nothing else."""
    return examine(counting_subject(model, task))


def examine(subject: Subject[Counting]) -> Diagnosis | DecoderOnlyDiagnosis:
    subject = readable(subject)
    if isinstance(subject.model, EncoderDecoder):
        return examine_encoder_decoder(subject)
    try:
        return examine_decoder_only(subject)
    except InputError:
        raise
    except ValueError as refusal:
        raise Unsupported(f"the model's attention cannot be edited ({refusal})") from None


def examine_encoder_decoder(subject: Subject[Counting]) -> Diagnosis:
    """The mechanism is "undetermined" if the formula is not faithful, or ablation does not bear it out."""
    model, task = cast(EncoderDecoder, subject.model), subject.task
    formula, without_drift = fit_formulas(subject, shift_sample(subject, task, FIT_SEED))
    batch = shift_sample(subject, task, SCORE_SEED)
    trained, plain = (FormulaRun.of(one, task, batch) for one in (formula, without_drift))
    real = subject.answers(batch)[:, : task.regions]
    fit = Faithfulness(*(share(guess == real) for guess in (trained.answers, plain.answers, trained.counts)))
    bias = find_bias_tokens(
        CountingHeads.of(subject, draw(subject, max(64, round(512 * subject.effort)), FIT_SEED))
    )
    doubt = _doubt(model, fit, bias, guessing=share(trained.counts == trained.counts.mode(0).values))
    verdict = UNDETERMINED if doubt else _mechanism(bias)
    return Diagnosis(verdict, doubt, fit, bias, task, formula, without_drift, trained, subject=subject)


def _doubt(model: EncoderDecoder, fit: Faithfulness, bias: BiasTokens, guessing: float) -> str | None:
    if fit.true_count < guessing + 0.1:
        return f"the model does not count: it scores {fit.true_count:.1%}, and a fixed guess {guessing:.1%}"
    if fit.formula < LEAST_FAITHFULNESS:
        blocks = model.cfg.decoder_layers
        why = (
            f"it covers one decoder block, and the model has {blocks}"
            if blocks > 1
            else "the keys or values depend on more than a token's role and the counts before it"
        )
        return f"the formula gives the model's answer only {fit.formula:.1%} of the time, because {why}"
    if missing := [region for region, shares in (bias.by_region | bias.indirect).items() if not shares]:
        return f"ablation confirms no bias token in region {missing[0]}, so it may be counted some other way"
    return None


def _mechanism(bias: BiasTokens) -> str:
    leaning = bias.in_words()
    if len(bias.indirect) == len(bias.by_region):
        return f"The encoder does the counting, and the decoder only looks the answers up: {leaning}."
    most = "some regions" if bias.indirect else "each region"
    return (
        f"The encoder marks each token with its place among the delimiters. For {most} the decoder "
        "attends to the ones inside it and to some bias tokens, and reads the count from the balance between "
        f"the two. {leaning[0].upper()}{leaning[1:]}."
    )


def mechanism(subject: Subject[Counting]) -> str:
    """A name that stays the same while the bias tokens' shares drift."""
    diagnosis = examine(subject)
    if diagnosis.doubt:
        return UNDETERMINED
    bias = diagnosis.bias
    return "looks counts up" if len(bias.indirect) == len(bias.by_region) else "balances ones and bias"


def measure(model: nn.Module, task: Counting) -> dict[str, Any]:
    """Columns for a sweep's table. A model that the instruments cannot read gets none."""
    try:
        subject = counting_subject(model, task)
    except InputError:
        return {}
    diagnosis = examine(subject)
    columns: dict[str, Any] = {"determined": diagnosis.doubt is None, "bias_token": diagnosis.bias.dominant}
    if isinstance(diagnosis, Diagnosis):
        columns["faithfulness"] = diagnosis.faithfulness.formula
        columns |= {f"forecast_{name}": one.accuracy for name, one in diagnosis.forecasts.items()}
    return columns
