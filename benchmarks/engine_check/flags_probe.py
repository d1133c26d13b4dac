"""Runs in an engine's own Python, which has no gpuscope: says what the engine holds against each usage.

python -P flags_probe.py ENGINE USAGES.json VERDICTS.json
"""

# The engines list their flags, connectors and retired variables only in private names.
# ruff: noqa: SLF001, PLC2701

import argparse
import contextlib
import functools
import importlib
import io
import json
import logging
import os
import re
import runpy
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

_DEPRECATED = re.compile(r"deprecat|will be removed", re.IGNORECASE)
# The server, its benchmark, and what precedes the server's model.
_PROGRAMS = {
    "vllm": ("vllm serve", "vllm bench serve", []),
    "sglang": ("python -m sglang.launch_server", "python -m sglang.benchmark.serving", ["--model-path"]),
}


class RefusedError(Exception):
    pass


class _ParserBuiltError(Exception):
    """Stops a program at the moment that it would parse."""


@contextlib.contextmanager
def strictly(subject: str = "") -> Iterator[None]:
    """Turns a warning or a log line that calls `subject` deprecated into a refusal."""
    said = []
    with (
        warnings.catch_warnings(record=True) as warned,
        mock.patch.object(logging.Logger, "handle", lambda _, record: said.append(record.getMessage())),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        warnings.simplefilter("always")
        yield
    for text in said + [str(each.message) for each in warned]:
        if _DEPRECATED.search(text) and subject in text:
            raise RefusedError(re.sub(r"\x1b\[[\d;]*m", "", text))


def _refuse(message: str) -> None:
    raise RefusedError(message)


def _stop(parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
    raise _ParserBuiltError(parser)


@functools.cache
def parser_of(program: str) -> argparse.ArgumentParser:
    if program.startswith("vllm"):
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        # Without it the flags have no help, which is where some are called deprecated.
        importlib.import_module("vllm.engine.arg_utils").NEEDS_HELP = True
        parser = FlexibleArgumentParser()
        if program == "vllm serve":
            from vllm.entrypoints.cli.serve import make_arg_parser as add_arguments
        elif program == "vllm bench serve":
            from vllm.benchmarks.serve import add_cli_args as add_arguments
        else:
            raise RefusedError("the check has no parser for this command")
        add_arguments(parser)
    else:
        # These build their parsers inside their main functions.
        module = program.removeprefix("python -m ").replace("sglang serve", "sglang.launch_server")
        with strictly(module), mock.patch.object(argparse.ArgumentParser, "parse_args", _stop):
            try:
                runpy.run_module(module, run_name="__main__")
            except _ParserBuiltError as built:
                parser = built.args[0]
    parser.error = _refuse
    return parser


def _name(word: str) -> str:
    return "--optimization-level" if re.fullmatch(r"-O\d", word) else re.split(r"[.=]", word)[0]


def action_of(parser: argparse.ArgumentParser, word: str) -> argparse.Action:
    name = _name(word)
    # By its whole name: argparse would take a prefix, until a release adds a second flag with it.
    if not (action := parser._option_string_actions.get(name)):
        raise RefusedError(f"there is no flag {name}")
    marked = action in getattr(parser, "_deprecated", ()) or "Deprecated" in type(action).__name__
    if marked or re.match(r"\W*deprecated|[^.]{,60} is deprecated", action.help or "", re.IGNORECASE):
        raise RefusedError(f"{name} is deprecated")
    return action


def check_command(program: str, words: list[str]) -> None:
    parser = parser_of(program)
    for word in words:
        if re.match(r"--?[a-zA-Z]", word):
            action_of(parser, word)
    with strictly():
        args = parser.parse_args(words)
        if program == "vllm serve":
            _check_vllm_values(args)
        elif program in ("python -m sglang.launch_server", "sglang serve"):
            _check_sglang_values(args)


def _check_vllm_values(args: argparse.Namespace) -> None:
    """The parser takes any text for these, and the engine looks it up later."""
    from vllm.config import AttentionConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.entrypoints.cli.serve import validate_parsed_serve_args
    from vllm.model_executor.layers.quantization import DEPRECATED_QUANTIZATION_METHODS, QUANTIZATION_METHODS

    validate_parsed_serve_args(args)
    AttentionConfig(backend=args.attention_backend)
    if args.quantization not in {None, *QUANTIZATION_METHODS} - {*DEPRECATED_QUANTIZATION_METHODS}:
        raise RefusedError(f"{args.quantization} is no current quantization method")
    if (transfer := args.kv_transfer_config) and transfer.kv_connector not in KVConnectorFactory._registry:
        raise RefusedError(f"there is no KV connector {transfer.kv_connector}")


def _check_sglang_values(args: argparse.Namespace) -> None:
    """Some values are only called deprecated once they are resolved."""
    from sglang.srt.arg_groups.serving_hook import handle_deprecated_args
    from sglang.srt.server_args import ServerArgs

    handle_deprecated_args(ServerArgs.from_cli_args(args))


def check_flag(engine: str, words: list[str], model: str) -> None:
    """One flag out of a sentence, which may name it without a value. The server's, else the benchmark's."""
    program, benchmark, model_flag = _PROGRAMS[engine]
    start, name = [*model_flag, model], _name(words[0])
    if name not in parser_of(program)._option_string_actions:
        program, start = benchmark, ["--model", model]
    switch = action_of(parser_of(program), words[0]).nargs == 0
    if switch and words[1:] and not re.fullmatch(r"(?i)true|false|\d+", words[1]):
        words = words[:1]  # the sentence goes on
    if words[1:] or switch or re.search(r"=|^-O\d", words[0]):
        check_command(program, start + words)
    elif "." in words[0]:
        try:
            check_command(program, [*start, words[0], "null"])
        except RefusedError as error:
            if "unexpected_keyword_argument" in str(error):
                raise


@functools.cache
def _variables_in_source(engine: str) -> set[str]:
    files = Path(importlib.import_module(engine).__file__).parent.rglob("*.py")
    read = re.compile(r"""(?:environ(?:\.get\(|\[)|getenv\(|env_var\()\s*["'](\w+)""")
    return {name for file in files for name in read.findall(file.read_text(encoding="utf-8"))}


def check_variable(engine: str, word: str) -> None:
    name, _, value = word.partition("=")
    if engine == "vllm":
        from vllm.envs import environment_variables

        read = environment_variables.get(name)
    else:
        from sglang.srt.environ import _DEPRECATED_ENVS, envs

        if name in _DEPRECATED_ENVS:
            raise RefusedError(f"{name} is deprecated")
        read = functools.partial(getattr(envs, name).parse, value) if hasattr(envs, name) else None
    if read is None and name not in _variables_in_source(engine):
        raise RefusedError(f"the engine does not read {name}")
    if read and value:
        with strictly(), mock.patch.dict(os.environ, {name: value}):
            read()


def verdict(engine: str, kind: str, program: str, words: list[str], model: str) -> str | None:
    try:
        if kind == "variable":
            check_variable(engine, words[0])
        elif kind == "flag":
            check_flag(engine, words, model)
        else:
            check_command(program, words)
    except Exception as error:  # noqa: BLE001 - the engines refuse with errors of any type
        return " ".join((str(error) if isinstance(error, RefusedError) else repr(error)).split())[:300]
    return None


def main(engine: str, usages: str, verdicts: str) -> None:
    found = [verdict(engine, **each) for each in json.loads(Path(usages).read_text())]
    version = importlib.import_module(engine).__version__
    Path(verdicts).write_text(json.dumps({"version": version, "verdicts": found}))


if __name__ == "__main__":
    main(*sys.argv[1:])
