"""An SGLang plug-in for the LoRA test. SGLang's LoRA code pins memory, which needs a GPU driver."""

import torch


def install():
    def without_pinning(make):
        return lambda *args, **options: make(*args, **{**options, "pin_memory": False})

    torch.tensor, torch.zeros = map(without_pinning, (torch.tensor, torch.zeros))
    torch.Tensor.pin_memory = lambda tensor: tensor
