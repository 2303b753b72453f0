"""The manual's recipes for Trainer and Opacus give what nn.Linear would."""

import contextlib
import os
import re

import pytest
import torch
from support import ROOT
from torch import nn
from torch.testing import assert_close

import sparse_linear as sl

os.environ["HF_HUB_OFFLINE"] = "1"

import opacus
import transformers

PAGE = (ROOT / "docs/integrations.md").read_text()
pytestmark = [
    pytest.mark.filterwarnings("ignore:'pin_memory' argument is set:UserWarning"),
    pytest.mark.filterwarnings("ignore:Secure RNG turned off:UserWarning"),
    pytest.mark.filterwarnings("ignore:Full backward hook is firing:UserWarning"),
]


def run_recipe(heading, folder):
    """Runs the page's first block and that section's, and gives their variables."""
    names = {}
    for text in (PAGE, PAGE.partition(f"## {heading}\n")[2]):
        with contextlib.chdir(folder):
            exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    return names


@pytest.fixture(scope="module")
def hugging_face(tmp_path_factory):
    return run_recipe("Hugging Face Trainer", tmp_path_factory.mktemp("trainer"))


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return run_recipe("Opacus", tmp_path_factory.mktemp("opacus"))


@pytest.mark.parametrize(("max_norm", "accumulation"), [(0.05, 1), (0.05, 2), (0, 1)])
@pytest.mark.usefixtures("defer_small_weights")
def test_trainer_clips_evaluates_and_resumes(hugging_face, tmp_path, max_norm, accumulation):
    x = torch.randn(24, 200) * (torch.rand(24, 200) < 0.02)
    y, start = torch.randint(2, (24,)), nn.Linear(200, 2).state_dict()

    def trained(is_sparse, folder, checkpoint=None):
        model = hugging_face["BagOfWords"]()
        model.layer = sl.SparseLinear(200, 2) if is_sparse else nn.Linear(200, 2)
        if checkpoint is None:
            model.layer.load_state_dict(start)
        dataset = sl.data.SparseDataset(x.to_sparse() if is_sparse else x, y)
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=8,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=accumulation,
            max_grad_norm=max_norm,
            weight_decay=0.1,
            save_steps=4,
            logging_steps=1,
            report_to="none",
            use_cpu=True,
        )
        sparse = (sl.optim.AdamW, {"lr": 0.01, "updates": "deferred"})
        pending = []

        class Watch(transformers.TrainerCallback):
            def on_optimizer_step(self, *_, optimizer, **__):
                if is_sparse:
                    pending.append(optimizer.optimizer.pending_steps(model.layer.weight))

        trainer = transformers.Trainer(
            model,
            arguments,
            hugging_face["named_batch"],
            dataset,
            dataset,
            optimizer_cls_and_kwargs=sparse if is_sparse else (torch.optim.AdamW, {"lr": 0.01}),
            callbacks=[Watch],
        )
        trainer.train(checkpoint)
        assert not is_sparse or max(pending) == 4  # since the last checkpoint
        norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
        weight = model.layer.weight.T if is_sparse else model.layer.weight
        logits = trainer.predict(dataset).predictions
        return weight, torch.tensor([*norms, trainer.evaluate()["eval_loss"]]), logits

    dense = trained(False, "dense")
    assert len(dense[1]) == 9
    assert dense[1].min() > max_norm
    assert_close(trained(True, "sparse"), dense)
    assert_close(trained(True, "resumed", str(tmp_path / "sparse/checkpoint-4")), dense)


def private_step(layer, x, mode, noise=0.0):
    """Gives the layer's per-sample gradients, if the mode keeps them, and then its final ones."""
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    model, optimizer, *criterion, _ = opacus.PrivacyEngine().make_private(
        module=layer,
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        data_loader=torch.utils.data.DataLoader([(0,)] * 6, batch_size=6),
        noise_multiplier=noise,
        max_grad_norm=0.5,
        grad_sample_mode=mode,
    )
    out = model(x).flatten(1)
    (*criterion, nn.functional.cross_entropy)[0](out, torch.arange(len(out)) % 2).backward()
    each = [getattr(p, "grad_sample", None) for p in layer.parameters()]
    torch.manual_seed(0)
    optimizer.step()
    return each, [p.grad.to_dense() for p in layer.parameters()]


