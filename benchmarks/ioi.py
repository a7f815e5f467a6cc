"""`python -m benchmarks ioi`: indirect-object identification in GPT-2 small, which it downloads.

The published heads are those of Wang et al. 2022, as ACDC's source lists them.
"""

import random
import resource
import sys
import time
from typing import Any

import torch

import probes

PUBLISHED = {
    "name mover": "9.9 10.0 9.6",
    "negative mover": "10.7 11.10",
    "S-inhibition": "7.3 7.9 8.6 8.10",
    "induction": "5.5 5.8 5.9 6.9",
    "duplicate token": "0.1 0.10 3.0",
    "previous token": "2.2 4.11",
    "backup mover": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
}
PAIRS, TOP, AT_LEAST, MOST_SECONDS, MOST_BYTES = 100, 30, 18, 600, 8e9
_NAMES = "Mary John Tom James Anna Paul Sarah David Laura Mark Emily Peter Kate Michael Alice Robert"
_PLACES, _THINGS = "store park school office garden station", "drink book ring ball snack computer"
_TEMPLATES = (
    "When {} and {} went to the {place}, {} gave a {thing} to",
    "After {} and {} went to the {place}, {} gave a {thing} to",
    "While {} and {} were working at the {place}, {} gave a {thing} to",
    "Then, {} and {} had a lot of fun at the {place}. {} gave a {thing} to",
)


def prompts(tokenizer: Any) -> tuple[Any, Any, torch.Tensor]:
    """Sentences, the same with three unrelated names, and each one's indirect object and subject."""
    draws, base, source, answers = random.Random(0), [], [], []
    for _ in range(PAIRS):
        indirect, subject, *others = draws.sample(_NAMES.split(), 5)
        words = {"place": draws.choice(_PLACES.split()), "thing": draws.choice(_THINGS.split())}
        template = tokenizer.bos_token + draws.choice(_TEMPLATES)
        base.append(template.format(*draws.sample([indirect, subject], 2), subject, **words))
        source.append(template.format(*others, **words))
        answers.append(tokenizer.encode(f" {indirect} {subject}"))
    ours, theirs = (tokenizer(texts, padding=True, return_tensors="pt") for texts in (base, source))
    return ours, theirs, torch.tensor(answers)


def logit_difference(logits: torch.Tensor, names: torch.Tensor) -> torch.Tensor:
    """The paper's metric."""
    indirect, subject = logits[:, -1].gather(1, names).unbind(1)
    return indirect - subject


def circuit_of_gpt2() -> probes.Circuit:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name)
    return probes.find_circuit(model, *prompts(tokenizer), metric=logit_difference, output=-1)


def run() -> int:
    started, working = time.perf_counter(), time.process_time()
    circuit = circuit_of_gpt2()
    seconds, working = time.perf_counter() - started, time.process_time() - working
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    known = {
        f"L{head.replace('.', 'H')}": kind for kind, heads in PUBLISHED.items() for head in heads.split()
    }
    heads = circuit.nodes[circuit.nodes["node"].str.contains("H")].nlargest(TOP, "score")
    heads = heads.assign(published=heads["node"].map(known).fillna(""))
    found = int((heads["published"] != "").sum())
    print(
        circuit.summary(),
        heads[["node", "score", "logit", "role", "published"]].to_string(index=False),
        sep="\n",
    )
    print(f"Missed: {', '.join(head for head in known if head not in heads['node'].values)}")
    print(f"{found} of the {len(known)} published heads are among the top {TOP}", end="; ")
    print(f"{seconds:.0f} s, {working:.0f} CPU-seconds, {memory / 1e9:.1f} GB")
    return int(found < AT_LEAST or seconds > MOST_SECONDS or memory > MOST_BYTES)
