"""The packages and the service under a booted systemd, on the CPU. `make test-systemd` prepares and runs this."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from guest import boot

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "system"))

import parrot  # noqa: E402

pytestmark = pytest.mark.skipif("LATENT_IMAGE" not in os.environ, reason="`make test-systemd` builds the image")

MODELS = "/var/lib/latent/models/test"
CONFIG = "/etc/latent/latentd.conf"
SOCKET = "/run/latent/latentd.sock"
ANSWER = "Hello from the service."


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A guest set up as docs/service.md says, but that its models are copied in: it cannot pull them."""
    scratch = tmp_path_factory.mktemp("guest")
    payload = scratch / "payload"
    parrot.write(payload / "models/first", ["Hello ", "from the ", "service."])
    parrot.write(payload / "models/second", ["Another ", "model."])
    for package in Path(os.environ["LATENT_DEBS"]).glob("*.deb"):
        shutil.copy(package, payload)
    with boot(Path(os.environ["LATENT_IMAGE"]), payload, scratch) as guest:
        guest.run(f"""
            apt-get install --yes /mnt/*.deb
            mkdir -p {MODELS} /etc/systemd/system/latentd.service.d
            cp -r /mnt/models/* {MODELS}
            chmod -R a+rX {MODELS}
            sed -i 's|^#model = .*|model = {MODELS}/first|' {CONFIG}
            cp {CONFIG} /root/latentd.conf
            printf '[Service]\\nExecStart=\\nExecStart=/usr/bin/latentd --device cpu\\n' \\
                >/etc/systemd/system/latentd.service.d/override.conf
            useradd --create-home member
            useradd --create-home outsider
            usermod -aG latent member
        """)
        yield guest


@pytest.fixture
def guest(installed):
    """With nothing running, and an empty journal."""
    installed.run(f"""
        systemctl stop 'latentd*'
        if rm -r /run/systemd/system/latentd.service.d; then systemctl daemon-reload; fi
        cp /root/latentd.conf {CONFIG}
        systemctl reset-failed
        journalctl --rotate --vacuum-time=1us
    """)
    return installed


def drop_in(guest, settings):
    guest.run(f"""
        mkdir -p /run/systemd/system/latentd.service.d
        echo '[Service]\n{settings}' >/run/systemd/system/latentd.service.d/test.conf
        systemctl daemon-reload
    """)


def chat(guest, flags=""):
    return guest.run(f"runuser -u member -- latent chat {flags} 'A secret question' 2>/dev/null")


def journal(guest):
    lines = guest.run("journalctl --sync; journalctl --all --output json _SYSTEMD_UNIT=latentd.service")
    return [json.loads(line) for line in lines.splitlines()]


def test_from_installing_to_a_chat(guest):
    guest.run("systemctl enable --now latentd")
    assert guest.run("su --login member --command 'latent chat Hello 2>/dev/null'") == ANSWER
    assert guest.run("systemctl is-enabled latentd.service latentd.socket").split() == ["enabled"] * 2
    assert guest.run(f"ps -o user= {guest.show('latentd', 'MainPID')}") == "latent"


def test_the_first_client_starts_the_service(guest):
    guest.run("systemctl start latentd.socket")
    assert guest.show("latentd", "ActiveState") == "inactive"
    assert chat(guest) == ANSWER
    assert guest.show("latentd", "ActiveState") == "active"


def test_started_means_ready(guest):
    """A pipe in place of one of the model's files holds the load for as long as the test likes."""
    guest.run(f"""
        cp -r {MODELS}/first {MODELS}/held
        mkfifo -m 666 {MODELS}/held/generation_config.json
        sed -i s,/first,/held, {CONFIG}
        systemctl --no-block start latentd
    """)
    guest.wait_for("latent status --json | grep '\"ready\": *false'")
    assert guest.show("latentd", "ActiveState") == "activating"
    guest.run(f"""
        exec 3>{MODELS}/held/generation_config.json
        rm {MODELS}/held/generation_config.json
        echo '{{}}' >&3
        exec 3>&-
        systemctl start latentd
    """)
    assert json.loads(guest.run("latent status --json"))["ready"]
    assert guest.show("latentd", "StatusText").startswith("Serving")


