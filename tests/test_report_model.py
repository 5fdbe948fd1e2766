"""From an op to its layer and its line, and what bounds a step, in `report` and in `compare`."""

import sys

import pytest
from harness import Outcome
from harness.made_up import field, session
from harness.made_up_model import H100, WIDTH, Op, job, transformer, transformer_ops

# Plain JAX, with one named scope. A comment names the line that it is on.
MODEL = """
import sys, jax, jax.numpy as jnp

class Mlp:
    def __call__(self, w, x):
        return jnp.tanh(x @ w)  # mlp

def head(w, x):
    with jax.named_scope("logits"):
        return (x @ w).sum(0) ** 2  # logits

def loss(params, x):
    x = jax.checkpoint(Mlp())(params[0], x)
    return head(params[1], jnp.sin(x)).sum()

def descend(params, grads):
    return [p - 1e-9 * g for p, g in zip(params, grads)]  # descend

@jax.jit
def step(params, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    return descend(params, grads), value

params, x = [jnp.ones((128, 128))] * 2, jnp.ones((256, 128))
step(params, x)
with jax.profiler.trace(sys.argv[1]):
    for n in range(8):
        with jax.profiler.StepTraceAnnotation("train", step_num=n):
            jax.block_until_ready(step(params, x))
"""


def report(sliceprof, path):
    return sliceprof("report", path, "--json").json


def by_layer(scopes):
    sums = {}
    for cost in scopes:
        key = cost["scope"].rpartition("/")[0], cost["pass"]
        sums[key] = sums.get(key, 0) + cost["ms_per_step"]
    return sums


def test_the_ops_of_real_jax_have_their_layer_their_pass_and_their_line(lab, sliceprof, tmp_path):
    (script := tmp_path / "model.py").write_text(MODEL)
    assert (
        Outcome(
            lab.spawn("model", sys.executable, script, tmp_path / "logs", env={"JAX_PLATFORMS": "cpu"})
        ).status
        == 0
    )
    lines = {text.rpartition("# ")[2]: f"{script}:{n}" for n, text in enumerate(MODEL.splitlines(), 1)}
    found = report(sliceprof, tmp_path / "logs")

    places = {(cost["scope"].rpartition("/")[0], cost["pass"], cost["source"]) for cost in found["scopes"]}
    assert places >= {
        *(("loss/Mlp", one, lines["mlp"]) for one in ("forward", "backward", "rematerialisation")),
        *(("logits", one, lines["logits"]) for one in ("forward", "backward")),
        ("descend", "optimizer", lines["descend"]),
    }
    assert f"Detail     xprof --logdir {tmp_path / 'logs'}" in sliceprof("report", tmp_path / "logs").stdout


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_step_divides_by_layer_and_by_pass(sliceprof, tmp_path, in_graph):
    found = report(sliceprof, job(tmp_path / "s", transformer_ops(remat_ms=8), in_graph=in_graph))

    assert by_layer(found["scopes"]) == pytest.approx(
        {
            ("layers_*/mlp", "forward"): 20,
            ("layers_*/mlp", "backward"): 40,
            ("layers_*/mlp", "rematerialisation"): 8,
            ("layers_*/attention/qk", "forward"): 6,
            ("layers_*/attention/qk", "backward"): 12,
            ("", "optimizer"): 12,
        },
        rel=0.01,
    )
    assert (found["top_ops"][0]["scope"][8:], found["top_ops"][0]["source"]) == (
        "/mlp/dot_general",
        "/src/model.py:12",
    )


def test_the_terminal_shows_the_tree_and_the_rate_against_the_peak(sliceprof, tmp_path):
    lines = [
        " ".join(line.split())
        for line in sliceprof("report", transformer(tmp_path / "s")).stdout.splitlines()
    ]

    assert lines[0].endswith("The job is bound by compute (87% of a step), most of all in layers_1/mlp.")
    assert "Bound by compute 87%, memory traffic 7%, communication 7%" in lines
    assert "· mlp 60.0 ms 67% 20.0 ms 40.0 ms - model.py:12" in lines
    # Eight products of 2 * 4096**3 FLOPs in 90 ms.
    assert "FLOP rate 12.2 TFLOP/s of 989 TFLOP/s (1.2%) on each Nvidia GPU 9.0" in lines


def test_a_slow_device_is_placed_in_the_model(sliceprof, tmp_path):
    found = report(sliceprof, job(tmp_path / "s", transformer_ops(), slow_op=1))

    assert "dot.2 in layers_0/mlp/dot_general (model.py:12) takes 20.0 ms there" in found["finding"]
    assert (found["findings"][0]["hosts"], found["findings"][0]["source"]) == (["w-2"], "model.py:12")


