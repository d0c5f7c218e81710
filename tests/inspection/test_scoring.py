import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import inspection.scoring
from checkpoints.load import Checkpoint
from configs import Loading
from data.tokenizer import BytePairs
from heed import GPT, LanguageModel, ModelConfig
from inspection.scoring import total_nats
from sampling.verify import randomise
from tests.support import VARIANTS


class Capped(GPT):
    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options).tanh()


@torch.no_grad()
def plain_loss(gpt, ids):
    return F.cross_entropy(gpt(ids[:, :-1]).mT, ids[:, 1:]).item()


def test_eval_ablation_and_the_maps_score_a_subclasss_logits(tmp_path):
    gpt, text = randomise(Capped(ModelConfig(vocab=257))), "The cat sat on the mat"
    lm = LanguageModel(Checkpoint(gpt, BytePairs.named("bytes")), Loading(device="cpu"))
    loss = pytest.approx(plain_loss(gpt, torch.tensor([lm.encode(text)])), rel=1e-5)
    (tmp_path / "text.txt").write_bytes(text.encode())
    document = torch.tensor([[lm.tokenizer.end, *lm.encode(text)]])
    assert lm.evaluate(tmp_path / "text.txt").loss == pytest.approx(plain_loss(gpt, document))
    assert lm.ablate(text)[0] == loss
    assert lm.attention(text).surprise[1:].mean().item() * math.log(2) == loss


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("tokens", [13, 90])
@pytest.mark.parametrize("network", [GPT, Capped])
@torch.no_grad()
def test_long_windows_are_scored_in_parts(variant, tokens, network, monkeypatch):
    gpt = randomise(network(ModelConfig(context=40, **VARIANTS[variant])))
    ids = torch.randint(256, (121,))
    whole, sizes = plain_loss(gpt, ids.unfold(0, 41, 40)) * 120, []
    gpt.head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    monkeypatch.setattr(inspection.scoring, "MOST_LOGITS", tokens * 256)
    monkeypatch.setattr(inspection.scoring, "CPU_LOGITS", tokens * 256)
    assert total_nats(gpt, ids.numpy()) == pytest.approx(whole, rel=1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        assert total_nats(gpt, ids.numpy()) == pytest.approx(whole, rel=1e-2)
    assert network is Capped or max(sizes) <= tokens * 256


def test_items_are_scored_one_by_one_and_their_padding_is_not():
    gpt, items = randomise(GPT(ModelConfig(context=8))), [[0, 5, 6, 0], [0, 7, 0], [0, 1, 2, 3, 4]]
    expected = sum(plain_loss(gpt, torch.tensor([item])) * (len(item) - 1) for item in items)
    tokens = np.array([0, 5, 6, 0, 7, 0, 1, 2, 3, 4])
    assert total_nats(gpt, tokens, opening=0) == pytest.approx(expected, rel=1e-5)
