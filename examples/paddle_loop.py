"""A plain Paddle loop with ragged batches. Run it with python, or with paddle.distributed.launch."""

import paddle
import paddle.distributed as dist

import accum

paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(4, 32), paddle.nn.Tanh(), paddle.nn.Linear(32, 1))
rank, ranks = dist.get_rank(), dist.get_world_size()
if ranks > 1:
    dist.init_parallel_env()
    model = paddle.DataParallel(model)
scheduler = paddle.optimizer.lr.ExponentialDecay(0.02, 0.99)
optimizer = paddle.optimizer.AdamW(scheduler, parameters=model.parameters())
batches = [paddle.randn([1 + i % 7, 4]) for i in range(101)][rank::ranks]

acc = accum.Accumulator(model, optimizer, acc_freq=4, scheduler=scheduler, max_grad_norm=1.0)
for epoch in range(5):
    for x in batches:
        with acc.micro_step() as step:
            loss = paddle.nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
            step.backward(loss, weight=len(x))
    acc.flush()
    with acc.paused(), paddle.no_grad():
        x = paddle.randn([256, 4])
        error = paddle.nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True)).item()
    if rank == 0:
        print(f"epoch {epoch}: {acc.counters.updates} updates, validation loss {error:.3f}")
