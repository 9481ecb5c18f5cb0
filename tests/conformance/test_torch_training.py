"""`Trainer.from_torch` against PyTorch's own training."""

import copy

import anekit
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

CPU = {"device": "cpu", "threads": 1}
SIM = {"device": "sim", "chip": "m4"}


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom = block(1, 4), block(4, 8), block(8, 8)
        self.resize = nn.Upsample(scale_factor=2, mode="bilinear")
        self.merge = nn.Sequential(nn.Conv2d(16, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.widen = nn.ConvTranspose2d(8, 4, 2, 2)
        self.head = nn.Sequential(block(8, 4), nn.Conv2d(4, 3, 1))

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = self.bottom(middle[:, :, ::2, ::2])
        middle = self.merge(torch.cat([self.resize(bottom), middle], 1))
        return self.head(torch.cat([self.widen(middle), top], 1))


def unet():
    """Each pixel's class follows from its brightness, and the first row does not count."""
    images = torch.randn(20, 2, 1, 16, 16)
    classes = (images[:, :, 0] > -0.4).long() + (images[:, :, 0] > 0.4)
    classes[:, :, 0] = 255
    return UNet(), nn.CrossEntropyLoss(ignore_index=255), list(zip(images, classes, strict=True))


def cnn():
    """The class is the brightest channel."""
    module = nn.Sequential(
        *(block(3, 8), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.GELU()),
        *(nn.Conv2d(8, 8, 1), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32, 3)),
    )
    classes = torch.randint(3, (20, 8))
    images = torch.randn(20, 8, 3, 16, 16) + F.one_hot(classes)[..., None, None]
    return module, F.cross_entropy, list(zip(images, classes, strict=True))


def pytorch_steps(module, loss, batches, lr):
    """The losses and the gradients' norms, with the trainer's default decay and clipping."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    matrices = {"params": [parameter for parameter in trained if parameter.dim() >= 2]}
    vectors = {"params": [parameter for parameter in trained if parameter.dim() < 2], "weight_decay": 0}
    optimizer = torch.optim.AdamW([matrices, vectors], lr)
    figures = []
    for batch in batches:
        optimizer.zero_grad()
        value = module(**batch).loss if loss is None else loss(module(*batch[:-1]), batch[-1])
        value.backward()
        figures.append((value.item(), nn.utils.clip_grad_norm_(trained, 1).item()))
        optimizer.step()
    return np.array(figures)


def our_steps(trainer, batches):
    return np.array([(step.loss, step.gradient_norm) for step in map(trainer.step, batches)])


def follow(module, loss, batches, lr=1e-2):
    """Trains both ways, and compares the steps and then the modules in evaluation mode."""
    twin = copy.deepcopy(module)
    trainer = anekit.Trainer.from_torch(module, batches[0], loss=loss, lr=lr, **CPU)
    ours = our_steps(trainer, batches)
    theirs = pytorch_steps(twin, loss, batches, lr)
    np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-5)
    assert trainer.write_back() is module and module.training
    for (name, buffer), wanted in zip(module.named_buffers(), twin.buffers(), strict=True):
        torch.testing.assert_close(buffer, wanted, rtol=2e-3, atol=1e-4, msg=name)
    batch = batches[0]
    for each in (module.eval(), twin.eval()):
        value = each(**batch).loss if loss is None else loss(each(*batch[:-1]), batch[-1])
        assert trainer.loss(batch) == pytest.approx(value.item(), rel=2e-3)
    return trainer, np.abs(ours - theirs)[:, 0].max()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("make", [unet, cnn])
def test_twenty_steps_follow_pytorch(make, figure):
    _, distance = follow(*make())
    figure(f"losses within {distance:.1e}")


@pytest.mark.parametrize("make", [unet, cnn])
def test_learns_on_the_engine(make, figure):
    module, loss, batches = make()
    trainer = anekit.Trainer.from_torch(module, batches[0], loss=loss, lr=1e-2, **SIM)
    # Any unfolding or pooling on the host would add a dispatch for each layer and pass.
    assert trainer.cost.engine_mac_fraction == 1 and trainer.cost.dispatches <= 6
    ours = our_steps(trainer, batches)
    theirs = pytorch_steps(module, loss, batches, 1e-2)
    figure(f"{ours[0, 0]:.3f} to {ours[-1, 0]:.3f}, and PyTorch to {theirs[-1, 0]:.3f}")
    np.testing.assert_allclose(ours[0], theirs[0], rtol=0.02)
    assert ours[-1, 0] < 0.7 * ours[0, 0] and abs(ours[-1, 0] - theirs[-1, 0]) < 0.05
    assert trainer.loss(batches[0]) == pytest.approx(
        loss(module.eval()(batches[0][0]), batches[0][1]).item(), abs=0.05
    )


def test_a_batch_wider_than_the_chip_stays_on_the_engine():
    module = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.ConvTranspose2d(2, 1, 2))
    batch = (torch.randn(3, 1, 80, 80), torch.randn(3, 1, 81, 81))
    trainer = anekit.Trainer.from_torch(module, batch, nn.MSELoss(), device="sim", chip="m1")
    assert trainer.cost.engine_mac_fraction == 1
    follow(module, nn.MSELoss(), [batch] * 2)


def test_a_long_signal_is_averaged():
    module = nn.Sequential(nn.Conv1d(1, 2, 20), nn.Tanh(), nn.AvgPool1d(3, 2, 1))
    follow(module, nn.MSELoss(), [(torch.randn(1, 1, 2019), torch.randn(1, 2, 1000))] * 2)


class Around(nn.Module):
    """Something between two trained layers, so that gradients pass through it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.before = nn.Conv2d(2, 4, 1)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.inner(self.before(x)) * self.gain


class Recurrent(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        self.layer = kind(6, 3, batch_first=True, bidirectional=True, **settings)

    def forward(self, x):
        return self.layer(x[:, 0])[0]


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        if self.training:
            with torch.no_grad():
                self.mean = 0.5 * self.mean + x.mean((0, 1, 2))
        return x - self.mean


def overwritten(x):
    x = x.clone()
    x[:, 0] = x[:, 1] * 2
    return x


LAYERS = {
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, groups=2),
    "frozen": lambda: nn.Sequential(nn.Conv2d(4, 2, 3, 2), nn.ConvTranspose2d(2, 2, 3)).requires_grad_(False),
    "reflected": lambda: nn.Conv2d(4, 2, 3, padding=2, dilation=2, padding_mode="reflect"),
    "volume": lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 2), nn.MaxPool3d(2)),
    "nearest": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.Upsample((7, 5))),
    "smooth": lambda: nn.Sequential(
        nn.Upsample((9, 4), mode="bilinear"), nn.Upsample((5, 7), mode="bicubic")
    ),
    "adaptive": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((4, 5)), nn.PixelShuffle(2), nn.PReLU(), nn.ELU()),
    "norms": lambda: nn.Sequential(
        nn.Mish(),
        nn.BatchNorm2d(4, momentum=None),
        nn.Hardswish(),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.RMSNorm(6),
    ),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
    "attention": lambda: nn.Sequential(
        nn.Flatten(1, 2), nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
    ),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "stacked": lambda: Recurrent(nn.LSTM, num_layers=2, dropout=1e-9),
    "spelt": lambda: nn.Sequential(
        nn.ChannelShuffle(2), nn.Threshold(0.1, 2), nn.Flatten(2), nn.AdaptiveAvgPool1d(5)
    ),
    "bilinear": lambda: lambda x: F.bilinear(x.expm1(), x.mT, x[0, :2]),
    "average": Average,
    "detached": lambda: lambda x: x * x.detach().flatten(1).view_as(x) + (x.round() - x).detach(),
    "indexed": lambda: (
        lambda x: F.normalize(overwritten(x).flip(3)[..., [0, 2, 2]].cumsum(2).repeat(1, 2, 1, 1))
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_follows_pytorch(name):
    module = Around(LAYERS[name]())
    images = torch.randn(3, 2, 2, 6, 6)
    shape = copy.deepcopy(module)(images[0]).shape
    follow(module, nn.MSELoss(), [(image, torch.randn(shape)) for image in images])


LOSSES = {
    "logits": (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])), lambda: torch.rand(5, 3)),
    "smoothed": (
        nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), ignore_index=1, label_smoothing=0.1),
        lambda: torch.arange(5) % 3,
    ),
    "weighted": (
        nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), reduction="sum"),
        lambda: torch.arange(5) % 3,
    ),
    "margins": (
        lambda y, other: (
            F.soft_margin_loss(y, other.sign())
            + F.margin_ranking_loss(y, other, other.sign(), margin=0.5)
            + F.cosine_embedding_loss(y, other, other[:, 0].sign())
            + F.triplet_margin_loss(y, other, -other, swap=True)
        ),
        lambda: torch.randn(5, 3),
    ),
    "soft": (nn.CrossEntropyLoss(), lambda: torch.rand(5, 3).softmax(1)),
    "sum": (
        lambda y, wanted: (
            F.binary_cross_entropy(y.sigmoid(), wanted) + F.smooth_l1_loss(y, wanted) + F.l1_loss(y, wanted)
        ),
        lambda: torch.rand(5, 3),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_follows_pytorch(name):
    loss, target = LOSSES[name]
    follow(
        nn.Linear(4, 3),
        loss,
        [(10 * torch.randn(5, 4) if name == "logits" else torch.randn(5, 4), target()) for _ in range(3)],
    )


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4, padding_idx=0)
        self.norms = nn.Sequential(nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused = nn.Linear(4, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.norms(self.frozen(self.embedding(tokens)))).transpose(1, 2)


def test_tied_frozen_unused_and_equal_parameters_and_a_short_batch():
    module = Tied()
    before = copy.deepcopy(module.state_dict())
    batches = [(torch.randint(7, (rows, 5)), torch.randint(7, (rows, 5))) for rows in (4, 4, 3, 4, 3)]
    trainer, _ = follow(module, nn.CrossEntropyLoss(), batches)
    norms = {f"norms.{index}.{part}" for index in (0, 2) for part in ("weight", "bias")}
    assert trainer.parameters().keys() == {"embedding.weight", *norms} and trainer.steps == 5
    changed = {name for name, value in module.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {"embedding.weight", "head.weight", *norms}


def test_a_hugging_face_model_gives_its_own_loss():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    module = LlamaForCausalLM(LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes))
    batches = []
    for length, tokens in enumerate(torch.randint(11, (3, 2, 6))):
        mask = torch.arange(6) < torch.tensor([[6], [6 - length]])
        batches.append(
            {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}
        )
    follow(module, None, batches)


class Dropping(nn.Module):
    def __init__(self, drop):
        super().__init__()
        self.drop = drop
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.drop(x * self.gain, self.training)


DROPOUTS = {
    "elements": lambda x, training: F.dropout(x, 0.25, training),
    "channels": lambda x, training: F.dropout2d(x, 0.25, training),
    "attention": lambda x, training: F.scaled_dot_product_attention(x, x, x, dropout_p=0.25 * training),
    "paths": lambda x, training: x * x.new_empty(x.shape).bernoulli_(0.75).div_(0.75) if training else x,
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_keeps_its_rate_and_its_seed(name):
    ones = torch.ones(100, 100, 1, 1)

    def losses(seed):
        trainer = anekit.Trainer.from_torch(
            Dropping(DROPOUTS[name]), ones, lambda y: y.square().mean(), lr=0, seed=seed, **CPU
        )
        assert trainer.loss(ones) == pytest.approx(1)
        return [trainer.step(ones).loss for _ in range(2)]

    first = losses(1)
    # Three quarters of the elements are 4 / 3.
    assert first == pytest.approx([4 / 3] * 2, abs=0.03) and first[0] != first[1]
    assert first == losses(1) != losses(2)


@pytest.mark.parametrize("options", [CPU, SIM], ids=["cpu", "sim"])
def test_a_checkpoint_resumes_bit_for_bit(options, tmp_path):
    batches = [(torch.randn(6, 4), torch.randn(6, 2)) for _ in range(6)]

    def start(activation=nn.ReLU, **own):
        module = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), activation(), nn.Dropout(), nn.Linear(8, 2)
        )
        return anekit.Trainer.from_torch(module, batches[0][0], nn.MSELoss(), warmup=5, **own, **options)

    unbroken = start(seed=7)
    our_steps(unbroken, batches[:3])
    unbroken.save_checkpoint(tmp_path / "half")
    resumed = start()
    resumed.load_checkpoint(tmp_path / "half")
    assert [resumed.step(*batch) for batch in batches[3:]] == [unbroken.step(batch) for batch in batches[3:]]
    resumed.save_checkpoint(tmp_path / "resumed")
    unbroken.save_checkpoint(tmp_path / "unbroken")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()
    with pytest.raises(anekit.InputError, match="another model"):
        start(nn.Tanh).load_checkpoint(tmp_path / "half")


