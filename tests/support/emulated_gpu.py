"""GPUs for a machine without any. Tensors are the CPU's, and those "on a GPU" have a tag on their storage.

Every operator is held to CUDA's rules on devices, and NCCL groups are gloo groups that take only what NCCL would.
It counts the host's waits and the live bytes. It knows nothing of kernels, streams or speed.
Call `Gpus.install` in a process of its own, since it patches torch for good.
"""

import concurrent.futures
import contextlib
import functools
import os
import threading
import traceback
import types
import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from farflung.comm.distributed import DistributedTransport
from farflung.engine import capture

PLAIN, HOST = torch._C.TensorBase, torch.device("cpu")
FACTORIES = "arange empty empty_strided eye full linspace ones rand randint randn randperm scalar_tensor tensor zeros"
READ_VALUES = ("_local_scalar_dense", "_linalg_check_errors", "_unique2", "equal", "masked_select", "nonzero")
TAKE_HOST_SCALARS = ("_foreach_add_", "_foreach_mul_", "fill_", "masked_fill", "masked_fill_", "where")
BY_INDEX = ("index", "index_put", "index_put_", "_index_put_impl_")


class DeviceFault(BaseException):
    """No `Exception`, so that it cannot pass for a fast path that failed."""


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        tensor = torch.func.debug_unwrap(getattr(tensor, "local", tensor))  # A sharded tensor has its values there.
        return None if tensor.is_meta or tensor.is_sparse else tensor.untyped_storage()


def home_of(tensor):
    """Its device, or None for what an operator in C++ made with the options of some other tensor."""
    return getattr(storage_of(tensor), "home", HOST)


def is_gpu(device):
    return device is not None and device.type == "cuda"


def hidden(patch):
    """Gives a function that a graph calls as it is, and does not look up in torch by its name."""
    return lambda *args, **options: patch(*args, **options)


