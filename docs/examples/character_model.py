"""Train a character-level language model whose only memory is a rational recurrence.

The text is Python's own language reference, as `help()` shows it. It is read as several parallel
streams, a window at a time, and each window starts from the state in which the one before ended.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn

import xkern

STREAMS, WINDOW = 32, 64


class RationalLayer(nn.Module):
    """Each channel scores patterns of `order` characters, which gaps may separate."""

    def __init__(self, features, channels, order):
        super().__init__()
        self.shape = (channels, 2, order)
        self.project = nn.Linear(features, channels * 2 * order)
        self.epsilon = nn.Parameter(torch.zeros(channels))

    def forward(self, x, state=None):
        values, logits = self.project(x).unflatten(-1, self.shape).unbind(-2)
        gates = logits.sigmoid()
        u = torch.cat([(1 - gates) * values, gates], dim=-1)  # (stream, time, channel, 2 * order)
        states, last = xkern.rrnn(u, state, axis=1, epsilon=self.epsilon.sigmoid())
        return states.flatten(-2), last


class Model(nn.Module):
    def __init__(self, alphabet, features=48, channels=96, order=2):
        super().__init__()
        self.embed = nn.Embedding(alphabet, features)
        self.recur = RationalLayer(features, channels, order)
        self.predict = nn.Sequential(
            nn.Linear(channels * order, 128), nn.GELU(), nn.Linear(128, alphabet)
        )

    def forward(self, characters, state=None):
        features, state = self.recur(self.embed(characters), state)
        return self.predict(features), state


def corpus():
    """The alphabet, and the text as positions in it."""
    text = " ".join(" ".join(topics.values()).split())
    alphabet = sorted(set(text))
    position = {character: at for at, character in enumerate(alphabet)}
    return alphabet, torch.tensor([position[character] for character in text])


def train(model, text, steps):
    """Yields the loss of each step, in nats for each character."""
    streams = text[: len(text) // STREAMS * STREAMS].view(STREAMS, -1)
    windows = streams.unfold(1, WINDOW + 1, WINDOW).unbind(1)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(steps):
        if step % len(windows) == 0:
            state = None
        window = windows[step % len(windows)]
        logits, last = model(window[:, :-1], state)
        state = last.detach()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


@torch.no_grad()
def continued(model, prompt, length):
    """The characters that the model writes after `prompt`, one step at a time."""
    characters, state, written = prompt[None], None, []
    for _ in range(length):
        logits, state = model(characters, state)
        characters = torch.multinomial((2 * logits[:, -1]).softmax(-1), 1)
        written.append(characters.item())
    return written


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    alphabet, text = corpus()
    model, text = Model(len(alphabet)).to(args.device), text.to(args.device)
    losses = []
    for step, loss in enumerate(train(model, text, args.steps)):
        losses.append(loss)
        if step % 50 == 0 or step == args.steps - 1:
            print(f"step {step:4}: loss {loss:.3f}")
    prompt = text[:30]
    print("".join(alphabet[at] for at in prompt.tolist() + continued(model, prompt, 200)))
    return losses


if __name__ == "__main__":
    main()
