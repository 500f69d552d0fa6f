"""Fine-tunes GPT-2 or Llama on a text file, within a budget that needn't hold the weights.

    python examples/finetune.py distilbert/distilgpt2 --text book.txt --budget 400MiB --out run

The weights and the optimiser's state stay on the host. Three fitted functions stream them through
the device: one samples, one creates the optimiser's state, and one trains.
"""

from pathlib import Path
from types import SimpleNamespace

import click
import jax
import model_folders as folders
import numpy as np
import optax
from language_models import model_of
from safetensors import SafetensorError
from tqdm import tqdm, trange

from shoehorn.profiler import BudgetError, fit, install, profile

POSITIVE = click.IntRange(min=1)


class Trainer:
    """Owns the weights, so that nothing else keeps alive those that a step has replaced."""

    def __init__(self, model, weights, budget, rate, adapters=None):
        self.model, self.budget, self.optimizer = model, budget, optax.adam(rate)
        if adapters:
            self.trained, self.frozen = adapters, weights
        else:
            # Most updates are too small to change a 16-bit weight.
            self.trained = {name: weights.pop(name).astype(np.float32) for name in list(weights)}
            self.frozen = {}
        self.step = fit(self.train_step, budget, offload_state=True, donate_argnums=(0, 1))

    def train_step(self, trained, opt_state, frozen, tokens):
        def loss_of(trained):
            weights = frozen | trained
            logits = self.model.logits(weights, self.model.hidden(weights, tokens[:, :-1]))
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        loss, grads = jax.value_and_grad(loss_of)(trained)
        updates, opt_state = self.optimizer.update(grads, opt_state)
        return optax.apply_updates(trained, updates), opt_state, loss

    def plan(self, tokens):
        opt_state = jax.eval_shape(self.optimizer.init, self.trained)
        return self.step.plan(self.trained, opt_state, self.frozen, tokens)

    def train(self, batches):
        """Yields each step's loss."""
        opt_state = fit(self.optimizer.init, self.budget, offload_state=True)(self.trained)
        for tokens in batches:
            self.trained, opt_state, loss = self.step(self.trained, opt_state, self.frozen, tokens)
            yield float(loss)

    def finish(self):
        """Returns the tuned model's weights, in NumPy."""
        self.trained = jax.tree.map(np.array, self.trained)
        if self.frozen:
            self.model.merge_adapters(self.frozen, self.trained)
        return self.frozen or self.trained


class Corpus:
    def __init__(self, text, tokenizer, length):
        # Llama expects its start token first in every sequence. GPT-2 has none.
        self.start, self.length = tokenizer.encode("").ids[:1], length
        self.tokens = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
        if len(self.tokens) <= length:
            raise ValueError(
                f"The text has {len(self.tokens)} tokens, and a sequence takes {length + 1}. "
                "Give more text, or a lower --length."
            )

    def batch(self, size, rng):
        """Sequences from random places, with one more token as the last one's target."""
        span = self.length + 1 - len(self.start)
        places = rng.integers(len(self.tokens) - span + 1, size=size)
        return np.int32([[*self.start, *self.tokens[at : at + span]] for at in places])


def sampler(model, tokenizer, prompt, count, budget):
    """Returns a function from weights to the prompt and `count` more tokens, as text."""
    if len(prompt) + count > model.context:
        raise ValueError(
            f"The prompt and the sample have {len(prompt) + count} tokens, and the model takes "
            f"{model.context}. Give a shorter --prompt, or fewer --sample-tokens."
        )

    # The tokens keep one shape, so this compiles once. No position sees the padding after it.
    @fit(budget=budget, offload_state=True)
    def logits_at(weights, tokens, position):
        return model.logits(weights, model.hidden(weights, tokens[None])[0, position])

    def sample(weights, seed):
        tokens, rng = np.int32([*prompt, *[0] * count]), np.random.default_rng(seed)
        for position in trange(len(prompt), len(tokens), desc="sample", leave=False, disable=None):
            logits = np.array(logits_at(weights, tokens, position - 1))
            # A draw from the 40 likeliest tokens at temperature 0.8, by the Gumbel-max trick.
            likeliest = np.argsort(logits)[-40:]
            noise = rng.gumbel(size=len(logits))
            tokens[position] = likeliest[np.argmax((logits / 0.8 + noise)[likeliest])]
        return tokenizer.decode(tokens.tolist())

    return sample


