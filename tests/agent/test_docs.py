import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/agent.md"])
def test_the_first_example_runs(collector, page, tmp_path, monkeypatch):
    model, mask = torch.nn.Linear(1, 4), torch.ones(2, 4)

    def logprobs():
        return model(torch.ones(2, 1)).log_softmax(dim=1)

    def roll_out():
        return logprobs().detach(), logprobs().detach(), mask, torch.tensor([0.0, 1.0]), torch.tensor([-1.0, 1.0])

    names = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.01),
        "config": {"lr": 0.01},
        "total_steps": 3,
        "updates_per_step": 2,
        "push_weights_to_sampler": lambda: None,
        "roll_out": roll_out,
        "forward": lambda *_: (logprobs(), -logprobs()[0, 0]),
    }
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    run = collector.get(names["agent"].run_id)
    assert (run["state"], run["step"], run["on_critical"]) == ("finished", 3, "recover")
    assert {"grad_norm", "token_mult_prob_error", "loss"} <= set(run["series"])


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([\w./-]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
