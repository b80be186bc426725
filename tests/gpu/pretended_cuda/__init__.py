"""Runs a PyTorch program through its CUDA branches on the CPU, and counts what a GPU would charge for.

    python -m gpu.pretended_cuda [--memory 200M] [--report counts.json] (-m MODULE | SCRIPT) ARGS...

Every tensor really lies on the CPU. Those that the program made for the host are marked, and all others say
that they are on `cuda:0`. As on a GPU, it is an error to mix the two in a call, to read the device through
NumPy, or to allocate more than `--memory`. It is also an error to read a copy that may not have arrived yet.

The report has counts for `before_first_step` of an optimizer, and for each of the later `steps`. `setup` is
the part of the first that came before an optimizer was made. Beside them are `peak_memory`, in bytes, and
`failed_allocations`.

    kernels             operations on the device, apart from views and bare allocations
    waits               times that the host waited for the device: reads, and results of unknown shape
    places              how many of those waits each line of the program caused
    uploads             copies to the device, of any kind. They do not count as waits.
    overlapped_uploads  those of them that came from pinned memory and did not block

It proves nothing of streams, NCCL, `torch.compile`, fragmented memory or speed. TorchScript's operations are
counted, but their devices are not checked.

device.py has the counts and the memory, tensors.py where each tensor lies, and runtime.py `torch.cuda`.
"""
