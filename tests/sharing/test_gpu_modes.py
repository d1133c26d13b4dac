"""The real runner and workers, on a GPU, an MPS daemon and an nvidia-smi that are stand-ins."""

import os
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuscope.collectors.interference import devices
from gpuscope.collectors.interference.experiment import run_experiment
from gpuscope.collectors.interference.settings import GPU_MODES, Settings, Tenant
from gpuscope.errors import InputError
from gpuscope.interference.summary import summarise
from gpuscope.render.interference import report
from gpuscope.render.terminal import as_text

FAKES = Path(__file__).with_name("fake_gpu")
# Given the device, this returns a function that does nothing of note.
NOTHING = partial(partial, len)
PAIR = (Tenant("prefill", "prefill", NOTHING), Tenant("decode", "decode", NOTHING))
PROBE = Tenant("memory", "memory", NOTHING, probe=True)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The file in which the MPS control program notes its calls."""
    monkeypatch.setenv("PYTHONPATH", str(FAKES))
    monkeypatch.setenv("PATH", f"{FAKES}:{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_LOG", str(tmp_path / "calls"))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path / "somebody else's"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    joules = count(1)
    gpu = SimpleNamespace(energy_j=lambda: next(joules), processes=list)
    monkeypatch.setattr(devices, "monitor", lambda uuid: gpu)
    return tmp_path / "calls"


def measure(modes, tenants=PAIR, splits=(0.25,)):
    return summarise(run_experiment(Settings(tenants, "cuda", modes, splits, seconds=0.005, repeats=1)))


def statuses(result):
    return {row.mode: (row.status, row.detail) for row in result.modes.itertuples()}


def test_every_mode_is_swept_and_confirmed(calls):
    result = measure(GPU_MODES, (*PAIR, PROBE))
    assert set(result.modes["status"]) == {"confirmed"}
    pairs = result.pairs.fillna({"split": -1})
    assert pairs[~pairs["probe"]][["mode", "split"]].to_numpy().tolist() == [
        ["green_contexts", 0.24],  # 32 of 132 SMs
        *(["mps", -1], ["mps", 0.25], ["streams", -1], ["priority", 0], ["priority", 1]),
        *(["time_slicing", -1], ["mig", 0.43], ["mig", 0.57]),
    ]
    assert list(pairs[pairs["probe"]]["mode"]) == ["green_contexts"] * 2
    partitioned = result.slowdowns.dropna(subset="partition_slowdown")
    assert set(partitioned["mode"]) == {"green_contexts", "mps", "mig"}
    assert list(pairs["energy_ratio"].isna()) == list(pairs["mode"] == "mig")
    assert "[CPU]" not in as_text(report(result))

    noted = [line.split(maxsplit=2) for line in calls.read_text().splitlines()]
    daemons = {folder: pid for command, pid, folder in noted if command == "daemon"}
    assert {folder for _, _, folder in noted} == {f for c, _, f in noted if c == "quit"} == set(daemons)
    assert not any(
        Path(left).exists() for folder, pid in daemons.items() for left in (folder, f"/proc/{pid}")
    )


def test_mps_that_fails_silently_is_skipped(calls, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "silent_mps")
    result = measure(("mps", "streams", "mig"))
    status, reason = statuses(result)["mps"]
    assert (status, "has 132 of 132 SMs" in reason, "never listed" in reason) == ("skipped", True, True)
    assert "lists no instances" in statuses(result)["mig"][1]
    assert set(result.pairs["mode"]) == {"streams"}


def test_green_contexts_that_overlap_are_refused(calls, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "overlapping")
    with pytest.raises(InputError, match="outside their partition"):
        measure(("green_contexts",))


def test_green_contexts_say_why_cuda_core_does_not_load(calls, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "no_bindings")
    with pytest.raises(InputError, match=r"does not load .*cuda\.core.*pip install .*cuda-core"):
        measure(("green_contexts",))


def test_each_round_and_mode_is_saved_and_a_failure_costs_only_itself(calls, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "silent_mps")
    saves = []
    settings = Settings(PAIR, "cuda", ("green_contexts", "mps", "streams"), (0.25,), 0.005, repeats=2)
    last = run_experiment(settings, save=saves.append)
    assert [[mode.status for mode in each.modes] for each in saves] == [
        ["unfinished"] * 3,
        *[["confirmed", "unfinished", "unfinished"]] * 2,
        *[["confirmed", "skipped", "unfinished"]] * 2,
        ["confirmed", "skipped", "confirmed"],
    ]
    assert [len(each.trials[-1].means_ns) for each in saves] == [1, 2, 2, 2, 1, 2]
    assert saves[-1] == last and last.trials[: len(saves[1].trials)] == saves[1].trials


@pytest.mark.parametrize(
    ("fault", "mode", "reason"),
    [
        ("no_control", "mps", "nvidia-cuda-mps-control is not on PATH"),
        ("no_instances", "mig", "nvidia-smi -L lists no instances"),
        ("no_bindings", "green_contexts", "cuda.core or Triton does not load"),
        ("silent_mps", "mps", None),
        ("overlapping", "green_contexts", None),
    ],
)
def test_a_mode_that_the_machine_lacks_is_told_from_one_that_fails(calls, monkeypatch, fault, mode, reason):
    monkeypatch.setenv("FAKE_FAULT", fault)
    if fault == "no_control":
        monkeypatch.setenv("PATH", str(calls.parent))
    said = []
    with pytest.raises(InputError, match="no mode could be measured"):
        run_experiment(Settings(PAIR, "cuda", (mode,), (0.25,), 0.005, repeats=1), said.append)
    lines = [line for line in said if line.startswith("Unavailable")]
    assert [line.startswith(f"Unavailable: {mode}: {reason}") for line in lines] == [True] * bool(reason)


def test_commands_skip_the_modes_that_need_one_process(calls):
    command = Tenant("mine", "command", command=("true",))
    found = statuses(measure(("streams", "time_slicing"), (PAIR[0], command)))
    assert found["streams"] == ("skipped", "both tenants must be in one process, and a command has its own")
    assert found["time_slicing"][0] == "confirmed"


def test_instances_that_are_hidden_or_busy_are_left_alone(calls, monkeypatch):
    card = devices.cards()[1]
    assert [instance.slices for instance in devices.free_instances(card)] == [4, 3]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,MIG-3g-2")
    assert [instance.uuid for instance in devices.free_instances(card)] == ["MIG-3g-2"]
    monkeypatch.setattr(devices, "monitor", lambda uuid: SimpleNamespace(processes=lambda: ["somebody"]))
    assert devices.free_instances(card) == []