def test_a_branch_on_a_value_is_warned_of():
    module = Around(lambda x: x if x.shape[0] > 0 and x.sum() > 0 else -x)
    with pytest.warns(RuntimeWarning, match="Python reads a tensor's value") as caught:
        anekit.Trainer.from_torch(module, torch.randn(1, 2, 3, 3), torch.mean, **CPU)
    assert [warning.filename for warning in caught if warning.category is RuntimeWarning] == [__file__]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("inner", "loss", "message"),
    [
        (Reversed.apply, torch.mean, "`Reversed` has a `backward` of its own"),
        (lambda x: x + x.data.clamp_(0), torch.mean, "in place"),
        (lambda x: x[x > 0], torch.mean, "multiply by the mask"),
        (torch.relu, None, "must be a tensor of one number"),
        (torch.relu, lambda y, wanted: y.mean(), r"the loss's targets \(wanted\)"),
        (torch.relu, nn.MSELoss, "give an instance"),
        (torch.relu, lambda y: y.detach().mean(), "nothing to train"),
        (torch.relu, lambda y: y.prod(), "`reduce_prod` has no gradient"),
    ],
)
def test_what_cannot_be_trained_is_refused(inner, loss, message):
    with pytest.raises(anekit.InputError, match=message):
        anekit.Trainer.from_torch(Around(inner), torch.randn(1, 2, 3, 3), loss, **CPU)
