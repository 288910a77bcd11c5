import argparse
from unittest.mock import Mock

import msgspec
import pytest

from smg_grpc_servicer.cli import serve_settings
from smg_grpc_servicer.cli.serve_settings import parse_settings
from smg_grpc_servicer.errors import FatalError


def parse(*argv, **environment):
    return parse_settings(
        argparse.ArgumentParser(allow_abbrev=False),
        ["--model-path", "m", *map(str, argv)],
        environment,
    )


def test_defaults_and_what_goes_to_sglang():
    settings = parse(
        "--tp-size",
        2,
        "--port=4000",
        "--smg-grpc-mode",
        "--tokenizer-worker-num",
        3,
        "--api-key",
        "k",
    )
    assert (settings.port, settings.metrics_port, settings.health_port, settings.workers) == (
        4000,
        4001,
        4002,
        3,
    )
    assert (
        settings.stall_timeout,
        settings.hang_timeout,
        settings.drain_delay,
        settings.drain_timeout,
    ) == (10, 180, 0, 60)
    assert settings.engine_argv == ["--model-path", "m", "--tp-size", "2"]


def test_the_command_line_beats_the_file_which_beats_the_environment(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "stall-timeout: 2\ndrain_delay: 2\napi-key: k\ntp-size: 4\nwarmup-batch-sizes: [2, 8]"
    )
    variables = {
        f"SMG_SERVICER_{name}": "3" for name in ("STALL_TIMEOUT", "DRAIN_DELAY", "DRAIN_TIMEOUT")
    }
    settings = parse("--config", tmp_path / "c.yaml", "--stall-timeout", 1, **variables)
    assert (settings.stall_timeout, settings.drain_delay, settings.drain_timeout) == (1, 2, 3)
    assert (settings.api_key, settings.warmup_batch_sizes, settings.engine_config) == (
        "k",
        [2, 8],
        {"tp-size": "4"},
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("port: 4000\r\nworkers: 2\r\n".encode(encoding))
    assert parse("--config", tmp_path / "c.yaml").port == 4000


def test_a_file_means_what_the_same_text_means_on_the_command_line(tmp_path):
    ours = {"warmup-image": "off", "hang-timeout": "0300", "api-key": "0123", "health-port": "off"}
    ours |= {"workers": "2", "tokenizer-worker-num": "3"}
    theirs = {"served-model-name": "1.10", "revision": "0123456"}
    lines = [f"{key}: {text}" for key, text in (ours | theirs).items()]
    lines += ["enable-metrics: yes", "kv-events-config: {publisher: zmq, hwm: 10}"]
    (tmp_path / "c.yaml").write_text("\n".join(lines))
    from_file = parse("--config", tmp_path / "c.yaml")
    typed = parse("--enable-metrics", *(f"--{key}={text}" for key, text in ours.items()))
    assert (typed.hang_timeout, typed.workers, typed.api_key) == (300, 3, "0123")
    assert msgspec.structs.replace(from_file, engine_config={}) == typed
    json_text = '{"publisher": "zmq", "hwm": 10}'
    assert from_file.engine_config == theirs | {"kv-events-config": json_text}


def test_a_kubernetes_service_link_is_not_taken_for_a_port(monkeypatch):
    monkeypatch.setattr(serve_settings, "logger", Mock())
    names = [f"SMG_SERVICER_{name}" for name in ("PORT", "METRICS_PORT", "HEALTH_PORT")]
    settings = parse(**dict.fromkeys(names, "tcp://10.0.0.1:4000"))
    assert (settings.port, settings.metrics_port, settings.health_port) == (30000, 30001, 30002)
    assert [call.args[1] for call in serve_settings.logger.warning.call_args_list] == names[1:]


@pytest.mark.parametrize(
    ("argv", "environment", "error"),
    [
        (
            ["--stall-timeout", "10s"],
            {},
            "--stall-timeout must be a number of seconds of at least 0.1, not '10s'",
        ),
        ([], {"SMG_SERVICER_HANG_TIMEOUT": "nan"}, "SMG_SERVICER_HANG_TIMEOUT must be a number"),
        (["--workers", 0], {}, "--workers must be a whole number of at least 1"),
        (["--hang-timeout", 5], {}, "must be longer than --stall-timeout"),
        (["--port", 65535], {}, "three ports up to 65535"),
        (["--health-port", 30000], {}, "three ports"),
        (["--api-key", ""], {}, "--api-key must not be empty"),
        (["--ssl-ca-certs", "f"], {}, "TLS needs both"),
        (["--config", "/no/such.yaml"], {}, "cannot read --config"),
    ],
)
def test_bad_settings(argv, environment, error):
    with pytest.raises(FatalError, match=error):
        parse(*argv, **environment)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("- a list", "must map flag names"),
        ("a: [", "not valid YAML"),
        ("api-key: [0123]", "put it in quotes"),
        ("api-key: null", "has no value"),
        ("api-key:", "has no value"),
        ("enable-metrics: maybe", "must be true or false"),
    ],
)
def test_bad_files(tmp_path, text, error):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(FatalError, match=error):
        parse("--config", tmp_path / "c.yaml")


def test_what_sglangs_launcher_takes():
    settings = parse_settings(argparse.ArgumentParser(), ["org/m", "--log-level", "WARN"], {})
    assert (settings.engine_argv, settings.log_level) == (["--model-path", "org/m"], "warning")
    assert parse("--log-level", "fatal").log_level == "critical"


def test_sglangs_warmup_timeout_holds_unless_ours_is_given():
    assert parse(SGLANG_WARMUP_TIMEOUT="1800").warmup_timeout == 1800
    assert parse(SGLANG_WARMUP_TIMEOUT="-1").warmup_timeout is None
    assert parse("--warmup-timeout", 5, SGLANG_WARMUP_TIMEOUT="1800").warmup_timeout == 5


@pytest.mark.parametrize(
    "text",
    [
        "port:\t4000\nwarmup-batch-sizes:\t[2,\t8]\n",
        "port: 4000\t# ours\nwarmup-batch-sizes:\t# two\n  - 2\t# small\n  - 8\n",
        "port: 4000\t\r\nwarmup-batch-sizes:\t\r\n  -\t2\r\n\t\r\n  - 8\t",
        "\t# all\nport: 4000\n\t\nwarmup-batch-sizes: [2, 8] # a\xa0comment",
    ],
)
def test_tabs_are_taken_where_yaml_allows_them(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert parse("--config", tmp_path / "c.yaml") == parse(
        "--port", 4000, "--warmup-batch-sizes", "2,8"
    )


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("port: 4000\nworkers:\xa02", "line 2 of .* has a no-break space"),
        ("\xa0\xa0workers: 2", "line 1 of .* has a no-break space"),
        ("served-model-name: it's\xa0", "line 1 of .* has a no-break space"),
        ("api-key: k\xa0# ours", "line 1 of .* has a no-break space"),
        ("api-key: k\u200b", "line 1 of .* has a zero width space"),
        ("# \xe9\nwarmup-batch-sizes:\n\t- 2", "indent with spaces, not tabs.* line 3"),
    ],
)
def test_a_character_that_looks_like_a_space_is_named(tmp_path, text, error):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(FatalError, match=error):
        parse("--config", tmp_path / "c.yaml")


def test_quotes_keep_any_space(tmp_path):
    (tmp_path / "c.yaml").write_text('served-model-name: "a\xa0b\tc"')
    assert parse("--config", tmp_path / "c.yaml").engine_config["served-model-name"] == "a\xa0b\tc"
