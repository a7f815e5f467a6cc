"""The models and tasks that the counting study can read. Each refusal reads on from "because"."""

from dataclasses import replace

from torch import nn

from probes.hooks.running import evaluating
from workbench.counting.task import ONE, Counting
from workbench.errors import Unsupported
from workbench.models.encoder_decoder import EncoderDecoder
from workbench.subject import Subject
from workbench.task import Task

MAX_LENGTH = 4096
_TOKENS_CHECKED = 2**18


def counting_subject(model: nn.Module, task: Task, decoder_only: bool = True) -> Subject[Counting]:
    """`decoder_only` says whether such a model will do, besides an `EncoderDecoder`."""
    if not isinstance(task, Counting):
        raise Unsupported(f"the counting instruments need a Counting task, not {type(task).__name__}")
    subject = readable(Subject.of(model, task))
    if not (decoder_only or isinstance(subject.model, EncoderDecoder)):
        raise Unsupported(
            "this needs an EncoderDecoder; a decoder-only model can go to wb.diagnose, bias_tokens, "
            "attention_profile and sequence_attention"
        )
    return subject


def readable(subject: Subject[Counting]) -> Subject[Counting]:
    """The subject; for a decoder-only model, with a task whose targets stand where it answers."""
    model, task = subject.model, subject.task
    if task.length > MAX_LENGTH:
        raise Unsupported(f"the counting instruments take lengths up to {MAX_LENGTH}, not {task.length}")
    if isinstance(model, EncoderDecoder):
        if model.cfg.d_vocab != len(task.vocab):
            raise Unsupported(
                f"the model was made for {model.cfg.d_vocab} token types, and the task has {len(task.vocab)}"
            )
    elif not subject.anatomy.patterns:
        raise Unsupported("the counting study reads softmax attention, and finds none in this model")
    elif task.answers_at == "prompts":
        batch = subject.sample(2, 0).to(subject.device)
        with evaluating(model):
            outputs = Task.forward(task, model, batch)[0]
        if outputs.shape[:-1] != batch.tokens.shape:
            raise Unsupported(
                "the counting study reads an EncoderDecoder, or a model with an output at every position"
            )
        subject = replace(subject, task=task.replace(answers_at="brackets"))
    require_plain_counts(subject, subject.task)
    return subject


def require_plain_counts(subject: Subject, task: Task) -> Counting:
    """Refuse a subclass of `Counting` whose inputs or right answers are not those that the study assumes."""
    if type(task) is Counting:
        return task
    name = type(task).__name__
    if not isinstance(task, Counting):
        raise Unsupported(f"{name} is not a Counting task")
    plain = Counting(**{setting: getattr(task, setting) for setting in Counting.model_fields})
    n = _TOKENS_CHECKED // task.length
    batch, usual = subject.sample(n, 0, task), subject.sample(n, 0, plain).tokens
    tokens, padded = batch.tokens, batch.mask is not None and not batch.mask.all()
    same_frame = tokens.shape == usual.shape and tokens[tokens > ONE].equal(usual[usual > ONE])
    if padded or not same_frame or tuple(task.vocab) != plain.vocab:
        raise Unsupported(
            f"{name}'s inputs are not {task.length} bits and brackets that form {task.regions} regions"
        )
    counts = plain.label(tokens).targets
    if not (batch.targets.equal(counts) and task.label(tokens).targets.equal(counts)):
        raise Unsupported(
            f"{name} changes the right answers, and the counting study knows only the count of ones"
        )
    return task