def test_a_user_outside_the_group_is_refused(guest):
    guest.run("systemctl start latentd")
    assert guest.run(f"stat -c '%U:%G %a' {SOCKET}") == "root:latent 660"
    status, output = guest.attempt("runuser -u outsider -- latent chat Hello")
    assert status == 1
    assert "permission denied" in output and "group" in output
    assert chat(guest) == ANSWER


def test_the_journal_has_the_log_with_priorities_and_no_text(guest):
    guest.run("systemctl start latentd")
    assert chat(guest) == ANSWER
    guest.run(f"echo 'colour = red' >>{CONFIG}; systemctl restart latentd || true")
    entries = [(int(entry["PRIORITY"]), entry["MESSAGE"]) for entry in journal(guest)]
    assert (6, "listening on the socket from systemd with io_uring") in entries
    assert [priority for priority, message in entries if "unknown key 'colour'" in message] == [3]
    assert not re.search("secret|Hello", str(entries))


def test_the_sandbox_forbids_what_the_user_could_do_outside_it(guest):
    deeds = {
        "write_models": "touch /var/lib/latent/open/file",
        "write_home": "touch /home/open/file",
        "read_shared_tmp": "cat /tmp/shared",
        "open_device": "head -c 0 /dev/open-disk",
        "see_processes": "cat /proc/1/cmdline",
        "make_namespace": "unshare --user true",
        "change_personality": "setarch --addr-no-randomize true",
        "make_setuid_file": "f=$(mktemp) && chmod u+s $f",
        "write_cache": "touch /var/cache/latent/file",
    }
    probe = "\n".join(f"({deed}) >/dev/null 2>&1 && echo could {name}" for name, deed in deeds.items())
    guest.run(f"""
        install -d -m 777 /var/lib/latent/open /home/open
        echo shared >/tmp/shared
        mknod -m 666 /dev/open-disk b $(stat -c '%Hr %Lr' /dev/nvme0n2)
        echo '{probe}\ntrue' >/usr/local/bin/probe
    """)
    drop_in(guest, "ExecStartPre=/bin/sh /usr/local/bin/probe\nStandardOutput=append:/run/probed")
    guest.run("systemctl start latentd")
    assert re.findall(r"could (\w+)", guest.run("cat /run/probed")) == ["write_cache"]
    assert re.findall(r"could (\w+)", guest.run("runuser -u latent sh /usr/local/bin/probe")) == list(deeds)

    pid = guest.show("latentd", "MainPID")
    status = dict(re.findall(r"(\w+):\t(\w+)", guest.run(f"cat /proc/{pid}/status")))
    assert (status["NoNewPrivs"], status["Seccomp"], int(status["CapBnd"], 16)) == ("1", "2", 0)
    outsider = "exec 3<>/dev/tcp/127.0.0.1/8000; printf 'GET /v1/models HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    assert guest.run(f'runuser -u nobody -- bash -c "{outsider}"').split()[1] == "403"
    assert chat(guest) == ANSWER


@pytest.mark.parametrize("unit", ["latentd.service", "latentd@any.service"])
def test_the_exposure_is_low(installed, unit):
    report = installed.run(f"systemd-analyze security {unit}")
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 2.5


def test_a_logout_with_remove_ipc_leaves_a_connection_alone(guest):
    request = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    guest.run(f"""
        mkfifo -m 666 /run/requests
        systemctl start latentd
        systemd-run --unit client --uid member --property StandardOutput=file:/run/replies \\
            sh -c 'latent batch <>/run/requests'
        echo '{request}' >/run/requests
    """)
    guest.wait_for(f"grep '{ANSWER}' /run/replies")
    guest.run("su --login member --command 'touch /dev/shm/canary'; loginctl terminate-user member || true")
    guest.wait_for("test ! -e /dev/shm/canary")
    guest.run(f"echo '{request}' >/run/requests")
    guest.wait_for(f"test $(grep -c '{ANSWER}' /run/replies) = 2")
    guest.run("systemctl stop client")


def test_a_stop_takes_the_socket_and_a_restart_or_a_crash_does_not(guest):
    guest.run("systemctl start latentd")
    listening_since = guest.show("latentd.socket", "ActiveEnterTimestampMonotonic")
    guest.run("systemctl restart latentd")
    assert chat(guest) == ANSWER
    guest.run(f"kill -KILL {guest.show('latentd', 'MainPID')}")
    guest.wait_for("systemctl show --property NRestarts latentd | grep -x NRestarts=1")
    assert chat(guest) == ANSWER
    assert guest.show("latentd.socket", "ActiveEnterTimestampMonotonic") == listening_since

    guest.run("systemctl stop latentd")
    guest.wait_for(f"test ! -e {SOCKET}")
    assert "latentd is not running" in guest.attempt("latent chat Hello")[1]
    assert guest.attempt("pgrep -u latent")[0] == 1