class Gpus:
    """`waits` lists where the host waited, and `groups` the environment in which each NCCL group was made."""

    def __init__(self, count):
        self.count, self.current, self.total, self.free, self.cached = count, 0, 80 << 30, 80 << 30, 0
        self.waits, self.groups, self.opened, self.live, self.peak = [], {}, set(), 0, 0
        self.draws = torch.Generator().manual_seed(os.getpid())
        self._races = torch.Generator().manual_seed(os.getpid())

    @classmethod
    def install(cls, count=2):
        gpus = cls(count)
        real = {owner: dict(vars(owner)) for owner in (torch, Tensor)}
        gpus._patch_tensors()
        gpus._hide_from_dynamo(real)
        gpus._patch_cuda()
        gpus._patch_nccl()
        start = threading.Thread.run

        def run(thread):
            with Rules(gpus):
                start(thread)

        threading.Thread.run = run
        gpus.rules = Rules(gpus)  # torch 2.9 crashes if only its stack of modes holds one.
        gpus.rules.__enter__()
        return gpus

    def resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", self.current) if is_gpu(device) and device.index is None else device

    def tag(self, tensor, device):
        if (storage := storage_of(tensor)) is not None:
            if release := getattr(storage, "release", None):
                release()
            storage.home = device
            if is_gpu(device):
                self.opened.add(device.index)
                self._grow(storage.nbytes())
                storage.release = weakref.finalize(storage, self._grow, -storage.nbytes())
        return tensor

    def _grow(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def wait(self, why):
        frames = (f for f, _ in traceback.walk_stack(None) if f"{os.sep}farflung{os.sep}" in f.f_code.co_filename)
        self.waits.append(f"{why} in {next(frames, 'the caller')}")

    @contextlib.contextmanager
    def drawing(self):
        """Inside it, random numbers come from the GPU's generator."""
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.draws.get_state())
        try:
            yield
        finally:
            self.draws.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)

    def shuffled(self, target, axis, index, source):
        """Atomic additions land in any order."""
        order = torch.randperm(index.shape[axis], generator=self._races)
        return target, axis, index.index_select(axis, order), source.index_select(axis, order)

    def _factory(self, make, like):
        @functools.wraps(make)
        def patched(*args, device=None, **options):
            home = self.resolve(device) if device is not None else home_of(args[0]) if like else HOST
            if home and home.type not in ("cpu", "cuda"):
                return make(*args, device=device, **options)
            if is_gpu(home) and options.get("generator"):
                raise DeviceFault(f"{make.__name__} got a generator of the CPU")
            if is_gpu(home) and make.__name__ in ("tensor", "new_tensor"):
                self.wait("a copy of Python's numbers")
            with self.drawing() if is_gpu(home) and not like and "rand" in make.__name__ else contextlib.nullcontext():
                made = make(*args, **options, **({} if device is None else {"device": HOST}))
            return self.tag(made, home)

        return patched

    def _patch_tensors(self):
        def to(tensor, *args, copy=False, **options):
            if args and isinstance(args[0], Tensor):
                args = args[0].device, args[0].dtype, *args[1:]
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args[:3], **options)
            changes = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
            if device is not None and device.type not in ("cpu", "cuda"):
                return PLAIN.to(tensor, device, **changes)
            if device is None or (home := self.resolve(device)) == home_of(tensor):
                return PLAIN.to(tensor, copy=copy or any(args[3:]), **changes)
            if home_of(tensor) and tensor.numel() and not non_blocking:
                self.wait(f"a copy to {home}")
            return self.tag(PLAIN.to(tensor, copy=True, **changes), home)

        def tolist(tensor):
            if tensor.is_cuda:
                self.wait("tolist")
            return PLAIN.tolist(tensor)

        def numpy(tensor, force=False):
            if tensor.is_cuda and not force:
                raise DeviceFault("NumPy cannot view a GPU's memory")
            return PLAIN.numpy(tensor, force=force)

        def deepcopy(tensor, memo, of_the_host=Tensor.__deepcopy__):
            if not tensor.is_cuda:
                return of_the_host(tensor, memo)
            return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))

        def as_tensor(data, dtype=None, device=None, of_the_host=torch.as_tensor):
            return to(
                data if isinstance(data, Tensor) else self.tag(of_the_host(data, dtype=dtype), HOST), device, dtype
            )

        exported = {}

        def to_dlpack(tensor, real=torch.utils.dlpack.to_dlpack):
            capsule = real(tensor)
            exported[id(capsule)] = home_of(tensor)
            return capsule

        def from_dlpack(capsule, real=torch.from_dlpack):
            return self.tag(real(capsule), exported.pop(id(capsule)))

        for name in FACTORIES.split():
            setattr(torch, name, self._factory(getattr(torch, name), like=False))
            for owner, kin in ((torch, f"{name}_like"), (Tensor, f"new_{name}")):
                if hasattr(owner, kin):
                    setattr(owner, kin, self._factory(getattr(owner, kin), like=True))
        torch.as_tensor = as_tensor
        torch.utils.dlpack.to_dlpack, torch.from_dlpack = to_dlpack, from_dlpack
        Tensor.to, Tensor.tolist, Tensor.numpy, Tensor.__deepcopy__ = to, tolist, numpy, deepcopy
        Tensor.cpu, Tensor.cuda = (lambda tensor: to(tensor, "cpu")), (lambda tensor: to(tensor, "cuda"))
        Tensor.is_cuda = property(lambda tensor: is_gpu(home_of(tensor)))
        Tensor.is_cpu = property(lambda tensor: PLAIN.is_cpu.__get__(tensor) and not tensor.is_cuda)
        Tensor.device = property(lambda tensor: home_of(tensor) if tensor.is_cuda else PLAIN.device.__get__(tensor))
        Tensor.pin_memory, Tensor.record_stream = Tensor.clone, lambda tensor, stream: None

    def _hide_from_dynamo(self, real):
        """Dynamo would read the patches as the user's code. It captures for the CPU, and its graph is then moved."""
        patches = [
            (owner, name, value)
            for owner in real
            for name, value in vars(owner).items()
            if value is not real[owner].get(name)
        ]
        targets = {real[torch][name]: value for owner, name, value in patches if owner is torch and name in real[torch]}
        call, keep = capture.Capture.__call__, capture._keep
        on_gpu = False
        last_jobs = {}

        def in_background(transport, work, real=DistributedTransport.in_background):
            pending = real(transport, work)
            last_jobs[transport._courier] = transport._courier.submit(int)
            return pending

        def unpatched_call(self, model, *arguments):
            nonlocal on_gpu
            concurrent.futures.wait(last_jobs.values())  # The patches are about to go for all threads.
            on_gpu = next(model.parameters()).is_cuda
            for owner, name, _ in patches:
                if name in real[owner]:
                    setattr(owner, name, real[owner][name])
                else:
                    delattr(owner, name)
            try:
                with _disable_current_modes():
                    return call(self, model, *arguments)
            finally:
                for patch in patches:
                    setattr(*patch)

        def moved(value):
            return self.resolve("cuda") if on_gpu and isinstance(value, torch.device) else value

        def keep_moved(module, examples):
            kept = keep(module, examples)
            for node in module.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
                if node.target in targets:
                    node.target = hidden(targets[node.target])
            module.recompile()
            return kept

        capture.Capture.__call__ = unpatched_call
        capture._keep = keep_moved
        DistributedTransport.in_background = in_background

    def _patch_cuda(self):
        @contextlib.contextmanager
        def using(device):
            before, self.current = self.current, self.resolve(device).index
            try:
                yield
            finally:
                self.current = before

        def memory(device="cuda"):
            self.opened.add(self.resolve(device).index)
            return self.free, self.total

        class Stream(contextlib.nullcontext):
            def synchronize(self):
                pass

            def is_capturing(self):  # Optimizers ask once Lightning has made torch count its devices.
                return False

        def flatten(weights, *layout):  # As cuDNN does for an RNN.
            for weight in weights:
                weight.data = weight.data.clone()

        torch._cudnn_rnn_flatten_weight, cuda = flatten, torch.cuda
        cuda.device_count, cuda.current_device = lambda: self.count, lambda: self.current
        cuda.device = type("device", (), {"__new__": lambda _, device: using(device)})
        cuda.get_device_properties = lambda device=None: types.SimpleNamespace(name="emulated", total_memory=self.total)
        cuda.mem_get_info, cuda.get_device_capability = memory, lambda device=None: (9, 0)
        cuda.memory_allocated, cuda.memory_reserved = lambda _: self.live, lambda _: self.live + self.cached
        cuda.Stream = cuda.stream = cuda.default_stream = torch.accelerator.current_stream = Stream
        cuda.manual_seed, cuda.get_rng_state = self.draws.manual_seed, lambda device: self.draws.get_state()
        cuda.set_rng_state = lambda state, device: self.draws.set_state(state)
        begin = torch.autocast.__init__

        @functools.wraps(begin)
        def begin_on_the_cpu(mode, device_type, *args, **options):
            begin(mode, "cpu", *args, **options)

        torch.autocast.__init__ = begin_on_the_cpu
        for ask in (torch.is_autocast_enabled, torch.get_autocast_dtype):
            setattr(torch, ask.__name__, lambda device_type="cpu", ask=ask: ask("cpu"))

    def _patch_nccl(self):
        def new_group(ranks=None, backend=None, real=dist.new_group, **options):
            group = real(ranks, backend="gloo", **options)
            if backend == "nccl":
                self.groups[group] = dict(os.environ)
            return group

        def check(tensor, group):
            if group not in self.groups:
                if tensor.is_cuda:
                    raise DeviceFault("gloo got a tensor on a GPU")
            elif tensor.device != self.resolve("cuda"):
                raise DeviceFault(f"NCCL got a tensor on {tensor.device}, and the current GPU is {self.current}")
            elif not tensor.is_contiguous() or tensor.dtype in (torch.int16, torch.uint16, torch.uint32):
                raise DeviceFault(f"NCCL got {tensor.dtype} with the strides {tensor.stride()}")

        def checked(collective):
            def call(tensor, *args, group=None, **options):
                check(tensor, group)
                return collective(tensor, *args, group=group, **options)

            return call

        def batch(operations):
            for each in operations:
                check(each.tensor, each.group)
            return [each.op(each.tensor, each.peer, each.group) for each in operations]

        dist.new_group, dist.batch_isend_irecv = new_group, batch
        dist.all_reduce, dist.broadcast = checked(dist.all_reduce), checked(dist.broadcast)


