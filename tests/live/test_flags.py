from benchmarks.engine_check import SGLANG_PYTHON, VARIABLES, VLLM_PYTHON
from benchmarks.engine_check.flags import check_flags


def test_the_engines_take_every_flag_that_we_print(model, monkeypatch, capsys):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    with capsys.disabled():
        assert check_flags(SGLANG_PYTHON, VLLM_PYTHON, model) == []
