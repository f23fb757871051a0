"""Seeing an owner who works in a graphical session, on made-up files of the kernel and a stand-in for loginctl."""

import os

import pytest

from dagman._backends.worker.lending import desktops
from dagman._backends.worker.lending.keyboard import Keyboard

USB = "/devices/pci0000:00/0000:00:14.0/usb1/1-2"
DEVICES = {
    "button": "S: Sysfs=/devices/LNXSYSTM:00/input/input0\nH: Handlers=kbd event0 ",
    "built in": "S: Sysfs=/devices/platform/i8042/serio0/input/input1\nH: Handlers=sysrq kbd event1 leds ",
    "touchpad": "S: Sysfs=/devices/i2c_designware.0/i2c-1/i2c-ELAN1200:00/input/input2\nH: Handlers=mouse0 ",
    "usb": f"S: Sysfs={USB}/1-2:1.0/input/input3\nH: Handlers=mouse1 event3 ",
    "radio": "S: Sysfs=/devices/virtual/misc/uhid/input/input4\nH: Handlers=sysrq kbd event4 ",
}
INTERRUPTS = "  CPU0 CPU1\n 1: 7 0 IO-APIC 1-edge i8042\n 9: 3 0 IO-APIC acpi\n 80: 5 0 gpio ELAN1200:00\n"
LONG_AGO = 1_000_000_000


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def make(devices, session):
        write("proc/bus/input/devices", "\n\n".join(DEVICES[name] for name in devices))
        write("proc/interrupts", INTERRUPTS)
        write(f"sys{USB}/urbnum", "40\n")
        write("dev/pts/ptmx", "")
        write("run/systemd/sessions/2", "")
        write("session", session.replace(" ", "\n"))
        write(
            "bin/loginctl",
            f'#!/bin/sh\n[ $1 = list-sessions ] && echo " 2 1000 ana" || cat {tmp_path}/session',
        )
        (tmp_path / "bin/loginctl").chmod(0o755)
        return Keyboard(str(tmp_path))

    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(desktops, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(desktops, "_ANSWER_SECONDS", 120)
    make.write = write
    return make


def session(seat="seat0", hint="yes", kind="user"):
    return f"Name=ana Type=wayland Class={kind} Seat={seat} IdleHint={hint} IdleSinceHint={LONG_AGO}000000"


def is_left_alone(keyboard):
    return keyboard.idle_seconds() > 86400


@pytest.mark.parametrize(
    ("name", "text", "is_input"),
    [
        (f"sys{USB}/urbnum", "41\n", True),
        ("proc/interrupts", INTERRUPTS.replace(" 7 0", " 7 1"), True),
        ("proc/interrupts", INTERRUPTS.replace(" 5 0", " 6 0"), True),
        ("proc/interrupts", INTERRUPTS.replace(" 3 0", " 4 0"), False),
    ],
    ids=["usb", "built-in", "touchpad", "other-interrupt"],
)
def test_input_shows_in_the_counters_of_its_device(machine, name, text, is_input):
    keyboard = machine(["button", "built in", "touchpad", "usb"], session())
    assert is_left_alone(keyboard)
    machine.write(name, text)
    assert is_left_alone(keyboard) != is_input and not keyboard.why_unseen


@pytest.mark.parametrize(("kind", "is_free"), [("user", False), ("greeter", True)])
def test_before_we_watched_a_desktop_was_in_use_unless_it_says_otherwise(machine, kind, is_free):
    keyboard = machine(["usb"], session(hint="no", kind=kind))
    assert is_left_alone(keyboard) == is_free and not keyboard.why_unseen


@pytest.mark.parametrize(
    ("devices", "seat"), [(["usb", "radio"], "seat0"), (["button"], "seat0"), (["usb"], "")]
)
def test_a_desktop_whose_input_cannot_be_seen_is_idle_only_while_it_says_so(machine, devices, seat):
    keyboard = machine(devices, session(seat))
    assert is_left_alone(keyboard)
    machine.write("session", session(seat, hint="no").replace(" ", "\n"))
    assert keyboard.idle_seconds() == 0 and "the desktop of ana" in keyboard.why_unseen


def test_terminals_that_cannot_be_listed_do_not_pass_for_idle(tmp_path):
    keyboard = Keyboard(str(tmp_path))
    assert keyboard.idle_seconds() == 0 and "dev/pts" in keyboard.why_unseen


def test_a_logind_that_does_not_answer_matters_only_where_there_are_sessions(machine, tmp_path):
    keyboard = machine(["usb"], session())
    machine.write("bin/loginctl", "#!/bin/sh\nexit 1")
    assert keyboard.idle_seconds() == 0 and "loginctl" in keyboard.why_unseen
    (tmp_path / "run/systemd/sessions/2").unlink()
    assert is_left_alone(Keyboard(str(tmp_path)))
