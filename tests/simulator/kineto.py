"""Writes a run as the JSON that torch.profiler exports."""

import gzip
import json
from pathlib import Path

from .program import SMS, Collective, Copy, Kernel

BASE_NS = 1_775_078_550_000_000_000
START_NS = 2_000_000_000_000_000  # weeks after the base, as in real files, where it strains a float64
H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "totalGlobalMem": 85_017_493_504,
    "computeMajor": 9,
    "computeMinor": 0,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerMultiprocessor": 2048,
    "regsPerBlock": 65536,
    "warpSize": 32,
    "sharedMemPerBlock": 49152,
    "numSms": SMS,
    "regsPerMultiprocessor": 65536,
    "sharedMemPerBlockOptin": 232448,
    "sharedMemPerMultiprocessor": 233472,
}


def write(
    spans,
    folder,
    *,
    compress=False,
    sync_records=False,
    collective_args=True,
    clock_offsets=None,
    writer=None,
    names=None,
):
    """`clock_offsets` says by how many nanoseconds each rank's clock is ahead. `names` are file stems."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    world = tuple(range(len(spans)))
    used = {span.op.group for rank in spans for span in rank if isinstance(span.op, Collective)}
    groups = [world, *sorted(used - {world})]
    paths = []
    for rank in world:
        kept = [span for span in spans[rank] if sync_records or span.category != "cuda_sync"]
        offset = START_NS + (clock_offsets[rank] if clock_offsets else 0)
        data = (writer or RankWriter)(rank, groups, offset, collective_args).document(kept).encode()
        stem = names[rank] if names else f"rank{rank}"
        paths.append(Path(folder) / f"{stem}.json{'.gz' if compress else ''}")
        paths[-1].write_bytes(gzip.compress(data, mtime=0) if compress else data)
    return paths


class RankWriter:
    device, versions = H100, ()

    def __init__(self, rank, groups, offset, collective_args):
        self.rank, self.groups, self.offset, self.collective_args = rank, groups, offset, collective_args
        self.pid = 4000 + 100 * rank

    def document(self, spans):
        configs = [
            {
                "pg_name": str(index),
                "pg_desc": description(index),
                "backend_config": "cuda:nccl",
                "pg_size": len(group),
                "ranks": list(group),
            }
            for index, group in enumerate(self.groups)
            if self.rank in group
        ]
        head = {
            "schemaVersion": 1,
            "synthetic": True,
            "deviceProperties": [{"id": device, **self.device} for device in self.groups[0]],
            **dict(self.versions),
            "distributedInfo": {
                "backend": "nccl",
                "rank": self.rank,
                "world_size": len(self.groups[0]),
                "pg_count": len(configs),
                "pg_config": configs,
            },
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": BASE_NS,
        }
        if any(span.category == "python_function" for span in spans):
            head["with_stack"] = 1
        if any("Input Dims" in span.args for span in spans):
            head["record_shapes"] = 1
        top = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
        events = ",\n".join(self.events(spans))
        return f'{{\n{top}  "traceEvents": [\n{events}\n  ],\n  "traceName": "rank{self.rank}.json"\n}}\n'

    def events(self, spans):
        launches = {span.id for span in spans if span.op}
        annotated = {}
        for span in spans:
            on_device = span.op or span.category == "cuda_sync"
            row = (self.rank, stream_of(span)) if on_device else (self.pid, self.pid + span.row)
            yield self.complete(*self.spelling(span), row, span.start, span.end, self.args(span))
            if span.id in launches:
                yield self.flow(span, row)
            if span.op and (mark := innermost(span, "user_annotation")):
                annotated.setdefault((mark, row), []).append(span)
        for (mark, row), ops in annotated.items():
            start, end = ops[0].start - 1, ops[-1].end + 1
            yield self.complete("gpu_user_annotation", mark.name, row, start, end, {"External id": mark.id})

    def spelling(self, span):
        return span.category, span.name

    def complete(self, category, name, row, start, end, args):
        return (
            f'  {{\n    "ph": "X", "cat": "{category}", "name": {json.dumps(name)}, '
            f'"pid": {row[0]}, "tid": {row[1]},\n'
            f'    "ts": {micros(start + self.offset)}, "dur": {micros(end - start)},\n'
            f'    "args": {{\n      {json.dumps(args)[1:-1]}\n    }}\n  }}'
        )

    def flow(self, span, row):
        phase, binding = ("f", ', "bp": "e"') if span.op else ("s", "")
        return (
            f'  {{\n    "ph": "{phase}", "id": {span.id}, "pid": {row[0]}, "tid": {row[1]}, '
            f'"ts": {micros(span.start + self.offset)},\n    "cat": "ac2g", "name": "ac2g"{binding}\n  }}'
        )

    def args(self, span):
        if span.category in ("cpu_op", "user_annotation"):
            return {"External id": span.id, **span.args}
        if span.category == "python_function":
            parent = innermost(span, "python_function")
            return {"Python parent id": parent and parent.id, "Python id": span.id}
        owner = innermost(span, "cpu_op")
        args = {"External id": owner.id} if owner else {}
        if span.op or span.category == "cuda_sync":
            args |= {"device": self.rank, "context": 1, "stream": stream_of(span)}
        args |= {"correlation": span.id, **span.args}
        match span.op:
            case Kernel():
                args |= launch_args(span.op)
            case Copy():
                args["bytes"] = span.op.bytes
            case Collective():
                args |= launch_args(Kernel(span.name, 0, span.op.sms or 1, 512, 96, 103_808))
                # A replay bypasses torch.distributed, which is what supplies these.
                if self.collective_args and not span.in_graph:
                    args |= self.group_args(span.op, span.sequence)
        return args

    def group_args(self, op, sequence):
        size, index = len(op.group), self.groups.index(op.group)
        received = {"_allgather_base": op.elements * size, "_reduce_scatter_base": op.elements // size}
        args = {
            "Collective name": op.kind,
            "In msg nelems": op.elements,
            "Out msg nelems": received.get(op.kind, op.elements),
            "Group size": size,
            "dtype": op.dtype,
            "In split size": "[]",
            "Out split size": "[]",
            "Process Group Name": str(index),
            "Process Group Description": description(index),
            "Process Group Ranks": str(list(op.group)),
            "Seq": sequence,
        }
        if op.pair:
            args |= {"Dst Rank": op.pair[1]} if op.kind == "send" else {"Src Rank": op.pair[0]}
        return args


def launch_args(kernel):
    resident = min(
        kernel.grid / SMS,
        H100["maxThreadsPerMultiprocessor"] // kernel.block,
        H100["regsPerMultiprocessor"] // (kernel.registers * kernel.block),
        H100["sharedMemPerMultiprocessor"] // max(kernel.shared_memory, 1),
    )
    return {
        "registers per thread": kernel.registers,
        "shared memory": kernel.shared_memory,
        "blocks per SM": round(kernel.grid / SMS, 6),
        "warps per SM": round(kernel.grid * kernel.block / 32 / SMS, 6),
        "grid": [kernel.grid, 1, 1],
        "block": [kernel.block, 1, 1],
        "est. achieved occupancy %": round(100 * resident * kernel.block / 2048),
    }


def stream_of(span):
    return span.row if span.reported_stream is None else span.reported_stream


def innermost(span, category):
    return next((outer for outer in reversed(span.within) if outer.category == category), None)


def description(group_index):
    return "undefined" if group_index else "default_pg"


def micros(ns):
    return f"{ns // 1000}.{ns % 1000:03d}"