def with_repeats(x):
    halves = (x / 2).to_sparse()
    indices, values = halves.indices().repeat(1, 2), halves.values().repeat(2)
    return torch.sparse_coo_tensor(indices, values, x.shape)


@pytest.mark.parametrize("shape", [(6, 9), (6, 2, 9)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.usefixtures("private")
def test_per_sample_gradients_are_linears(shape, bias):
    linear, x = nn.Linear(9, 3, bias), torch.randn(shape).relu()
    ours, _ = private_step(sl.SparseLinear.from_linear(linear), with_repeats(x), "hooks")
    theirs, _ = private_step(linear, x, "hooks")
    assert_close([ours[0].mT, *ours[1:]], theirs)


FORMS = {"dense": torch.clone, "coo": with_repeats, "batch": sl.as_batch}
WORKING = {("functorch", "dense")} | {(m, f) for m in ("hooks", "ghost") for f in ("dense", "coo")}


@pytest.mark.parametrize("mode", ["hooks", "ghost", "functorch", "ew"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.usefixtures("private")
def test_each_mode_is_right_or_raises(mode, form, sparse_grad):
    linear, x = nn.Linear(9, 3), torch.randn(6, 9).relu()
    x[:, 0] = 0
    layers = [sl.SparseLinear.from_linear(linear, sparse_grad=sparse_grad) for _ in range(2)]
    try:
        _, (of_weight, of_bias) = private_step(layers[0], FORMS[form](x), mode)
        _, (noisy, _) = private_step(layers[1], FORMS[form](x), mode, noise=1.0)
    except (RuntimeError, AttributeError, TypeError, ValueError):  # as Opacus or vmap words it
        if (mode, form) in WORKING and not sparse_grad:
            raise
    else:
        assert_close([of_weight.T, of_bias], private_step(linear, x, "hooks")[1])
        assert (noisy != of_weight).all()  # the untouched row too


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_an_empty_poisson_batch_gives_no_gradient(private, mode):
    collate = opacus.data_loader.wrap_collate_with_empty(collate_fn=private["tensor_batch"])
    collate([private["dataset"][0]])
    x, _ = collate([])
    _, gradients = private_step(sl.SparseLinear(x.shape[1], 2), x, mode)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.usefixtures("private")
def test_what_opacus_cannot_take():
    with pytest.raises(ValueError, match="one row"):
        private_step(sl.SparseLinear(9, 3), torch.ones(6, 2, 9).to_sparse(), "ghost")
    with pytest.raises(NotImplementedError, match="buffers"):
        private_step(sl.SparseLinear(3, 3), torch.ones(6, 3), "hooks")


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.filterwarnings("ignore:::lightning", "ignore::FutureWarning")
@pytest.mark.usefixtures("defer_small_weights")
def test_lightning_clips_and_keeps_rows_deferred(tmp_path, algorithm):
    recipe, weights = run_recipe("Lightning", tmp_path), []
    for kind, options in ((sl.optim.AdamW, {"updates": "deferred"}), (torch.optim.AdamW, {})):
        torch.manual_seed(0)
        model = recipe["Classifier"]()
        optimizer = kind(model.parameters(), 0.1, **options)
        model.configure_optimizers = lambda optimizer=optimizer: optimizer
        clipping = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm}
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        pending = []
        optimizer.register_step_post_hook(
            lambda o, *_, w=model.layer.weight, pending=pending: pending.append(
                isinstance(o, sl.optim.AdamW) and o.pending_steps(w)
            )
        )
        trainer = recipe["lightning"].Trainer(max_steps=4, accelerator="cpu", **clipping, **quiet)
        trainer.fit(model, sl.data.SparseLoader(recipe["dataset"], batch_size=1))
        assert not options or pending == [1, 2, 3, 4]
        weights.append(model.layer.weight)
    assert_close(*weights)
