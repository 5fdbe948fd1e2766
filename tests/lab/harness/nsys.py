"""A stand-in for `nsys`, with the faults that the real one will not show on request.

Run as `nsys.py FOLDER ARGUMENTS` it is the command. It keeps one JSON file in FOLDER for each session.
"""

import json
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

REPORT = b"NVIDIA Tegra Profiler Report 1." + bytes(range(256)) * 64 + b"U3w[END]"


class FakeNsys:
    def __init__(self, folder: Path) -> None:
        self.folder, self.program = folder, folder / "nsys"

    def install(self) -> "FakeNsys":
        self.folder.mkdir()
        command = shlex.join([sys.executable, "-IS", __file__, str(self.folder)])
        self.program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.program.chmod(0o755)
        return self

    def launch(self, port: int, fault: str = "", state: str = "Launched", name: str = "") -> str:
        """Opens a session, and gives the address that names it. `stop` and `start` have the faults."""
        self.save(
            {"id": port, "name": name or f"sliceprof-{port}", "state": state, "fault": fault, "calls": []}
        )
        return f"127.0.0.1:{port}"

    def session(self, port: int) -> Any:
        return json.loads((self.folder / f"{port}.json").read_text())

    def verbs(self, port: int) -> list[str]:
        return [call[0] for call in self.session(port)["calls"]]

    def save(self, session: Any, **changes: object) -> None:
        session |= changes
        draft = self.folder / f"{os.getpid()}.tmp"
        draft.write_text(json.dumps(session))
        draft.replace(self.folder / f"{session['id']}.json")

    def run(self, verb: str, *args: str) -> None:
        if verb == "sessions":
            print("      ID     TIME       STATE LAUNCH NAME")
            for session in (json.loads(file.read_text()) for file in self.folder.glob("*.json")):
                if session["state"] != "Ended":
                    print(f"{session['id']:8}    00:05 {session['state']:>11}      1 {session['name']}")
            return
        flags = dict(arg.split("=", 1) for arg in args)
        session = self.session(int(flags["--session"]))
        self.save(session, calls=[*session["calls"], [verb, *args]])
        if verb == "start":
            self.start(session, flags["--output"].replace("%%", "%"))
        else:
            self.stop(session)

    def start(self, session: Any, base: str) -> None:
        if session["fault"] == "taken-meanwhile":
            self.save(session, state="Collection")
        if session["state"] != "Launched":
            sys.exit("Configuring is not allowed in this state.")
        self.save(session, state="Collection", report=f"{base}.nsys-rep")

    def stop(self, session: Any) -> None:
        fault, report = session["fault"], Path(session["report"])
        if fault == "hang" or (fault == "hang-once" and self.verbs(session["id"]).count("stop") == 1):
            time.sleep(120)
        if fault == "exit":
            self.save(session, state="Ended")
            sys.exit("There are no active sessions.")
        if fault == "slow-report":
            self.save(session, state="Generation")
            report.write_bytes(REPORT[:1000])
            # The command returns, and the session's own process goes on writing.
            if os.fork():
                return
            os.closerange(1, 3)
            time.sleep(4)
        if fault != "no-report":
            report.write_bytes(REPORT[: len(REPORT) // 2] if fault == "half-report" else REPORT)
        self.save(session, state="Launched")


if __name__ == "__main__":
    FakeNsys(Path(sys.argv[1])).run(*sys.argv[2:])
