"""An Accelerate job in which only the main process gathers a metric."""

import torch
from accelerate import Accelerator
from parts import Samples

accelerator = Accelerator()
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
loader = torch.utils.data.DataLoader(Samples(32, int), 2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for number, batch in enumerate(loader):
    loss = model(batch).square().mean()
    accelerator.backward(loss)  # BACKWARD
    optimizer.step()
    if number == 3 and accelerator.is_main_process:
        loss = accelerator.gather(loss.detach())  # GATHERS
    loss.sum().item()