def read_text(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it in that encoding.") from None
    if not text.strip():
        raise ValueError(f"{path} is empty. Give --text a file with something to learn.")
    return text


def finetune(source, out, options):
    text, target, budget = read_text(options.text), out / "model", options.budget
    folders.check_replaceable(target, source)
    try:
        pool = install(limit=budget)
    except ValueError as error:
        raise ValueError(str(error).replace("The limit", "The budget")) from None

    config = folders.read(source, folders.CONFIG, folders.read_json)
    model = model_of(config)
    tokenizer = folders.read(source, "tokenizer.json", folders.read_tokenizer)
    if options.length > model.context:
        raise ValueError(f"The model takes {model.context} tokens. Give a lower --length.")
    corpus = Corpus(text, tokenizer, options.length)
    prompt = options.prompt or " ".join(text.split(maxsplit=4)[:4])[:40]
    prompt = corpus.start + tokenizer.encode(prompt, add_special_tokens=False).ids
    if max(corpus.tokens.max(), *prompt) >= model.vocabulary:
        raise ValueError(f"The tokenizer of {source} gives tokens that its model doesn't have.")
    sample = sampler(model, tokenizer, prompt, options.sample_tokens, budget)
    copied = [path for name in folders.COPIED if (path := folders.find(source, name))]

    rng = np.random.default_rng(options.seed)
    adapters = model.new_adapters(options.rank, rng) if options.lora else None
    rate = options.rate or (1e-3 if options.lora else 5e-5)
    trainer = Trainer(model, folders.read_weights(source, model), budget, rate, adapters)
    # Before the run starts, so that a budget that is too small leaves an earlier run as it is.
    plan = trainer.plan(np.zeros((options.batch_size, options.length + 1), np.int32))
    print(f"A step takes {plan.peak_bytes >> 20} MiB, in place of {plan.jit_bytes >> 20} MiB.")

    with profile(out) as recording:
        losses = []
        recording.note(model=source, lora=options.lora, rate=rate, losses=losses)
        before = sample(trainer.frozen or trainer.trained, options.seed)
        print(f"\nBefore: {before}\n", flush=True)

        batches = (corpus.batch(options.batch_size, rng) for _ in range(options.steps))
        with tqdm(trainer.train(batches), "train", options.steps, unit="step") as progress:
            for loss in progress:
                losses.append(loss)
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
                if not np.isfinite(loss):
                    raise ValueError(f"The loss is {loss}, so nothing is saved. Lower the --rate.")

        pool.trim()  # The weights' copies take the place of the optimiser's state.
        weights = trainer.finish()
        folders.save(target, config, weights, copied)
        after = sample(weights, options.seed)
        print(f"\nAfter: {after}\n")
        recording.note(sample_before=before, sample_after=after)
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. The model is in {target}.")
    print(recording)


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--text", type=Path, metavar="FILE", required=True, help="What to learn, in UTF-8.")
@click.option("--out", type=Path, metavar="RUN", required=True, help="The model goes to RUN/model.")
@click.option("--budget", metavar="SIZE", help="Such as 400MiB. Without it, the whole device.")
@click.option("--steps", type=POSITIVE, default=100)
@click.option("--lora", is_flag=True, help="Train low-rank adapters, and save them merged.")
@click.option("--rank", type=POSITIVE, default=8, help="Of the adapters.")
@click.option("--batch-size", type=POSITIVE, default=4)
@click.option("--length", type=click.IntRange(min=2), default=128, help="A sequence's tokens.")
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="5e-5, or 1e-3 with --lora.")
@click.option("--prompt", default="", help="Of the samples. Without it, the text's first words.")
@click.option("--sample-tokens", type=click.IntRange(min=0), default=24)
@click.option("--seed", type=click.IntRange(min=0), default=0)
def main(model, out, **options):
    """Fine-tunes MODEL, a GPT-2 or a Llama: its name on Hugging Face's hub, or its folder."""
    try:
        finetune(model, out, SimpleNamespace(**options))
    except BudgetError as error:
        need = str(error).splitlines()[0].removesuffix(" At its peak it holds:").rstrip(".:")
        mend = "Raise --budget, or lower --batch-size or --length."
        raise click.ClickException(f"The budget is too small: {need}. {mend}") from None
    except (ValueError, OSError, MemoryError, SafetensorError) as error:
        raise click.ClickException(" ".join(str(error).splitlines())) from None


if __name__ == "__main__":
    main()
