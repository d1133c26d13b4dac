"""One process's trace of a bounded number of steps."""

import errno
import gc
import json
import logging
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from gpuscope.collectors import torch_names
from gpuscope.collectors.marks import ranges
from gpuscope.collectors.recording import captures
from gpuscope.collectors.recording.export import BEGIN, Contents, is_whole, pack
from gpuscope.collectors.recording.folder import is_full
from gpuscope.collectors.recording.forks import let_children_exit
from gpuscope.collectors.telemetry.nvml import devices_in_use
from gpuscope.errors import InputError

# Torch prints a warning for any smaller set, even of activities that are not being recorded.
_EVERYTHING = (ProfilerActivity.CPU, ProfilerActivity.CUDA, ProfilerActivity.XPU)
_DRAIN_S = 0.02
_LOSSES = {
    "enable_cuda_sync_events": "waits between streams are inferred",
    "profile_all_threads": "only this thread is recorded, and only its steps bound the recording",
}


class Recorder:
    """Records steps `skip` to `skip + steps - 1`. Call `reach` between steps, and `save` after the last.

    With `all_threads`, every thread's operators are recorded, and any thread may call these methods.
    During a graph capture, nothing here waits for the device. Starting and stopping are the caller's to time.
    """

    def __init__(
        self,
        skip: int,
        steps: int,
        cuda: bool,
        *,
        stacks: bool = False,
        shapes: bool = True,
        all_threads: bool = False,
    ) -> None:
        refuse_second_profiler(cuda)
        self._first, self._end = skip, skip + steps
        self._prepared = self._started = self.paused = False
        self.on_device = False  # whether the device's side still collects, as it may after a pause
        self._cuda, self._all_threads = cuda, all_threads
        options, missing = torch_names.profiler_options(
            enable_cuda_sync_events=cuda, profile_all_threads=all_threads
        )
        for name in sorted(missing):
            logging.getLogger("gpuscope").warning(
                "gpuscope: this torch lacks %s, so %s.", name, _LOSSES[name]
            )
        self._profile = profile(
            activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * cuda],
            record_shapes=shapes,
            with_stack=stacks,
            # Without it torch 2.11 always warns, and a program may have turned warnings into errors.
            acc_events=True,
            **options,
        )

    def reach(self, step: int) -> None:
        """Says that `step` comes next. Warm-up, before step 0, is step -1."""
        # CUPTI is slow to attach and slows its first launches, so it gets one step that is not kept.
        if step >= self._first - 1 and not self._prepared:
            refuse_second_profiler(self._cuda)
            let_children_exit()
            self._profile.prepare_trace()
            self._prepared = True
        if step >= self._first and not self._started:
            self._profile.start_trace()
            self._started = torch_names.recording = True
            self.on_device = self._cuda
        if step >= self._end and not self.paused:
            self.synchronise()
            # Stopping takes about a second for 40,000 events, so it waits until the program is done.
            self.pause()

    def synchronise(self) -> None:
        # A CUDA error is the program's own, and it will meet it again.
        with captures.lock, suppress(RuntimeError):
            # Not the current device: on another thread that is GPU 0, where a sync would make a context.
            for device in devices_in_use() if self._cuda and not captures.any_capturing() else ():
                torch.cuda.synchronize(device)

    def pause(self, host_only: bool = False) -> None:
        """For good: torch cannot resume a profiler of all threads.

        Kineto waits for the current device. While that would spoil a capture or make a context, only the
        host's side is paused, and a later call does the rest.
        """
        with captures.lock:
            if self.on_device and not host_only and devices_in_use() and not captures.any_capturing():
                self.paused, self.on_device = True, False
                with captures.on_device_in_use():
                    self._profile.toggle_collection_dynamic(False, _EVERYTHING)
            elif self._started and not self.paused:
                self.paused = True
                self._profile.toggle_collection_dynamic(False, _EVERYTHING[: 1 if self._cuda else None])

    def begin(self, afresh: bool) -> None:
        """Says that the part worth keeping begins. With `afresh`, the file leaves out what came before."""
        # Torch notes the ranks only when it starts, which may have been before they were set up.
        if job := torch_names.distributed_info(self._profile):
            self._profile.add_metadata_json("distributedInfo", json.dumps(job, default=int))
        if afresh:
            self.synchronise()
            with ranges.mark(BEGIN):
                pass

    def stop(self) -> None:
        """Ends the profiler, and keeps nothing unless `save` is the caller."""
        if not self._started:
            return
        self.pause()
        # Up to torch 2.13, a span or operator that outlives its profiler writes to freed memory.
        ranges.end_all()
        if self._all_threads:
            time.sleep(_DRAIN_S)
        self._started = self.on_device = torch_names.recording = False
        inner = self._profile.profiler
        if inner is not None:
            # Torch would wait for the GPU once more: for the wrong one on another thread, and after a CUDA
            # error by raising, with the profiler left running.
            inner.use_device = None
            inner.acc_events = False  # or it would make a Python object of every event
        with captures.on_device_in_use():
            self._profile.stop_trace()

    def save(self, path: Path, only_warm_up: bool = False) -> Contents:
        """Writes a gzipped Kineto trace that names neither this host nor a folder on it."""
        self.reach(self._end)
        self.synchronise()
        self.stop()
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                exported, packed = Path(scratch, "trace.json"), Path(scratch, "trace.json.gz")
                self._profile.export_chrome_trace(str(exported))
                # Kineto returns normally from an export that failed.
                if not is_whole(exported):
                    if is_full(path.parent):
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    raise OSError(0, "the profiler's export is missing or cut short")
                gpus = devices_in_use() if self._cuda else {}
                contents = pack(exported, packed, path.name.removesuffix(".gz"), only_warm_up, gpus)
                packed.rename(path)
                return contents
        except OSError as error:
            raise InputError(
                path.name, f"cannot be written ({error.strerror})", "Check the folder and its free space."
            ) from error


def end_programs_spans() -> None:
    """Does for `record_function` what `stop` does for our marks. Ending one twice is harmless."""
    kind = torch.autograd.profiler.record_function
    for span in gc.get_referrers(kind):
        if type(span) is kind and getattr(span, "record", None) is not None:
            span.__exit__(None, None, None)


def refuse_second_profiler(cuda: bool) -> None:
    # A second profiler silently takes over, and exporting the first then crashes the process.
    if torch_names.profiling():
        raise InputError("torch.profiler", "another profiler is running", "Stop it before recording.")
    if cuda and ranges.UNDER_NSIGHT:
        remedy = "Use one of the two. Steps and spans reach Nsight Systems as NVTX ranges."
        raise InputError("torch.profiler", "Nsight Systems is running, and holds the GPU's records", remedy)