def cached_tokens(guest):
    request = json.dumps({"tokens": list(range(150)), "max_tokens": 1})
    return json.loads(guest.run(f"echo '{request}' | latent batch"))["usage"]["cached_tokens"]


def loads_and_reuses(guest):
    log = "\n".join(entry["MESSAGE"] for entry in journal(guest))
    reuses = log.count("reusing the kept weights")
    return len(re.findall(r"(?m)^loaded ", log)) - reuses, reuses


def holders_of_model_memory(guest):
    return set(guest.run("find /proc/[0-9]*/fd -lname '/memfd:latentd*' 2>/dev/null | cut -d / -f 3").split())


def test_the_store_keeps_weights_and_cache_until_a_stop(guest):
    guest.run("systemctl start latentd")
    assert cached_tokens(guest) == 0
    assert "1" in holders_of_model_memory(guest)

    guest.run("systemctl restart latentd")
    assert cached_tokens(guest) == 128
    assert loads_and_reuses(guest) == (1, 1)

    guest.run(f"kill -KILL {guest.show('latentd', 'MainPID')}")
    guest.wait_for("systemctl show --property NRestarts latentd | grep -x NRestarts=1")
    assert cached_tokens(guest) == 0
    assert chat(guest) == ANSWER
    assert loads_and_reuses(guest) == (1, 2)

    guest.run("systemctl stop latentd")
    guest.wait_for(f"test ! -e {SOCKET}")
    assert guest.show("latentd", "NFileDescriptorStore") == "0"
    assert holders_of_model_memory(guest) == set()
    guest.run("systemctl start latentd")
    assert cached_tokens(guest) == 0
    assert loads_and_reuses(guest) == (2, 2)


def test_ranks_run_in_the_sandbox_and_each_keeps_its_memory(guest):
    def reuses():
        return loads_and_reuses(guest)[1]

    guest.run(f"echo 'tp = 2' >>{CONFIG}; systemctl start latentd")
    assert (cached_tokens(guest), reuses()) == (0, 0)
    guest.run("systemctl restart latentd")
    assert (cached_tokens(guest), reuses()) == (128, 2)

    guest.run("kill -KILL $(pgrep -u latent -x latentd-rank)")
    guest.wait_for("systemctl show --property NRestarts latentd | grep -x NRestarts=1")
    assert (cached_tokens(guest), reuses()) == (0, 4)
    assert chat(guest) == ANSWER
    guest.run("systemctl stop latentd")
    assert guest.attempt("pgrep -u latent")[0] == 1


def test_two_hosts_join_with_the_documented_drop_in(guest):
    """Two instances play them, over the guest's loopback."""
    manual = (Path(__file__).resolve().parents[2] / "docs/parallel.md").read_text()
    settings = re.search(r"(?s)```ini\n(.*?LoadCredential.*?)```", manual)[1]
    guest.run(f"""
        (umask 077; head -c 32 /dev/urandom | base64 >/etc/latent/secret)
        for i in 0 1; do
            printf 'model = {MODELS}/first\\ndevice = cpu\\ntp = 2\\nhosts = 2\\n' >/etc/latent/host$i.conf
            printf "host-index = $i\\ncoordinator = 127.0.0.1:7460\\n" >>/etc/latent/host$i.conf
            mkdir -p /run/systemd/system/latentd@host$i.service.d
            echo '{settings}' >/run/systemd/system/latentd@host$i.service.d/hosts.conf
        done
        systemctl daemon-reload
        systemctl start latentd@host1 latentd@host0
    """)
    assert chat(guest, "--socket /run/latent/host0.sock") == ANSWER
    guest.run("systemctl restart latentd@host0")
    assert chat(guest, "--socket /run/latent/host0.sock") == ANSWER
    assert "rank 1: reusing the kept weights" in guest.run("journalctl --sync; journalctl --unit latentd@host1")
    guest.run("systemctl stop latentd@host1 latentd@host0; rm -r /run/systemd/system/latentd@host?.service.d")


