"""The wheel, installed as a user would install it. `scripts/test` builds it into `dist/` beforehand."""

import shutil
import subprocess
import sys

from harness import ROOT, JaxJob, MissingToolError, Outcome, free_port

BUILD = "maturin build --profile dev --auditwheel skip --out dist"


def test_the_wheel_alone_captures_a_job_and_traces_one_from_inside(lab):
    wheels = sorted((ROOT / "dist").glob("sliceprof-*.whl"), key=lambda wheel: wheel.stat().st_mtime)
    if not wheels:
        raise MissingToolError(f"there is no wheel; `{BUILD}` builds one")
    venv = lab.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    install = ["install", "--quiet", "--no-index", "--disable-pip-version-check", wheels[-1]]
    subprocess.run([sys.executable, "-m", "pip", "--python", venv / "bin/python", *install], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    lab.env.pop("PYTHONPATH", None)

    def run(program, *args, **env):
        result = Outcome(lab.spawn("installed", program, *args, env=env))
        assert result.status == 0, result
        return result

    assert str(packages) in run(venv / "bin/python", "-c", "import sliceprof; print(sliceprof)").stdout
    assert (packages / "sliceprof/py.typed").exists()

    job, command = JaxJob(lab, 2), venv / "bin/sliceprof"
    flags = ["--service_addr", job.service_addr, "--logdir", lab.folder / "outside", "--duration", "500ms"]
    assert run(command, "capture", *flags, "--json").outcomes == ["captured"] * 2

    # JAX comes from the tests' own environment. The run ends inside the window, which is delivered on exit.
    example = shutil.copy(ROOT / "examples/train_with_client.py", lab.folder)
    flags = ["--logdir", lab.folder / "inside", "--steps", 7, "--port", free_port()]
    run(sys.executable, example, *flags, PYTHONPATH=str(packages))
    (host,) = run(command, "report", lab.folder / "inside", "--json").json["hosts"]
    assert host["steps"] == 4
