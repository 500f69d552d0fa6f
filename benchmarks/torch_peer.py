"""The same workloads under `torch.compile`, with its `activation_memory_budget`."""

import statistics
import time
from collections.abc import Callable

import torch
import torch._functorch.config
import torchvision
from methods import WARM_UP_STEPS, Phases, Task
from torch import nn
from torch.nn import functional
from workloads import GPT2_SMALL


class _Block(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        width, self.fused = GPT2_SMALL.width, fused
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.heads, self.merge, self.widen, self.narrow = (
            nn.Linear(inputs * width, outputs * width, bias=False)
            for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.heads(self.norms[0](x).to(x.dtype)).unflatten(-1, (3, GPT2_SMALL.heads, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            # As XLA's attention does, with the scores in memory and a softmax in float32.
            scores = (query @ key.mT).float() * query.shape[-1] ** -0.5
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
            mixed = scores.masked_fill(later, -torch.inf).softmax(-1).to(value.dtype) @ value
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        widened = self.widen(self.norms[1](x).to(x.dtype))
        return x + self.narrow(functional.gelu(widened, approximate="tanh"))


class _Gpt(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        size = GPT2_SMALL
        self.embedding = nn.Parameter(0.02 * torch.randn(size.vocabulary, size.width))
        self.positions = nn.Parameter(0.02 * torch.randn(size.tokens, size.width))
        self.blocks = nn.Sequential(*(_Block(fused) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width, bias=False)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            x = (functional.embedding(text[:, :-1], self.embedding) + self.positions).bfloat16()
            logits = self.norm(self.blocks(x)) @ self.embedding.T
        return functional.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())


def _training_step(task: Task) -> Callable[[], None]:
    clips = task.workload != "resnet50"
    if clips:
        model = _Gpt(task.workload == "gpt2-cudnn").cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
        shape = task.batch_size, GPT2_SMALL.tokens + 1
        batch, loss = (torch.randint(GPT2_SMALL.vocabulary, shape, device="cuda"),), model
    else:
        model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4, fused=True)
        images = torch.randint(
            256, (task.batch_size, 3, 224, 224), dtype=torch.uint8, device="cuda"
        )
        batch = images, torch.randint(1000, (task.batch_size,), device="cuda")

        def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            pixels = (images / 64).contiguous(memory_format=torch.channels_last)
            return functional.cross_entropy(model(pixels), labels)

    compiled = torch.compile(loss)

    def step() -> None:
        compiled(*batch).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    return step


def compiled(task: Task, share: float) -> Phases:
    """Its memory is the most that PyTorch had allocated in a step, holes left out."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    torch._functorch.config.activation_memory_budget = share
    step = _training_step(task)

    def timed() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    first = timed()
    torch.cuda.empty_cache()
    yield {"first_seconds": first}
    timed()
    torch.cuda.reset_peak_memory_stats()
    seconds = [timed() for _ in range(WARM_UP_STEPS + task.steps)]
    yield {
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "step_seconds": statistics.median(seconds[WARM_UP_STEPS:]),
    }