def test_the_watchdog_is_fed_while_idle_and_replaces_a_frozen_daemon(guest):
    guest.run("systemctl start latentd")
    fed = guest.show("latentd", "WatchdogTimestampMonotonic")
    guest.wait_for(f"test $(systemctl show --value --property WatchdogTimestampMonotonic latentd) -gt {fed}")
    assert guest.show("latentd", "NRestarts") == "0"
    guest.run(f"""
        kill -STOP {guest.show("latentd", "MainPID")}
        timeout 250 tail --follow /dev/null --pid {guest.show("latentd", "MainPID")}
    """)
    assert chat(guest) == ANSWER
    assert "Watchdog timeout" in guest.run("journalctl --unit latentd")
    assert loads_and_reuses(guest) == (1, 1)


def test_a_mistake_in_the_file_fails_once_and_can_be_mended(guest):
    guest.run(f"echo 'colour = red' >>{CONFIG}; systemctl start latentd.socket")
    status, output = guest.attempt("latent chat Hello")
    assert (status, "see its log" in output) == (1, True)
    assert sum("unknown key" in entry["MESSAGE"] for entry in journal(guest)) == 1
    guest.run(f"sed -i /colour/d {CONFIG}; systemctl restart latentd")
    assert chat(guest) == ANSWER


def test_an_instance_serves_a_second_model(guest):
    guest.run(f"""
        printf 'model = {MODELS}/second\\ndevice = cpu\\n' >/etc/latent/second.conf
        systemctl enable --now latentd@second
        systemctl start latentd
    """)
    assert chat(guest, "--socket /run/latent/second.sock") == "Another model."
    guest.run("systemctl disable --now latentd@second")
    guest.wait_for("test ! -e /run/latent/second.sock")
    assert chat(guest) == ANSWER


def ask_gateway(guest, key):
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "stream": True})
    head = f"POST /v1/chat/completions HTTP/1.0\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(body)}\r\n\r\n"
    return guest.run(f"exec 3<>/dev/tcp/127.0.0.1/8000; printf %s '{head}{body}' >&3; cat <&3")


def test_the_gateway_starts_on_demand_in_its_sandbox_and_takes_keys(guest):
    guest.run("systemctl start latentd.socket; systemctl enable --now latent-http.socket")
    assert "".join(re.findall(r'"content":"(.*?)"', ask_gateway(guest, "any"))) == ANSWER
    pid = guest.show("latent-http", "MainPID")
    assert guest.run(f"ps -o uid= {pid}") not in ("0", guest.run("id -u latent"))
    assert guest.run(f"readlink /proc/{pid}/ns/net") != guest.run("readlink /proc/1/ns/net")

    guest.run("""
        (umask 077; echo 3f9c1d0b7a5e4c28 >/etc/latent/api-keys)
        mkdir /run/systemd/system/latent-http.service.d
        printf '[Service]\\nLoadCredential=api-keys:/etc/latent/api-keys\\n' \\
            >/run/systemd/system/latent-http.service.d/keys.conf
        systemctl daemon-reload
        systemctl restart latent-http latentd
    """)
    assert [ask_gateway(guest, key).split()[1] for key in ("any", "3f9c1d0b7a5e4c28")] == ["401", "200"]
    guest.run("systemctl disable --now latent-http.socket; systemctl stop latent-http")
    assert guest.show("latent-http", "Result") == "success"


def test_an_upgrade_restarts_the_service_and_keeps_its_configuration_and_weights(guest):
    guest.run("systemctl start latentd")
    before = guest.show("latentd", "MainPID")
    guest.run("dpkg --install /mnt/latentd_*.deb")
    guest.wait_for(f"systemctl is-active latentd && test ! -e /proc/{before}")
    assert chat(guest) == ANSWER
    assert loads_and_reuses(guest) == (1, 1)


def test_purging_stops_the_service_and_leaves_the_models(guest):
    """It comes last, since it takes away what the others test."""
    guest.run("systemctl enable --now latentd; dpkg --purge latentd")
    assert guest.attempt("pgrep -u latent")[0] == 1
    assert guest.run("find /etc /run/latent /usr/bin /usr/lib/systemd -name 'latentd*' ! -type d") == ""
    guest.run(f"test -e {MODELS}/first/model.safetensors")
