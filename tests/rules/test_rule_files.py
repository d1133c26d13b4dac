import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpuscope.errors import InputError
from gpuscope.rules import Fusion, Gpu, Kernel, Role, Trait, load_rules

# Files of version 1 must stay readable: add to this one, never change it.
VERSION_1 = """\
version = 1

[[kernel]]
match = '^Acme_Exchange'
role = "communication"
traits = ["hooked"]
collective = "dispatch"
library = "Acmé"
short = "exchange"

[[kernel]]
match = '''
  ^nvjet
| ^other
'''
full_name = '_tnn$'
role = "expert_gemm"

[[fusion]]
name = "act_quant"
title = "mine"
chain = ["add?", "activation+", "all_reduce"]

[[gpu]]
name = "Capped H100"
match = 'H100'
bf16_tflops = 800
memory_tbps = 3.0
sms = 132

[[fix]]
key = "cuda_graph"
vllm = "Ask the platform team."
"""


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8", name="rules.toml"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_user_rules_win(write, encoding, newline):
    rules = load_rules([write(VERSION_1.replace("\n", newline), encoding)])
    exchange = Kernel(Role.COMMUNICATION, "exchange", Trait.HOOKED, "dispatch", "Acmé")
    assert rules.kernel("void acme_exchange<8>(int)") == exchange
    assert rules.kernel("nvjet_tst_TNN").role is Role.EXPERT_GEMM
    assert rules.kernel("nvjet_tst_TNT").role is Role.DENSE_GEMM
    mine = Fusion("act_quant", "mine", ("add?", "activation+", "all_reduce"))
    assert [fusion for fusion in rules.fusions if fusion.name == "act_quant"] == [mine]
    assert rules.gpu("NVIDIA H100") == Gpu("Capped H100", bf16_tflops=800, memory_tbps=3.0, sms=132)
    assert rules.fix("cuda_graph", {"engine": "vllm"}).text == "Ask the platform team."
    assert rules.fix("cuda_graph", {"engine": "sglang"}) == load_rules().fix(
        "cuda_graph", {"engine": "sglang"}
    )
    assert load_rules().kernel("nvjet_tst_TNN").role is Role.DENSE_GEMM


def test_a_later_file_wins(write):
    files = [
        write(f'version = 1\n[[kernel]]\nmatch = "x"\nrole = "{role}"', name=role)
        for role in ("norm", "rope")
    ]
    assert load_rules(files).kernel("x").role is Role.ROPE


def test_a_rule_without_a_role_only_adds(write):
    rules = load_rules([write('version = 1\n[[kernel]]\nmatch = "^nvjet"\ntraits = ["backward"]')])
    assert rules.kernel("nvjet_tst") == Kernel(Role.DENSE_GEMM, "nvjet_tst", Trait.BACKWARD)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "it has no version"),
        ("version = 1", "version = true", "it has version = True"),
        ("version = 1", "version = 2", "Upgrade gpuscope"),
        ("[[gpu]]", "[[gpu]", "not valid TOML"),
        ("[[gpu]]", "[gpu]", "Start each rule with [[gpu]]"),
        ("[[gpu]]", "[[gpus]]", "Did you mean 'gpu'?"),
        ("short =", "shrot =", "[[kernel]] number 1 (^Acme_Exchange) has the unknown key 'shrot'"),
        ('"expert_gemm"', '"quantize"', "Did you mean 'quantise'?"),
        ('role = "expert_gemm"', "", "has no role or traits"),
        ('"communication"', '"norm"', "gives a collective or library to 'norm'"),
        ('["hooked"]', '["slow"]', "unknown trait 'slow'"),
        ('["hooked"]', '"hooked"', "Write a list of words"),
        ('"dispatch"', '"allreduce"', "Did you mean 'all_reduce'?"),
        ("'H100'", "'H100('", "[[gpu]] number 1 (Capped H100) has a match that is not a regular"),
        ("'H100'", r'"\bH100"', "single quotes"),
        ("'H100'", "''", "Give match some text"),
        ("800", '"800"', "Give a number above zero"),
        ("800", "nan", "Give a number above zero"),
        ("132", "13.2", "Give a whole number"),
        ("sms = 132", "domain_gpus = 7.2", "Give a whole number"),
        ("sms = 132", 'lacks = ["fp32"]', "unknown format 'fp32'"),
        ("sms = 132", 'lacks = ["bf16"]', "has bf16_tflops, but lacks bf16"),
        ('"activation+"', '"activation*"', "unknown link 'activation*'"),
        ('"all_reduce"', '"all_reduce?"', "fewer than two kernels"),
        ("vllm =", "vlm =", "Did you mean 'vllm'?"),
    ],
)
def test_mistakes_are_named(write, old, new, message):
    path = write(VERSION_1.replace(old, new))
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        load_rules([path])
    assert caught.value.source == str(path)


def test_unreadable_files_are_named(write, tmp_path):
    for path in (tmp_path / "absent.toml", tmp_path, write(VERSION_1, "latin-1")):
        with pytest.raises(InputError) as caught:
            load_rules([path])
        assert caught.value.source == str(path)


def test_the_documented_example_works(write):
    page = (Path(__file__).parents[2] / "docs/reference/rules.md").read_text(encoding="utf-8")
    rules = load_rules([write(page.split("```toml\n")[1].split("```")[0])])
    assert rules.kernel("void acme::expert_mlp<128>(float*)").role is Role.EXPERT_GEMM


def test_fusions_come_longest_first_and_each_has_a_fix():
    rules = load_rules()
    lengths = [len(fusion.chain) for fusion in rules.fusions]
    assert lengths == sorted(lengths, reverse=True)
    assert all(rules.own_fix(f"fusion.{fusion.name}", {"engine": "pytorch"}) for fusion in rules.fusions)


def test_fixes_fall_back():
    rules = load_rules()
    assert "--enforce-eager" in rules.fix("cuda_graph", {"engine": "vllm"}).text
    assert (
        rules.fix("data_loading", {"engine": "vllm"}).text
        == rules.fix("data_loading", {"engine": "pytorch"}).text
    )
    assert rules.fix("fusion.mine", {"engine": "sglang"}) == rules.fix("fusion", {"engine": "sglang"})
    assert rules.fix("absent", {"engine": "vllm"}) is None


def test_rules_survive_pickling():
    assert pickle.loads(pickle.dumps(load_rules())) == load_rules()


def test_rules_load_without_the_heavy_libraries():
    code = "import sys, gpuscope.rules; sys.exit(bool({'pandas', 'numba'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_rule_can_single_out_one_of_inductors_numbered_kernels(tmp_path):
    (file := tmp_path / "rules.toml").write_text("version = 1\n[[kernel]]\nmatch = 'mul_12$'\nrole = 'rope'")
    names = [f"triton_poi_fused_mul_{number}" for number in (11, 12, 13)]
    for rules, role in ((load_rules(), Role.ELEMENTWISE), (load_rules([file]), Role.ROPE)):
        found = [rules.kernel(name) for name in names]
        assert [each.role for each in found] == [Role.ELEMENTWISE, role, Role.ELEMENTWISE]
        assert [each.short for each in found] == names