class Rules(TorchDispatchMode):
    def __init__(self, gpus):
        super().__init__()
        self.gpus = gpus

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    @classmethod
    def ignore_compile_internals(cls):
        return True  # Or torch 2.9 captures nothing.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.namespace != "aten":
            return operator(*args, **kwargs)
        inputs = [(each, home_of(each)) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        on_gpus, on_host = {home for _, home in inputs if is_gpu(home)}, [each for each, home in inputs if home == HOST]
        if on_gpus and not self._is_allowed(operator, name, args, kwargs, on_host, len(on_gpus)):
            raise DeviceFault(f"{operator} got tensors on {[str(home) for _, home in inputs]}")
        if on_gpus and name == "scatter_add_":
            args = self.gpus.shuffled(*args)
        draws = on_gpus and torch.Tag.nondeterministic_seeded in operator.tags
        with self.gpus.drawing() if draws else contextlib.nullcontext():
            result = operator(*args, **kwargs)
        only_host = on_host and (len(on_host) == len(inputs) or any(each.ndim for each in on_host))
        home = on_gpus.pop() if on_gpus else HOST if only_host else None
        settled = {id(storage_of(each)) for each, old in inputs if old}
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and id(storage_of(each)) not in settled:
                self.gpus.tag(each, home)
        return result

    def _is_allowed(self, operator, name, args, kwargs, on_host, gpus):
        arrays_on_host = any(each.ndim for each in on_host)
        if name in READ_VALUES:
            self.gpus.wait(name)
        if name in ("copy_", "_foreach_copy_"):
            if arrays_on_host and not any(args[2:]):
                self.gpus.wait(name)
            return True
        if name in BY_INDEX:
            if any(each is not None and (each.dtype == torch.bool or home_of(each) == HOST) for each in args[1]):
                self.gpus.wait(name)
            values_on_host = name != "index" and home_of(args[2]) == HOST and args[2].ndim
            return home_of(args[0]) != HOST and not values_on_host
        writes_to_host = name.endswith("_") and any(each is args[0] for each in on_host)
        takes_scalars = torch.Tag.pointwise in operator.tags or name in TAKE_HOST_SCALARS
        only_scalars = not on_host or (takes_scalars and not (arrays_on_host or writes_to_host))
        return gpus == 1 and only_scalars and not kwargs.get("generator")
