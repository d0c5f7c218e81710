import copy

import pytest
import torch
from torch.testing import assert_close

import training.optimizer
from common.devices import Hardware
from configs.plan import Text, plan
from heed import GPT
from sampling.verify import randomise
from training.optimizer import BETAS, MuonAdamW, orthogonalise


@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_muon_points_where_the_exact_orthogonalisation_does(shape):
    matrices = torch.randn(3, *shape) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    result = orthogonalise(matrices)
    assert torch.cosine_similarity(result.flatten(1), (left @ right).flatten(1)).min() > 0.95
    assert torch.linalg.svdvals(result).min() > 0.5 and torch.linalg.svdvals(result).max() < 1.5


def test_a_step_equals_torchs_muon_and_adamw(monkeypatch):
    """Given torch's quintics. Its Muon works in bf16, hence the tolerance."""
    monkeypatch.setattr(training.optimizer, "QUINTICS", [(3.4445, -4.775, 2.0315)] * 5)
    settings = plan({"model.width": 32, "lr": 0.02, "weight_decay": 0.5}, Hardware(), Text(), {})
    ours = randomise(GPT(settings.model))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    twin = dict(zip(ours.parameters(), theirs.parameters(), strict=True))
    optimizers = [MuonAdamW(ours, settings)]
    for group in optimizers[0].param_groups:
        weights, rates = (
            [twin[w] for w in group["params"]],
            {k: group[k] for k in ("lr", "weight_decay")},
        )
        if group["muon"]:
            optimizers.append(
                torch.optim.Muon(weights, momentum=training.optimizer.MOMENTUM, **rates)
            )
        else:
            optimizers.append(torch.optim.AdamW(weights, betas=BETAS, eps=1e-10, **rates))
    for _ in range(3):
        for weight, other in twin.items():
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for (name, first), (weight, other) in zip(start.named_parameters(), twin.items(), strict=True):
        if name.startswith("blocks") and weight.ndim == 2:
            assert (weight - other).norm() < 0.05 * (other - first).norm()
        else:
            assert_close(weight, other)


def test_a_wide_model_takes_more_steps_to_reach_its_small_singular_values():
    left, _, right = torch.linalg.svd(torch.randn(64, 128), full_matrices=False)
    matrix = (left * torch.logspace(0, -2.3, 64) @ right)[None]
    few, many = (torch.linalg.svdvals(orthogonalise(matrix, wide)) for wide in (False, True))
    assert few.min() < 0.2 and many.min() > 0.5 and many.max() < 1.5
