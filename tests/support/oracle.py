"""GRPO in plain PyTorch, one whole sequence at a time. It shares no code with the learner."""

import random

import torch
from transformers import AutoModelForCausalLM

from oarlock_protos.v1.learner_pb2 import Example


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def scores(model, prompt_ids, completion_ids, temperature=1.0):
    """Log-probabilities and entropies of the completion's tokens."""
    logits = model(torch.tensor([[*prompt_ids, *completion_ids]])).logits[0, len(prompt_ids) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(list(completion_ids))), distribution.entropy()


class Oracle:
    def __init__(self, folder):
        self.model, self.reference = load(folder), load(folder)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, settings, lr, mini_batches):
        """Returns the mean loss and gradient norm of the step's updates."""
        train = settings.train
        self.optimizer.param_groups[0].update(lr=lr, betas=train.betas, eps=train.eps, weight_decay=train.weight_decay)
        with torch.no_grad():
            old = [[self._scores(self.model, e, settings)[0] for e in batch] for batch in mini_batches]
        losses, norms = [], []
        for _ in range(train.update_epochs):
            for batch, batch_old in zip(mini_batches, old, strict=True):
                per_token = [self._token_losses(e, o, settings) for e, o in zip(batch, batch_old, strict=True)]
                loss = aggregate(per_token, settings)
                loss.backward()
                norms.append(torch.nn.utils.clip_grad_norm_(self.model.parameters(), train.max_grad_norm or 1e30))
                self.optimizer.step()
                self.optimizer.zero_grad()
                losses.append(loss.item())
        return sum(losses) / len(losses), float(sum(norms) / len(norms))

    def _scores(self, model, example, settings):
        return scores(model, example.prompt_ids, example.completion_ids, settings.rollout.temperature)

    def _token_losses(self, example, old, settings):
        options, advantage = settings.loss, example.advantage
        logp, entropy = self._scores(self.model, example, settings)
        ratio = (logp - old).exp()
        gain = torch.min(advantage * ratio, advantage * ratio.clamp(1 - options.clip_low, 1 + options.clip_high))
        if advantage < 0:
            gain = gain.clamp(min=advantage * options.dual_clip)
        drift = old - torch.tensor(list(example.sampler_logprobs))
        if options.importance != "none":
            gain = gain * (drift if options.importance == "token" else drift.sum()).exp().clamp(
                max=options.importance_cap
            )
        d = logp - self._scores(self.reference, example, settings)[0].detach()
        kl = {"k1": d, "k2": d * d / 2, "k3": ((-d).exp() + d - 1).clamp(max=10)}[settings.kl.estimator]
        return -gain - options.entropy_coef * entropy + settings.kl.coef * kl


def aggregate(sequences, settings):
    sums = torch.stack([sequence.sum() for sequence in sequences])
    return {
        "token-mean": torch.cat(sequences).mean(),
        "token-sum": sums.sum(),
        "seq-mean-token-sum": sums.mean(),
        "seq-mean-token-mean": torch.stack([sequence.mean() for sequence in sequences]).mean(),
        "seq-mean-token-sum-norm": sums.mean() / (settings.loss.scale_factor or settings.rollout.max_new_tokens),
    }[settings.loss.aggregation]


def random_examples(model, seed, groups=((1, 3), (20, 60), (7, 7, 12)), temperature=1.0, noise=0.3, prefix=(), tied=()):
    """Groups with these completion lengths, from a sampler that differs from `model` by `noise`.

    Every prompt starts with `prefix`. The examples whose numbers are in `tied` have no advantage.
    """
    rng, examples = random.Random(seed), []
    for group, lengths in enumerate(groups):
        prompt = [*prefix, *(rng.randrange(2, 300) for _ in range((9, 1, 17)[group % 3]))]
        for length in lengths:
            completion = [rng.randrange(2, 384) for _ in range(length)]
            logprobs = scores(model, prompt, completion, temperature)[0].tolist()
            examples.append(
                Example(
                    group=group,
                    prompt_ids=prompt,
                    completion_ids=completion,
                    sampler_logprobs=[value + rng.gauss(0, noise) for value in logprobs],
                    versions=[0] * length,
                    advantage=rng.choice((-1, 1)) * rng.uniform(0.3, 1.5) * (len(examples) not in tied),
                )
            )
    return examples


def supervised_loss(model, examples):
    """The mean cross-entropy over the trained tokens of `oarlock preview`'s examples, from transformers' own loss."""
    total, count = 0, sum(sum(example["trained"]) for example in examples)
    for example in examples:
        ids = torch.tensor([example["input_ids"]])
        labels = ids.masked_fill(~torch.tensor([example["trained"]]), -100)
        total = total + model(ids, labels=labels).loss * sum(example["trained"]) / count
    return total
