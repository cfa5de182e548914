"""`make install` and `make uninstall`, and a program built against what was installed."""

import os
import re
import shlex
import shutil
import subprocess

import pytest
from harness import BUILD, PATIENCE_SECONDS, ROOT

PROGRAMS = ["latentd", "latent", "latent-model"]
MANUALS = {"latentd": "man8/latentd.8", "latent": "man1/latent.1", "latent-model": "man1/latent-model.1"}


def output(*line, **env):
    done = subprocess.run(
        list(map(str, line)),
        env={**os.environ, "MAKEFLAGS": "", **{name: str(value) for name, value in env.items()}},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make(target, prefix, destination=""):
    """The programs under test are installed as they are, never rebuilt."""
    return output(
        "make", "-C", ROOT, "--old-file=all", target, f"BUILD={BUILD}", f"PREFIX={prefix}", f"DESTDIR={destination}"
    )


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def build_example(program, **env):
    flags = output("pkg-config", "--cflags", "--libs", "latent-client", **env)
    library_flags = (BUILD / "settings" / "CFLAGS").read_text()  # sanitizers, if the library has them
    output("cc", ROOT / "client" / "examples" / "blocking.c", "-o", program, *shlex.split(library_flags + flags))
    return program


@pytest.fixture
def stage(tmp_path):
    make("install", "/usr", tmp_path / "stage")
    return tmp_path / "stage"


def test_everything_lands_under_destdir(stage):
    assert files(stage) == {
        *(f"usr/bin/{program}" for program in PROGRAMS),
        "usr/include/latent/client.h",
        "usr/lib/liblatent-client.so.1",
        "usr/lib/liblatent-client.so",
        "usr/lib/latent/libclient.so",
        "usr/lib/pkgconfig/latent-client.pc",
        "usr/lib/systemd/system/latent-http.service",
        "usr/lib/systemd/system/latent-http.socket",
        "usr/lib/systemd/system/latentd.service",
        "usr/lib/systemd/system/latentd.socket",
        "usr/lib/systemd/system/latentd@.service",
        "usr/lib/systemd/system/latentd@.socket",
        *(f"usr/share/man/{page}" for page in MANUALS.values()),
        *(f"usr/share/bash-completion/completions/{program}" for program in PROGRAMS),
        *(f"usr/share/doc/latentd/{name}" for name in ("LICENSE.xgrammar", "README.md", "CHANGELOG.md")),
        *(f"usr/share/doc/latentd/docs/{page}" for page in files(ROOT / "docs")),
        "usr/lib/sysusers.d/latentd.conf",
        "etc/latent/latentd.conf",
    }
    assert (
        "\nExecStart=/usr/bin/latentd --device cuda\n" in (stage / "usr/lib/systemd/system/latentd.service").read_text()
    )
    version = output("pkg-config", "--modversion", "latent-client", PKG_CONFIG_LIBDIR=stage / "usr/lib/pkgconfig")
    for program in PROGRAMS:
        assert version.strip() in output(stage / "usr/bin" / program, "--version")


def test_an_example_builds_through_pkg_config_and_answers(stage, tmp_path, daemon):
    program = build_example(
        tmp_path / "ask", PKG_CONFIG_LIBDIR=stage / "usr/lib/pkgconfig", PKG_CONFIG_SYSROOT_DIR=stage
    )
    assert "[liblatent-client.so.1]" in output("readelf", "--dynamic", program)
    assert output(program, "Name a colour.", LD_LIBRARY_PATH=stage / "usr/lib", LATENT_SOCKET=daemon.socket).strip()


def helps(stage, program):
    """The --help of a program and of each of its commands, by the words that call it."""
    path = stage / "usr/bin" / program
    top = output(path, "--help")
    commands = re.findall(r"(?m)^  ([a-z][a-z-]*)  ", top)
    assert bool(commands) == (program != "latentd")
    return {(): top} | {(name,): output(path, name, "--help") for name in commands}


@pytest.mark.skipif(not shutil.which("groff"), reason="groff is not installed")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_manual_page_has_every_word_of_the_help(stage, program):
    line = "groff -man -ww -Tutf8 -P-cbou -rLL=1000n".split()
    done = subprocess.run(
        [*line, stage / "usr/share/man" / MANUALS[program]], capture_output=True, text=True, check=True
    )
    assert done.stderr == ""
    wanted = set(re.findall(r"[\w-]+", " ".join(helps(stage, program).values()))) - {"Usage", "Options", "Commands"}
    assert wanted - set(re.findall(r"[\w-]+", done.stdout)) == set()


def test_the_man_pages_lead_to_the_installed_manual(stage):
    for page in MANUALS.values():
        assert "/usr/share/doc/latentd/README.md" in (stage / "usr/share/man" / page).read_text()


def complete(stage, *words):
    script = """source "$1"; shift
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        $(complete -p "$1" | cut -d ' ' -f 3) "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """
    completion = stage / "usr/share/bash-completion/completions" / words[0]
    return set(output("bash", "-c", script, "bash", completion, *words, PATH=f"{stage}/usr/bin:/usr/bin:/bin").split())


@pytest.mark.parametrize("program", PROGRAMS)
def test_completion_offers_every_command_and_flag(stage, program):
    pages = helps(stage, program)
    assert {words[0] for words in pages if words} <= complete(stage, program, "")
    for words, page in pages.items():
        assert complete(stage, program, *words, "--") == {
            "--help",
            "--version",
            *re.findall(r"(?m)^  (--[a-z-]+)", page),
        }


def test_completion_offers_the_values_of_a_flag(stage):
    assert complete(stage, "latentd", "--device", "c") == {"cpu", "cuda"}
    assert complete(stage, "latentd", "--max-batch", "") == set()
    assert complete(stage, "latent", "st") == {"status"}


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
def test_the_template_is_valid_and_both_services_are_confined(tmp_path):
    make("install", tmp_path)
    units = tmp_path / "lib/systemd/system"
    template = (units / "latentd@.service").read_text()
    assert f"ExecStart={tmp_path}/bin/latentd --config {tmp_path}/etc/latent/%i.conf" in template
    assert "latentd.socket" not in template
    assert "=/run/latent/%i.sock\n" in (units / "latentd@.socket").read_text()
    instances = [units / "latentd@one.service", units / "latentd@one.socket"]
    output("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", *instances)
    for service in (units / "latentd.service", instances[0]):
        output("systemd-analyze", "security", "--offline=true", "--threshold=25", service)


@pytest.mark.parametrize("name", ["latentd.service", "latentd@.service"])
def test_the_unit_can_start_on_a_gpu_host_that_has_just_booted(stage, name):
    unit = (stage / "usr/lib/systemd/system" / name).read_text()

    def values(key):
        return re.findall(rf"(?m)^{key}=(.*)", unit)

    assert values("DeviceAllow") == ["char-nvidia* rwm"] and values("CapabilityBoundingSet") == [""]
    assert [line.split()[0] for line in values("ExecStartPre")] == ["-+nvidia-smi", "-+nvidia-modprobe"]
    after = set(" ".join(values("After")).split())
    assert {"modprobe@nvidia_uvm.service", "nvidia-fabricmanager.service", "remote-fs.target"} <= after


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
def test_the_gateways_units_are_valid_and_confined(tmp_path):
    make("install", tmp_path)
    service, socket = (tmp_path / f"lib/systemd/system/latent-http.{kind}" for kind in ("service", "socket"))
    assert f"ExecStart={tmp_path}/bin/latent http\n" in service.read_text()
    output("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", service, socket)
    output("systemd-analyze", "security", "--offline=true", "--threshold=15", service)


def test_a_private_prefix_is_complete_in_itself(tmp_path):
    prefix = tmp_path / "prefix"
    make("install", prefix)
    service = (prefix / "lib/systemd/system/latentd.service").read_text()
    assert f"ExecStart={prefix}/bin/latentd --config {prefix}/etc/latent/latentd.conf " in service
    program = build_example(tmp_path / "ask", PKG_CONFIG_LIBDIR=prefix / "lib/pkgconfig")
    assert f"{prefix}/lib/liblatent-client.so.1" in output("ldd", program)
    flags = [*shlex.split((BUILD / "settings" / "CFLAGS").read_text()), f"-I{prefix}/include", f"-L{prefix}/lib"]
    output("cc", ROOT / "client/examples/blocking.c", "-o", program, *flags, "-llatent-client")
    assert "[liblatent-client.so.1]" in output("readelf", "--dynamic", program)


def test_the_configuration_survives_reinstalling_and_uninstalling(stage):
    configuration = stage / "etc/latent/latentd.conf"
    configuration.write_text("model = /mine\n")
    make("install", "/usr", stage)
    make("uninstall", "/usr", stage)
    assert files(stage) == {"etc/latent/latentd.conf"}
    assert configuration.read_text() == "model = /mine\n"
    assert not (stage / "usr/share/doc/latentd").exists()


@pytest.mark.parametrize("name", ["bin/latent", "bin/latent-model", "lib/libclient.so"])
def test_only_the_daemon_links_cuda(name):
    linked = output("readelf", "--dynamic", BUILD / name)
    assert "libc.so" in linked and "libcublas" not in linked and "libcuda" not in linked
