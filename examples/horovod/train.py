"""An ordinary Horovod script. It knows nothing of Roundel, and needs no horovodrun, mpirun or ssh."""

import horovod.torch as hvd
import torch

hvd.init()
torch.manual_seed(hvd.rank())
truth = torch.arange(8.0)
model = torch.nn.Linear(8, 1, bias=False)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

for _ in range(100):
    inputs = torch.randn(32, 8)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs).squeeze(1), inputs @ truth).backward()
    optimizer.step()

weights = hvd.allgather(model.weight.detach())
print(f"rank {hvd.rank()} of {hvd.size()}: error {(weights - truth).abs().max():.4f}, spread {weights.std(0).max()}")