def test_a_job_that_waits_in_collectives_with_nobody_late_is_bound_by_those_that_nothing_hides(
    sliceprof, tmp_path
):
    hidden = Op("all-reduce", "psum", 40, 30, at_ms=10)
    found = report(sliceprof, job(tmp_path / "s", [hidden, *transformer_ops(gather_ms=96)]))

    assert (found["verdict"], found["findings"]) == ("bottleneck", [])
    assert (
        "bound by communication (53% of a step), most of all in all-gather among 2 devices"
        in found["finding"]
    )
    gather, reduce = found["collectives"]
    size = 2 * WIDTH**2
    assert [gather[key] for key in ("kind", "group", "bytes", "calls_per_step")] == [
        "all-gather",
        "{0,2}",
        size,
        1,
    ]
    assert (gather["exposed_ms_per_step"], reduce["exposed_ms_per_step"]) == pytest.approx((96, 0), abs=0.5)
    assert (gather["bytes_per_second"], reduce["bytes_per_second"]) == pytest.approx(
        (size / 0.096, size / 0.03)
    )


def test_an_op_with_no_cost_model_is_named(sliceprof, tmp_path):
    found = report(sliceprof, job(tmp_path / "s", [Op("custom-call", "flash", 3, 28), *transformer_ops()]))

    assert "No cost model: custom-call (25% of the time in ops)" in " ".join(found["notes"])


def test_what_a_trace_lacks_is_named_and_the_rest_is_given(sliceprof, tmp_path):
    unknown = report(sliceprof, job(tmp_path / "a", transformer_ops(), chip=H100 | {"compute_cap_major": 99}))
    bare = report(sliceprof, session(tmp_path / "b", device="gpu"))

    assert "The peak rates of Nvidia GPU 99.0 are unknown" in " ".join(unknown["notes"])
    assert unknown["scopes"] and unknown["chip"]["peak_flops_per_second"] is None
    for lacking in [
        "No op has a scope or a source line or a cost model",
        "the peak of device memory is unknown",
    ]:
        assert lacking in " ".join(bare["notes"])
    assert (bare["top_ops"][0]["scope"], bare["hosts"][0]["peak_memory_bytes"]) == (None, None)
    assert bare["bound"]["resource"] == "compute"


def test_damaged_hlo_costs_only_the_scopes(sliceprof, tmp_path):
    for trace in transformer(tmp_path / "s").iterdir():
        trace.write_bytes(trace.read_bytes().replace(field(2, "parameter"), b"\xff" * 11))
    found = report(sliceprof, tmp_path / "s")

    assert (found["verdict"], found["scopes"], found["step_time_ms"]) == ("healthy", [], pytest.approx(90.05))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"mlp_ms": 45},
            "mlp in layers_* takes 210 ms more a step, most of all in layers_*/mlp/dot_general (model.py:17)",
        ),
        ({"remat_ms": 20}, "rematerialisation takes 20.0 ms more a step (most of it in mlp)"),
        (
            {"gather_ms": 36},
            "collectives take 30.0 ms more a step with no host late, most of all in all_gather (model.py:36)",
        ),
    ],
)
def test_compare_speaks_of_the_model_though_ops_and_lines_are_renumbered(sliceprof, tmp_path, change, cause):
    (saved := tmp_path / "base.json").write_text(
        sliceprof("report", transformer(tmp_path / "base"), "--json").stdout
    )
    new = job(tmp_path / "new", transformer_ops(**change, lines=5), first_number=4)
    done = sliceprof("compare", saved, new, "--json")

    assert (done.status, len(done.json["ops"])) == (4, 1)
    assert done.json["cause"].startswith(cause)


def test_compare_shows_a_layer_that_grew_though_another_makes_up_for_it(sliceprof, tmp_path):
    new = job(tmp_path / "new", transformer_ops(mlp_ms=8, remat_ms=12))
    done = sliceprof("compare", transformer(tmp_path / "base"), new)

    assert done.status == 0
    assert "In the model: rematerialisation takes 12.0 ms more a step" in done.stdout


def test_compare_prints_the_difference_of_the_trees(sliceprof, tmp_path):
    new = job(tmp_path / "new", transformer_ops(mlp_ms=20))
    text = sliceprof("compare", transformer(tmp_path / "base"), new, "--markdown").stdout

    assert "| `· mlp` | 60.0 ms | 120 ms | +60.0 ms | +20.0 ms | +40.0 ms |" in text
    assert "attention" not in text
