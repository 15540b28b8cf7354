"""What to try for each cause: one step a line, best first."""


def _steps(*steps: str) -> str:
    return "\n".join(steps)


_WHO_ELSE = "Run nvidia-smi to see what else is using the card."
_SMALLER = "Run again with a much smaller batch. If that works, it was memory."

LIVE_TENSORS = _steps(
    "If it failed in the first steps, lower the batch size, and accumulate gradients to keep the "
    "same training.",
    "If it failed after many steps, look for tensors that are kept (stored outputs, hooks, "
    "evaluation without torch.no_grad()), or for one unusually long batch.",
    "If one sample does not fit, use mixed precision or activation checkpointing. If the weights "
    "and optimizer state do not, freeze, offload or shard them.",
)
NEAR_MISS = (
    "If you are only just short, PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may win back "
    "part of the {gaps} that is reserved and unused."
)
WATERMARK = (
    "PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 only lifts a safety limit. It adds no memory, and the "
    "Mac may freeze."
)
HUGE_REQUEST = _steps(
    "Print the shapes at the traceback's last line. An accidental broadcast, such as (n, 1) "
    "against (n,), or a wrong size makes tensors like this.",
    "If the shape is meant, compute it in chunks, or shrink the batch, length or resolution. For "
    "attention, use scaled_dot_product_attention.",
)
FRAGMENTATION = _steps(
    "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the process starts (PyTorch 2.1 "
    "or later; not every platform has it).",
    "Make sizes repeat: pad lengths to a few buckets, and run the largest batch first.",
    "As a last resort, try max_split_size_mb. empty_cache() will not help: the allocator emptied "
    "its cache before it raised this.",
)
OTHER_PROCESS = _steps(
    "Run nvidia-smi (rocm-smi on AMD), and stop by its PID any process of yours that is left "
    "over, such as an old notebook kernel.",
    "On a shared machine, choose a free card with CUDA_VISIBLE_DEVICES.",
    "With several ranks, see that each uses its own card: torch.cuda.set_device(local_rank), and "
    'torch.load(..., map_location="cpu").',
    "If this is the only process, a library in it, such as TensorFlow or JAX, has the memory.",
)
OTHER_LIBRARY = _steps(
    "Look for TensorFlow, JAX, CuPy or ONNX Runtime among the imports. Keep it off the GPU, or "
    "stop it from reserving most of the card.",
    "In a distributed job, count the process groups: each has NCCL buffers of its own.",
)
METAL = _steps(
    "Keep input shapes fixed, by padding to a few sizes: Metal caches a graph for each shape.",
    "Restart the process, close other heavy applications, and lower the batch size.",
    WATERMARK,
)
MEMORY_CAP = _steps(
    "Find the call of set_per_process_memory_fraction, in your code or your framework's, or "
    "per_process_memory_fraction in the allocator's settings. Raise it if the card is yours.",
    "If the cap must stay, treat it as the size of the card, and lower the batch size.",
)
REFUSED_WITH_ROOM = _steps(
    "Watch the host's RAM. On Windows and WSL, GPU memory needs room in RAM or the page file too.",
    f"{_WHO_ELSE} A process may have let go of its memory just after the refusal.",
    "Look for a limit from outside PyTorch: ulimit -v, a shared or virtual GPU, or a largest size "
    "for one allocation.",
)
NO_FIGURES = _steps(
    _WHO_ELSE,
    "Print torch.cuda.memory_summary() where it fails, and compare allocated with reserved.",
    "If the card is yours alone, lower the batch size.",
)
HOST_MEMORY = _steps(
    "Watch RAM while it runs, against the limit of your container or job if there is one.",
    "Lower num_workers and prefetch_factor, and load samples as they are needed.",
    "If RAM climbs with every step, look for a list that keeps tensors or whole batches.",
)
HOST_REQUEST = _steps(
    "Print the shapes at the traceback's last line. If one is a mistake, mend it; if not, work in "
    "chunks or with a smaller batch.",
    "If this was meant to run on the GPU, check the tensors' device.",
)
KILLED = _steps(
    "Confirm it: look for 'Out of memory' in dmesg, or in your scheduler's record of the job.",
    HOST_MEMORY,
)
SHARED_MEMORY = _steps(
    "Run df -h /dev/shm. In Docker, raise it with --shm-size=8g.",
    "Lower num_workers, prefetch_factor or the batch size. num_workers=0 needs no shared memory.",
)
PAGE_FILE = _steps(
    "Lower num_workers: on Windows each worker loads its own copy of PyTorch's libraries.",
    "Enlarge the page file.",
)
PINNED = _steps("Try pin_memory=False.", HOST_MEMORY, _WHO_ELSE)
BAD_INDEX = _steps(
    "Run the same batch on the CPU, where the error names the bad value.",
    "Check that labels lie in 0 to classes - 1, and token ids below the embedding's size.",
    "Restart the process, with CUDA_LAUNCH_BLOCKING=1 to get the true line in the traceback.",
)
BAD_KERNEL = _steps(
    "Restart the process, with CUDA_LAUNCH_BLOCKING=1 to get the true line in the traceback.",
    "Run the same batch on the CPU. Suspect custom kernels, and tensors of over 2**31 elements.",
)
KERNEL_LIMIT = "Use smaller block sizes or fewer stages in that kernel, or another implementation."
LIBRARY_FAILED = _steps(
    f"{_WHO_ELSE} {_SMALLER}",
    "Run the same batch on the CPU, to expose a bad index or shape.",
    "Check that PyTorch, CUDA, cuDNN and the driver are versions that belong together.",
)
PEER_FAILED = _steps(
    "Find the first error in the logs of all the ranks, and explain that one.",
    "Run again with NCCL_DEBUG=INFO.",
)
WORKER_DIED = _steps("Run with num_workers=0 to see the real error.", "Watch RAM and /dev/shm.")
OTHER_ERROR = "Read the error itself, and the last line of your own code in its traceback."
PASTE_MORE = "Give the whole error, from 'Traceback' to the end of the log."
